"""When a snapshot is due, decided from counts and a clock that the test sets."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from relight.record.checkpoint.persist import save_every_s
from relight.record.config import Program, RunConfig
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.schedule import SnapshotDecision, SnapshotSchedule


def after_snapshot(step, waited_s, *, every=None, in_parts=False, **slots):
    clock = SimpleNamespace(now=1000.0)
    status = SimpleNamespace(**{"has_slots": True, "usual_cost_s": 0.1, "busy": False} | slots)
    schedule = SnapshotSchedule(status, every, lambda: clock.now)
    schedule.begin_snapshot(step)
    schedule.claim_disk(in_parts=in_parts)
    clock.now += waited_s
    return schedule


@pytest.mark.parametrize(
    ("last_step", "waited_s", "options", "step", "due"),
    [
        pytest.param(0, 0, {}, 1, True, id="the second comes at once"),
        pytest.param(5, 1e6, {}, 5, False, id="nothing has been trained since"),
        pytest.param(5, 19, {}, 6, False, id="it would cost over half a percent"),
        pytest.param(5, 21, {}, 6, True, id="it is affordable"),
        pytest.param(5, 21, {"busy": True}, 6, False, id="the slots are in use"),
        pytest.param(5, 599, {"usual_cost_s": 60}, 6, False, id="a slow one waits"),
        pytest.param(5, 601, {"usual_cost_s": 60}, 6, True, id="but for ten minutes at most"),
        pytest.param(5, 1e6, {"every": 10}, 9, False, id="by count, before the multiple"),
        pytest.param(5, 0, {"every": 10}, 10, True, id="by count, at the multiple"),
        pytest.param(5, 0, {"every": 10}, 13, True, id="by count, past a missed multiple"),
        pytest.param(5, save_every_s() - 1, {"has_slots": False}, 6, False, id="without slots, too soon"),
        pytest.param(5, save_every_s() + 1, {"has_slots": False}, 6, True, id="without slots, at the disk's pace"),
        pytest.param(5, 1e6, {"in_parts": True}, 99, False, id="ranks without a vote ignore the time"),
        pytest.param(5, 0, {"in_parts": True}, 100, True, id="and go by the batch"),
    ],
)
def test_whether_a_snapshot_is_due(last_step, waited_s, options, step, due):
    assert after_snapshot(last_step, waited_s, **options).is_due(step, batch_index=step) == due


def test_the_first_snapshot_is_due_at_once_and_again_if_it_is_cancelled():
    schedule = SnapshotSchedule(SimpleNamespace(), every=100)
    assert schedule.is_due(0, 0)
    schedule.begin_snapshot(0)
    assert not schedule.is_due(0, 0)
    schedule.cancel_snapshot()
    assert schedule.is_due(0, 0)


@pytest.mark.parametrize("for_disk", [True, False])
def test_a_vote_of_the_ranks_serves_for_one_snapshot(for_disk):
    schedule = after_snapshot(5, 0, in_parts=True)
    schedule.agree(SnapshotDecision(due=True, for_disk=for_disk))
    assert schedule.is_due(7, 7)
    schedule.begin_snapshot(7)
    assert schedule.claim_disk(in_parts=True) == for_disk
    assert not schedule.is_due(100, 100)


def test_no_snapshot_is_ever_due_in_a_replay():
    def is_due(**settings):
        config = RunConfig(program=Program(name="train.py"), folder="run", **settings)
        return Checkpointer(
            Mock(step=0), Mock(), Mock(spoiled=False), Mock(rank_info=None), Mock(slots=[]), Mock(), config, Mock()
        ).is_due(0)

    assert (is_due(), is_due(replay_of="failed-run")) == (True, False)
