"""The rules for a requeue, as a table. test_slurm.py has requeues on a real cluster."""

import pytest

from relight.jobs.runner.requeue import decide_requeue


@pytest.mark.parametrize(
    ("stop", "fruitless_before", "facts", "requeue", "fruitless_after", "refusal"),
    [
        ("none", 1, {}, False, 1, None),
        ("cancelled", 0, {}, False, 0, None),
        ("timed-out", 0, {"is_wanted": False}, False, 0, None),
        ("timed-out", 1, {}, True, 0, None),
        ("preempted", 0, {}, True, 0, None),
        ("requeued", 0, {}, True, 0, None),
        ("timed-out", 0, {"has_progressed": False}, True, 1, None),
        ("timed-out", 1, {"has_progressed": False}, False, 2, "2 starts in a row ended with no new checkpoint"),
        ("preempted", 1, {"has_progressed": False}, True, 1, None),
        ("preempted", 0, {"may_rerun": False}, False, 0, "the script would begin anew"),
        ("timed-out", 1, {"may_rerun": False, "has_progressed": False}, False, 2, "the script would begin anew"),
    ],
)
def test_the_decision(stop, fruitless_before, facts, requeue, fruitless_after, refusal):
    usual = {"is_wanted": True, "may_rerun": True, "has_progressed": True}
    decision = decide_requeue(stop, fruitless_before, **usual | facts)
    assert (decision.requeue, decision.fruitless_starts) == (requeue, fruitless_after)
    assert refusal in decision.refusal if refusal else decision.refusal is None
