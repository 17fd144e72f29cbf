import re
import subprocess
import sys
from pathlib import Path

import pytest

from relight.diagnose.logs.explain import explain_text
from relight.incidents.causes.catalogue import CAUSES, all_phrases, cause_of_error, recognize
from relight.incidents.causes.phrases import normalize, phrases_of
from relight.incidents.causes.rules import BROAD_RULES, RULES, Rule
from relight.incidents.causes.schema import Confidence
from relight.incidents.causes.topics import TOPICS
from support.logs import GUESSES, MESSAGES, PLAIN_BUGS, PROGRESS, TERMS, WORDINGS, traceback


def is_conditional(pattern):
    return bool(pattern.line or pattern.near or pattern.raised_in)


@pytest.mark.parametrize("name", CAUSES)
def test_every_row_is_found_and_has_advice(name):
    cause, message = CAUSES[name], MESSAGES[name]
    assert cause.advice
    assert set(cause.follows) <= CAUSES.keys() - {name}
    assert bool(cause.patterns) == (message is not None)
    if message is not None:
        found = explain_text(PROGRESS + traceback(message))
        is_sure = any(pattern.confidence is Confidence.SURE for pattern in cause.patterns)
        assert (found.cause, found.certain) == (name, is_sure)
        assert found.evidence == [message]
        assert cause_of_error(message).name == (name if is_sure else "exception")


@pytest.mark.parametrize("name", [name for name in CAUSES if CAUSES[name].patterns and name != "exception"])
def test_no_wording_of_a_row_is_taken_for_another_cause(name):
    unconditional = [
        pattern
        for pattern in CAUSES[name].patterns
        if pattern.confidence is not Confidence.WEAK and not is_conditional(pattern)
    ]
    texts = [
        re.sub(rb"\\d\{.*?\}|\.\{.*?\?", b"7", phrase.pattern) for each in unconditional for phrase in each.phrases
    ]
    found = {text: recognize(f"Error: {text.decode()}") for text in texts}
    assert {text: each and each.cause.name for text, each in found.items() if not each or each.cause.name != name} == {}


@pytest.mark.parametrize("case", WORDINGS)
def test_a_wording_is_found_where_it_counts(case):
    log, cause, certain = WORDINGS[case]
    found = explain_text(log)
    assert (found.cause, found.certain) == (cause, certain)


@pytest.mark.parametrize("name", [*RULES, *BROAD_RULES])
def test_each_rule_is_needed_and_only_guesses(name, monkeypatch):
    rules = RULES if name in RULES else BROAD_RULES
    cause = rules[name].cause or "exception"
    found = explain_text(GUESSES[name])
    assert (found.cause, found.certain) == (cause, False)
    monkeypatch.setitem(rules, name, Rule(None, r"(?!)"))
    assert explain_text(GUESSES[name]).cause != cause


@pytest.mark.parametrize("cause", TOPICS)
def test_each_topic_is_needed_and_only_guesses(cause, monkeypatch):
    found = explain_text(TERMS[cause])
    assert (found.cause, found.certain) == (cause, False)
    monkeypatch.delitem(TOPICS, cause)
    assert explain_text(TERMS[cause]).cause != cause


@pytest.mark.parametrize("error", PLAIN_BUGS)
def test_a_plain_bug_in_the_script_gets_no_cause(error):
    assert explain_text(traceback(error)).cause == "exception"
    assert recognize(error, [("train.py", "__init__")]) is None


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("progress = (step - warmup_steps) / (total_steps - warmup_steps)", "exception"),
        ("return peak * step / args.warm_up_iters", "exception"),
        ("return 0.1 ** (step // decay_steps)", "exception"),
        ("warmup_epochs = warmup_steps // num_batches", "empty-dataset"),
    ],
)
def test_a_schedule_that_divides_by_zero_is_no_empty_dataset(source, cause):
    assert explain_text(f"{source}\nZeroDivisionError: division by zero").cause == cause


def test_a_guess_gives_a_live_error_advice_but_no_cause():
    error = "RuntimeError: Unable to download the vocabulary"
    assert recognize(error) == (CAUSES["download-failed"], False, list(CAUSES["download-failed"].advice))
    assert cause_of_error(error).name == "exception"


def test_the_manual_lists_every_cause():
    docs = Path(__file__).parents[2] / "docs"
    manual = (docs / "explain.md").read_text() + (docs / "silent-failures.md").read_text()
    assert [name for name in CAUSES if f"`{name}`" not in manual] == []


def test_no_phrase_is_so_short_that_it_matches_by_chance():
    unguarded = [phrase for _, pattern, phrase in all_phrases() if not is_conditional(pattern)]
    assert [phrase.pattern for phrase in unguarded if len(phrase.pattern) < 9] == []


def test_a_template_has_choices_numbers_and_gaps():
    phrases = phrases_of("{Target|Label} # is ... bounds")
    assert [phrase.is_in(normalize("“label” -12 is\nout of BOUNDS")) for phrase in phrases] == [False, True]
    assert not any(phrase.is_in(normalize("Label x is out of bounds")) for phrase in phrases)


@pytest.mark.parametrize(
    ("error", "name"),
    [
        ("MemoryError: ", "host-out-of-memory"),
        ("ValueError: the loss is NaN at step 4", "non-finite"),
        ("IndexError: Target -3 is out of bounds.", "label-out-of-range"),
        ("ValueError: Using a target size (torch.Size([4])) that is different to the input size", "shape-mismatch"),
        ("RuntimeError: Error(s) in loading state_dict for Net:\n\tsize mismatch for fc.weight", "shape-mismatch"),
        ("RuntimeError: expected device cuda:0 and dtype Float but got device cuda:0 and dtype Long", "dtype-mismatch"),
        ("RuntimeError: expected device cuda:0 and dtype Float but got device cpu and dtype Float", "device-mismatch"),
        ("TypeError: expected type str but got int", "exception"),
        ("KeyError: 'finance'", "exception"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "exception"),  # only a guess
    ],
)
def test_a_live_error_gets_only_a_cause_that_is_certain(error, name):
    assert cause_of_error(error).name == name


def test_importing_the_catalogue_compiles_nothing():
    program = (
        "import dataclasses, enum, functools, re, string\n"
        "re._compile = None\n"
        "from relight.incidents.causes.catalogue import CAUSES\n"
        "assert not any('phrases' in vars(each) for cause in CAUSES.values() for each in cause.patterns)"
    )
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr == ""
