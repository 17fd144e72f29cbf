"""The manual's commands exist, its code runs, its links lead somewhere, its reference is complete, and it is short.

test_manual_commands.py runs the commands of the fenced blocks.
"""

import importlib
import inspect
import json
import re
import shlex
from pathlib import Path

import click
import pytest

import relight
from relight.cli.main import main
from support.commands import CHECKOUT, WITH_SUPPORT
from support.frameworks import PRELOADED

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
REFERENCE = (CHECKOUT / "docs/reference.md").read_text()
MAX_LINES, MAX_WIDTH, MAX_ROW_WIDTH = 1500, 120, 150
# A block is run in the scene of manual_examples.py whose mark it has.
SCENES = {
    "relight.protect(": "protects",
    "%load_ext": "protects_a_notebook",
    "relight.restore(": "loads",
    "load_file(": "loads",
    "run.epochs(": "resumes",
    "run.backward(": "splits",
    "relight.summary(": "summarises",
    "relight.submit(": "submits",
    "from_pretrained(": "loads_pretrained",
}


def commands(command=main, path=()):
    yield path, command
    context = click.Context(command)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from commands(command.get_command(context, name), (*path, name))


def check_call(line):
    words, known = shlex.split(line.partition("  #")[0])[1:], dict(commands())
    path = max((path for path in known if tuple(words[: len(path)]) == path), key=len)
    assert path or not words or words[0].startswith("-"), line
    options = {name: each for each in known[path].params for name in each.opts + each.secondary_opts}
    rest = iter(words[len(path) :])
    for word in rest:
        if word.endswith(".py") or word in ("|", ">", "&&", "--"):  # The rest is the script's, or the shell's.
            break
        if path[-1:] in (("run",), ("submit",)) and word.isalpha():  # a command
            break
        if word.startswith("--") and word != "--help":
            option = options.get(word.partition("=")[0])
            assert option, line
            if not option.is_flag and "=" not in word:
                next(rest, None)


@pytest.mark.parametrize("path", [path for path, _ in commands()], ids=" ".join)
def test_every_help_has_an_example_that_the_command_takes(path):
    examples = re.findall(r"relight [^\n]*", dict(commands())[path].help.partition("Example")[2])
    assert examples
    for line in examples:
        check_call(line.removesuffix(")"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page(page):
    text = page.read_text()
    for line in re.findall(r"`(relight [a-z]+ [^`\[|]*)`", text):
        check_call(line)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_manual_is_short_and_not_through_long_lines():
    assert sum(len(page.read_text().splitlines()) for page in PAGES) <= MAX_LINES
    lines = [line for page in PAGES for line in re.sub(r"(?ms)^```.*?^```", "", page.read_text()).splitlines()]
    assert [line for line in lines if len(line) > (MAX_ROW_WIDTH if line.startswith("|") else MAX_WIDTH)] == []


def test_the_owners_are_where_the_architecture_says():
    text, package = (CHECKOUT / "docs/architecture.md").read_text(), Path(relight.__file__).parent
    paths = re.findall(r"`(\w+/[\w/.]*)`", text)
    assert [path for path in paths if not (package / path).exists() and not (CHECKOUT / path).exists()] == []
    owners = re.findall(r"`(\w+)`\sin\s`([\w/]+\.py)`", text)
    assert owners
    for name, path in owners:
        assert re.search(rf"(?m)^(class |def )?{name}\b", (package / path).read_text()), name


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def blocks():
    for page in PAGES:
        for code in re.findall(r"(?s)```python\n(.*?)```", page.read_text()):
            scenes = [scene for mark, scene in SCENES.items() if mark in code]
            assert len(scenes) == 1, f"{page.name} has a block that needs one scene:\n{code}"
            yield scenes[0], code


def run_blocks(project, chosen):
    assert chosen
    project.write(json.dumps(chosen), "blocks.json")
    result = project.python(Path(__file__).with_name("manual_examples.py"), "blocks.json", env=WITH_SUPPORT)
    assert result.returncode == 0, result.stderr
    failed = [number for number, code in enumerate(json.loads(result.stdout)) if code]
    assert not failed, "\n".join(chosen[each][1] + (project.path / f"{each}.log").read_text() for each in failed)


@pytest.mark.slow
def test_the_examples_do_what_the_manual_says(project, accelerator_type):
    run_blocks(project, [block for block in blocks() if block[0] != "loads_pretrained"])


@pytest.mark.slow
@pytest.mark.preload(*PRELOADED)
def test_the_examples_that_need_transformers(project):
    run_blocks(project, [block for block in blocks() if block[0] == "loads_pretrained"])


def options_in(text):
    return set(re.findall(r"`(--?[a-z][a-z-]*)", text))


def section(heading):
    return "".join(re.findall(rf"(?ms)^#+ {re.escape(heading)}$(.*?)(?=^#|\Z)", REFERENCE))


def test_the_reference_has_every_command_and_option_and_no_others():
    rows = dict(re.findall(r"(?m)^\| `relight ([a-z]+(?: [a-z]+)?)(.*)", section("Commands")))
    known = {" ".join(path): each for path, each in commands() if not isinstance(each, click.Group)}
    assert set(rows) == set(known)
    for name, command in known.items():
        text = rows[name] + section(f"relight {name}") + (section("relight run") if name == "job submit" else "")
        shown = [each for each in command.params if isinstance(each, click.Option) and not each.hidden]
        assert options_in(text) == {spelling for each in shown for spelling in each.opts + each.secondary_opts}, name


def test_the_reference_has_every_variable_of_relights_own():
    source = "".join(file.read_text() for file in Path(relight.__file__).parent.rglob("*.py"))
    assert set(re.findall(r'"(RELIGHT_\w+)"', source)) == set(re.findall(r"`(RELIGHT_\w+)`", REFERENCE))


def call_of(name, obj):
    if isinstance(obj, property):
        return name
    parameters = [each for each in inspect.signature(obj).parameters.values() if each.name != "self"]
    return f"{name}{inspect.Signature([each.replace(annotation=each.empty) for each in parameters])}"


def test_the_reference_has_every_public_name_with_its_signature():
    calls = [call_of(f"relight.{name}", getattr(relight, name)) for name in relight.__all__]
    calls += [call_of(f"run.{name}", each) for name, each in vars(relight.Run).items() if not name.startswith("_")]
    names = "".join(re.findall(r"(?m)^\| `.*? \|", section("Python")))
    assert set(calls) == set(re.findall(r"`((?:relight|run)\.(?!integrations)[^`]*)`", names))


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["transformers", "lightning"])
def test_the_reference_has_the_callback(framework):
    module = f"relight.integrations.{framework}"
    assert f"`{call_of(f'{module}.RelightCallback', importlib.import_module(module).RelightCallback)}`" in REFERENCE
