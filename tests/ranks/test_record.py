"""Reading back what several ranks have written, without starting any."""

from relight.incidents.incident import Incident
from relight.record.config import Program
from relight.record.events.reader import RunState, read_run_state
from relight.record.rank_info import RankInfo
from relight.record.rank_join import join_group
from relight.record.start import start_run
from relight.supervisor.watchdog.watchdog import abort, is_aborted


def test_a_better_diagnosis_replaces_that_ranks_incident_and_no_other(tmp_path):
    events = start_run(Program(name="train.py"), tmp_path / "run")
    events.group_started("launch", 0, 2, supervised=True)
    events.incident(Incident(cause="exception", step=3, rank=0, summary="A worker died."))
    events.incident(Incident(cause="killed", step=3, rank=1, summary="SIGKILL."))
    events.diagnosed(Incident(cause="host-out-of-memory", step=3, rank=0, summary="The OOM killer took a worker."))
    found = [(each.rank, each.cause) for each in read_run_state(events.folder).incidents]
    assert found == [(0, "host-out-of-memory"), (1, "killed")]


def test_a_launch_with_the_name_of_an_earlier_one_obeys_only_its_own_abort(tmp_path):
    def join(rank, run_state):
        return join_group(folder, run_state, RankInfo(rank=rank, size=2, launch="fixed port"), supervised=False)

    folder = start_run(Program(name="train.py"), tmp_path / "run").folder
    abort(earlier := join(0, RunState()))
    assert is_aborted(earlier)
    first = join(0, RunState())
    assert not is_aborted(first)
    abort(first)
    assert is_aborted(join(1, read_run_state(folder)))
