"""Advice is selected by what it needs, whatever its text mentions."""

import pytest

from relight.incidents.advice import Advice, Need, RunContext

ADVICE = [
    "Plain, though it mentions relight replay and {braces}.",
    Advice.when(Need.REPLAY, "Replay it."),
    Advice.when(Need.POLICY, "Skip with {skip}"),
    Advice.when(Need.NO_RELIGHT, "Use relight."),
]


@pytest.mark.parametrize(
    ("can_replay", "skip_command", "further"),
    [
        (True, "relight run {x}.py", ["Replay it.", "Skip with relight run {x}.py"]),
        (True, None, ["Replay it."]),
        (False, "protect()", ["Skip with protect()"]),
        (False, None, []),
    ],
)
def test_the_selection(can_replay, skip_command, further):
    selected = RunContext(can_replay=can_replay, policy_command=skip_command and (lambda *_: skip_command)).select(
        ADVICE
    )
    assert selected == [ADVICE[0], *further]
    assert {type(text) for text in selected} == {str}
