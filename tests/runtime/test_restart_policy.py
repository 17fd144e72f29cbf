"""The supervisor's decisions, as tables. tests/resume/test_restart.py has restarts of real processes."""

import json
import random
import signal

import pytest

from relight.incidents.incident import Incident
from relight.record.config import Program
from relight.record.events.reader import read_run_state
from relight.record.start import start_run
from relight.supervisor.exit import classify_exit
from relight.supervisor.restart import Fault, RestartPolicy


def fault(cause="killed", step=5, saved_step=0, crashed=False, under_way=True, **fields):
    incident = Incident(cause=cause, step=step, **fields)
    return Fault(incident=incident, crashed=crashed, under_way=under_way, batch=step, saved_step=saved_step)


@pytest.mark.parametrize(
    ("exit_code", "recorded", "outcome"),
    [
        (0, None, "finished"),
        (0, "finished", "finished"),
        (0, "interrupted", "interrupted"),
        (0, "failed", "failed"),
        (3, None, "failed"),
        (3, "finished", "failed"),
        (143, "interrupted", "interrupted"),
        (-signal.SIGTERM, None, "interrupted"),
        (-signal.SIGTERM, "failed", "failed"),
        (-signal.SIGKILL, None, "failed"),
        (-signal.SIGSEGV, "finished", "failed"),
    ],
)
def test_the_outcome_of_an_exit(exit_code, recorded, outcome):
    assert classify_exit(exit_code, recorded) == outcome


@pytest.mark.parametrize(
    ("first", "action"),
    [
        (fault("killed"), "restart"),
        (fault("hang"), "restart"),
        (fault("gpu-out-of-memory"), "restart"),
        (fault("illegal-memory-access"), "restart"),
        (fault("index-out-of-range"), "stop"),
        (fault("shape-mismatch"), "stop"),
        (fault("exception", error_type="ConnectionResetError"), "restart"),
        (fault("exception", error_type="RuntimeError", worker_died=True), "restart"),
        (fault("exception", error_type="RuntimeError", device_error=True), "restart"),
        (fault("exception", error_type="KeyError"), "stop"),
        (fault("exception", error_type="DistBackendError"), "restart"),
        (fault("exception", error_type="KeyError", summary="OSError: CUDA error in DataLoader worker (pid 7)"), "stop"),
    ],
)
def test_only_a_fault_that_may_pass_is_restarted(first, action):
    assert RestartPolicy(3).decide(first, skipping=False).action == action


@pytest.mark.parametrize(
    ("max_restarts", "skipping", "faults", "actions"),
    [
        (0, False, [fault()], "stop"),
        (3, False, [fault(), fault()], "restart stop"),
        (3, True, [fault(), fault()], "restart stop"),
        (3, False, [fault(crashed=True)] * 2, "restart stop"),
        (3, True, [fault(crashed=True)] * 3, "restart drop stop"),
        (3, True, [fault("illegal-memory-access"), fault(crashed=True)], "restart drop"),
        (3, False, [fault(rank=0), fault(rank=1)], "restart restart"),
        (2, False, [fault(under_way=False)] * 3, "restart restart stop"),
        (2, False, [fault(step=step) for step in (5, 6, 7)], "restart restart stop"),
        (1, False, [fault(step=step, saved_step=step) for step in (5, 6, 7)], "restart restart restart"),
    ],
)
def test_restarts_end_when_a_fault_repeats_or_nothing_new_is_saved(max_restarts, skipping, faults, actions):
    policy = RestartPolicy(max_restarts)
    assert [policy.decide(next_fault, skipping=skipping).action for next_fault in faults] == actions.split()


@pytest.mark.parametrize(
    ("summary", "action"),
    [
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "restart"),
        ("RuntimeError: DataLoader worker (pid 7) is killed by signal: Killed.", "restart"),
        ("RuntimeError: cuDNN error: CUDNN_STATUS_INTERNAL_ERROR", "restart"),
        ("KeyError: 'label'", "stop"),
    ],
)
def test_an_incident_of_the_first_release_gets_the_same_decision(tmp_path, summary, action):
    folder = start_run(Program(name="train.py"), tmp_path / "run").folder
    event = {"event": "incident", "time": 1.0, "incident": {"cause": "exception", "step": 5, "summary": summary}}
    with folder.events.open("a") as events:
        print(json.dumps(event), file=events)
    (incident,) = read_run_state(folder).stops
    old = Fault(incident=incident, crashed=False, under_way=True, batch=5, saved_step=0)
    assert RestartPolicy(3).decide(old, skipping=False).action == action


@pytest.mark.parametrize("seed", range(20))
def test_while_restarts_are_left_a_kill_at_a_new_step_is_restarted(seed):
    """Ranks rely on that when they do without a rescue."""
    seeded = random.Random(seed)
    policy = RestartPolicy(max_restarts := seeded.randrange(4))
    assert policy.has_restarts_left == bool(max_restarts)
    for step in range(12):
        is_sure = policy.has_restarts_left
        decision = policy.decide(fault(step=step, saved_step=seeded.randrange(step + 1)), skipping=False)
        assert decision.action == "restart" or not is_sure
