"""A restart of ranks or of a command goes on from the dead training's slots, while they are being written."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder
from support.commands import RELIGHT, is_gone, wait_until
from support.private import saving_every
from support.ranks import ON_LOOPBACK, TORCHRUN, digests, processes_in, script, undisturbed
from support.slots import slots_of, slow_disk

pytestmark = pytest.mark.slow

PAUSE = """
    while step in (9, 14) and not os.path.exists(f"go {step}"):
        once(f"at {step} {rank}")
        time.sleep(0.01)
"""
ALONE = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=0"
LAUNCHERS = {
    "nproc": ["--nproc", 2],
    "torchrun": ["--resume", *TORCHRUN, "--nproc-per-node=2"],
    "pipeline": ["--resume", "sh", "-c", '"$@" | cat', "sh", *TORCHRUN, "--nproc-per-node=2"],
    "shell": ["--resume", "sh", "-c", f'{ALONE} "$0" "$@"; exit $?', sys.executable],
}


class Paused:
    """A run of 30 or 60 steps, which waits in steps 9 and 14."""

    def __init__(self, project, launcher, source, env=()):
        self.project, self.ranks = project, 1 if launcher == "shell" else 2
        command = [*RELIGHT, "run", "--dir", "run", "--snapshot-every", 4, *LAUNCHERS[launcher]]
        self.process = project.start([*command, project.write(source)], env=ON_LOOPBACK | dict(env))
        self.wait_for(9)

    @property
    def state(self):
        return read_run_state(RunFolder(self.project.path / "run"))

    @property
    def trainers(self):
        return [trainer.process.pid for _, trainer in sorted(self.state.trainings.trainers.items())]

    @property
    def on_disk(self):
        return sorted(path.name for path in self.project.path.glob("run/checkpoints/*"))

    def wait_for(self, step):
        marks = [self.project.path / f"at {step} {rank}" for rank in range(self.ranks)]
        wait_until(lambda: all(map(Path.exists, marks)) or self.process.poll() is not None, f"it is in step {step}")
        assert self.process.poll() is None, self.project.finish(self.process).stderr

    def go_on(self, step):
        (self.project.path / f"go {step}").touch()

    def kill_last_rank(self, step):
        trainer = psutil.Process(self.trainers[-1])
        trainer.kill()
        wait_until(lambda: is_gone(trainer), "it is dead")
        self.go_on(step)

    def finish(self):
        self.go_on(14)
        result = self.project.finish(self.process)
        assert not processes_in(self.project)
        assert not list(self.project.path.glob("run/checkpoints/.*"))
        return result


@pytest.mark.parametrize(
    ("launcher", "sharded", "has_run"),
    [("nproc", True, True), ("torchrun", False, False), ("shell", False, False)],
)
def test_a_restart_does_not_wait_for_the_disk(launcher, sharded, has_run, project):
    """Under the shell, the writer is in the middle of a write when the trainer dies."""
    source = script(PAUSE, sharded=sharded, resumable=has_run, epochs=1)
    run = Paused(project, launcher, source, env=saving_every(0.01) if launcher == "shell" else ())
    writers = [psutil.Process(writer.pid) for writer in run.state.writers]
    with slow_disk(run.trainers) as old_slots:
        before = run.on_disk
        run.kill_last_rank(9)
        run.wait_for(14)
        assert (run.on_disk, any(map(is_gone, writers))) == (before, False)
        for pid in run.trainers:  # They have let go of the old slots, and have filled their own.
            mapped = {int(line.split()[4]) for line in Path(f"/proc/{pid}/maps").read_text().splitlines()}
            assert old_slots.isdisjoint(mapped | slots_of(pid).keys())
            assert mapped & slots_of(pid).keys()
    wait_until(lambda: all(map(is_gone, writers)), "the first writers are done")
    assert "8" in run.on_disk
    result = run.finish()
    assert result.stderr.count("resuming from step 8 of the snapshot in memory") == 1, result.stderr
    assert digests(result) == undisturbed(project, run.ranks, sharded=sharded, epochs=1)
    report = project.report("run")
    assert [(each["cause"], each["action"]) for each in report["incidents"]] == [("killed", "restarted")]
    assert (report["restarts"], report["resumes"]) == (1, [{"step": 8, "check": "same"}])


def test_a_second_death_and_a_killed_writer_beside_a_restart_lose_nothing(project):
    run = Paused(project, "nproc", script(PAUSE, epochs=1), env=saving_every(0))
    wait_until(lambda: "8" in run.on_disk, "the ranks have written one in passing")
    with slow_disk(run.trainers):
        run.kill_last_rank(9)
        run.wait_for(14)
        os.kill(run.state.open_handovers[0].process.pid, signal.SIGKILL)
        run.kill_last_rank(14)
        wait_until(lambda: run.state.stops, "the second death is on record")
        assert "12" not in run.on_disk  # The disk is still the first attempt's.
    result = run.finish()
    assert [step for step, _ in run.state.resumes] == [8, 12]
    assert digests(result) == undisturbed(project, 2, epochs=1)


def test_under_a_shell_that_hides_the_failure_rank_0_still_saves_its_present_weights(project):
    run = Paused(project, "pipeline", script(PAUSE, resumable=False, epochs=1))
    run.kill_last_rank(9)
    result = run.finish()
    assert (result.returncode, run.state.restarts) == (0, 0)
    assert project.report("run")["checkpoint"]["step"] == 9
    assert "To resume from step 8" in result.stderr


def test_a_restart_that_is_refused_ends_only_once_the_snapshot_is_on_disk(project):
    run = Paused(project, "torchrun", script(PAUSE, resumable=False, epochs=1))
    launcher = psutil.Process(run.trainers[0]).parent()
    project.write(script(PAUSE, resumable=False, epochs=1).replace("for x, y in", "for pair in"))
    with slow_disk(run.trainers):
        run.kill_last_rank(9)
        wait_until(lambda: len(run.state.open_handovers) == 2, "both have handed over")
        wait_until(lambda: is_gone(launcher), "the launcher has ended")
        assert run.process.poll() is None
    result = run.finish()
    assert "not restarting" in result.stderr
    assert "run/checkpoints/8" in result.stderr, result.stderr
    assert "being written" not in result.stderr


def test_a_restart_says_so_if_the_snapshot_is_lost_before_it_is_loaded(project):
    gate = "import os, time\nwhile os.path.exists('hold'): time.sleep(0.01)\n"
    run = Paused(project, "shell", gate + script(PAUSE, resumable=False, epochs=1))
    (project.path / "hold").touch()
    writer = psutil.Process(run.state.writer.pid)
    (project.path / "run/checkpoints").touch()  # No checkpoint can be written now.
    with slow_disk(run.trainers):
        run.kill_last_rank(9)
        wait_until(lambda: run.state.restarts, "the command is started again")
    wait_until(lambda: is_gone(writer), "the writer has given up")
    (project.path / "run/checkpoints").unlink()
    (project.path / "hold").unlink()
    result = run.finish()
    assert result.returncode == 0, result.stderr
    assert "step 8 could not be written: File exists. The training goes on from step 0." in result.stderr
