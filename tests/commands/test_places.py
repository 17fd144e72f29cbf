"""Which folder each training of a command gets."""

from relight.record.command import Command
from relight.record.config import Program, RunConfig
from relight.record.places import has_had_place, take_place
from relight.record.start import start_run


def sweep(home, *scripts):
    """Record a failed start of a command in `home`. Returns each script's place, and whether it has had one before."""
    program = Program(name="sh", is_command=True, cwd=str(home))
    events, found = start_run(program, home / "run"), []
    command = Command.of(RunConfig(program=program, folder=str(home / "run")))
    for script in (Program(name=name, cwd=str(home)) for name in scripts):
        is_known = has_had_place(command, script)
        training = take_place(command, script, None, is_own=False, can_replay=False)
        training.ended("failed", 1)
        found.append((str(training.folder.path.relative_to(home / "run")), is_known))
    events.ended("failed", 1)
    return found


def test_trainings_find_their_places_again_however_often_the_project_moves(tmp_path):
    (home := tmp_path.resolve() / "first").mkdir()
    assert sweep(home, "a/train.py", "b/train.py") == [(".", False), ("trainings/2", False)]
    for name in ("second", "third"):
        home = home.rename(home.with_name(name))
        assert sweep(home, "b/train.py", "a/train.py") == [("trainings/2", True), (".", True)]
    assert sweep(home, "c/train.py") == [("trainings/1", False)]
