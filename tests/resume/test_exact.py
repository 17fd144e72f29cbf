"""A run that is killed again and again ends bit for bit as one without relight."""

import signal

import pytest

from support import scenarios
from support.commands import WITH_SUPPORT

pytestmark = pytest.mark.slow

KILLED_AT = (1, 7, 11, 12, 16, 19)  # The first step, in an epoch, at its edge, and later.
EXACT = [name for name in scenarios.SCENARIOS if name != "persistent workers"]


def outcome(project, name, device):
    """Kill the scenario at each of those steps, and then let it finish.

    Returns whether it ends as it does without relight, the checkpoint that each kill has left, and all messages.
    """

    def train(*arguments):
        return project.python("-m", "support.scenarios", name, *arguments, device=device, env=WITH_SUPPORT)

    lives, saved = [train()], []
    for step in KILLED_AT:
        lives.append(train("run", step))
        saved.append(project.report("run")["checkpoint"])
    lives.append(train("run"))
    messages = "".join(each.stderr for each in lives)
    assert [each.returncode for each in lives] == [0, *[-signal.SIGKILL] * len(KILLED_AT), 0], messages
    assert lives[0].stdout
    return lives[0].stdout == lives[-1].stdout, saved, messages


@pytest.mark.parametrize("name", EXACT)
def test_on_the_cpu(name, project):
    same, saved, messages = outcome(project, name, "cpu")
    assert same
    assert "not exact" not in messages
    assert all(each["exact"] for each in saved), saved
    if name not in ("without batches", "two loaders"):  # Snapshots only between epochs; uncounted steps.
        assert [each["step"] for each in saved] == [step - 1 for step in KILLED_AT]


@pytest.mark.parametrize("name", ["workers", "accumulation"])
def test_on_an_accelerator(name, accelerator, project):
    same, _, _ = outcome(project, name, accelerator)
    assert same


def test_persistent_workers_keep_their_random_numbers(project):
    same, saved, messages = outcome(project, "persistent workers", "cpu")
    assert (same, [each["exact"] for each in saved]) == (True, [True] * len(KILLED_AT)), messages
