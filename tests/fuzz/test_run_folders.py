"""Whatever has happened to a run folder, its readers give a report or a clear refusal."""

import json
import os
import random
import shutil
from collections import Counter

import pytest
from click.testing import CliRunner

from relight.cli.main import main
from relight.record.events import reader
from relight.util import files
from support.commands import CHECKOUT

FIXTURES = CHECKOUT / "tests/fixtures"
ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 150))
ODD_VALUES = [None, True, -1, 0, 2**31, 10**30, 1.5, 1e308, float("nan"), "", "x", "\ud800", "\0", "../.."]
ODD_VALUES += [[], [None], [[1]], {}, {"a": 1}]
READERS = [["report"], ["report", "--json"], ["report", "--html", "page.html"], ["job", "status"], ["bundle"]]


def places(tree):
    for key in list(tree) if isinstance(tree, dict) else range(len(tree)):
        yield tree, key
        if isinstance(tree[key], (dict, list)):
            yield from places(tree[key])


def with_a_value_changed(content, seeded):
    lines = [json.loads(line) for line in content.splitlines()]
    tree, key = seeded.choice(list(places(lines)))
    if seeded.random() < 0.15:
        del tree[key]
    else:
        tree[key] = seeded.choice(ODD_VALUES)
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def damage(path, seeded):
    content = path.read_bytes()
    at = seeded.randrange(len(content) + 1)
    if path.suffix in (".json", ".jsonl") and seeded.random() < 0.8:
        path.write_bytes(with_a_value_changed(content, seeded))
    elif seeded.random() < 0.8:
        lines = content.splitlines(True)
        shuffled = b"".join(seeded.choices(lines, k=len(lines)))
        path.write_bytes(
            seeded.choice(
                [content[:at], content[:at] + seeded.randbytes(8) + content[at + 8 :], shuffled, b"[" * 10**5]
            )
        )
    else:
        path.unlink()
        seeded.choice([path.mkdir, lambda: os.mkfifo(path), lambda: path.symlink_to(path), lambda: None])()


def read(arguments):
    result = CliRunner().invoke(main, [*arguments, "run"], catch_exceptions=False)
    assert result.exit_code in (0, 2), result.output
    if "--json" in arguments and result.exit_code == 0:
        assert json.loads(result.stdout, parse_constant=pytest.fail)["format"] == 1
    return result


@pytest.mark.parametrize("fixture", ["format-1", "format-1-resumable", "format-1-ranks", "format-1-job"])
def test_damage(fixture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")  # No Slurm is to be asked about the fixture's job.
    folder, reports = tmp_path / "run", Counter()
    for number in range(ROUNDS):
        seeded = random.Random(f"{fixture} {number}")
        shutil.rmtree(folder, ignore_errors=True)
        for each in (fixture, "format-1-memory"):
            shutil.copytree(FIXTURES / each, folder, dirs_exist_ok=True)
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        damage(seeded.choice(paths + [folder / "events.jsonl"] * (len(paths) // 2)), seeded)
        for arguments in READERS[: None if number % 50 == 0 else -1]:  # A bundle runs the doctor, which is slow.
            reports[" ".join(arguments)] += read(arguments).exit_code == 0
    # Most damage is to one value or to a file that a reader does not need, and must not cost the whole report.
    expected = [*READERS[:3], *READERS[3:4] * (fixture == "format-1-job")]
    assert [each for each in expected if reports[" ".join(each)] < ROUNDS * 0.75] == [], reports
    assert reports["bundle"]


@pytest.mark.parametrize(
    ("name", "limit"), [("events.jsonl", reader.LARGEST_EVENTS_BYTES), ("run.json", files.LARGEST_JSON_BYTES)]
)
def test_a_file_past_its_limit_is_refused_unread(name, limit, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(FIXTURES / "format-1", "run")
    os.truncate(f"run/{name}", limit + 1)
    result = read(["report"])
    assert (result.exit_code, f"{name}: it is over {limit >> 20} MiB" in result.output) == (2, True)
