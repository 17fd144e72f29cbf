"""What a resume takes over from the earlier starts in its folder."""

import pytest

from relight.incidents.incident import Incident
from relight.record.config import Program
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter
from relight.record.start import start_run


@pytest.mark.parametrize(("second_has_trained", "steps", "restarts"), [(False, [3], 2), (True, [], 1)])
def test_a_start_that_ended_in_its_resume_hides_no_history(second_has_trained, steps, restarts, tmp_path):
    program = Program(name="train.py")
    first = start_run(program, tmp_path / "run")
    first.resumable("skip")
    first.on_device("cpu")
    first.incident(Incident(cause="non-finite", action="skipped", step=3, summary="NaN."))
    first.restarted(None)

    (second := EventWriter(first.folder)).started(program)
    second.resumable("skip")
    if second_has_trained:  # from the beginning
        second.on_device("cpu")

    (third := EventWriter(first.folder)).started(program)
    third.restarted(None)
    third.resumed(8)
    run_state = read_run_state(first.folder)
    assert ([each.step for each in run_state.incidents], run_state.restarts) == (steps, restarts)
