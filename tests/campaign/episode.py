"""One training run that suffers a seeded series of faults."""

import json
import os
import random
import resource
import shlex
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from campaign.checks import BROKEN_OFF, LOST, MISDIAGNOSED, Checks
from campaign.plan import BAD_DATA, IN_SCRIPT, STEPS_OF_GRACE, STEPS_TO_ROLL_BACK, WHILE_STOPPED, plan_of
from relight.record.checkpoint.manifest import UNFINISHED
from relight.record.events.writer import read_steps_passed
from relight.record.folder import RUNS, RunFolder
from support.commands import RELIGHT, is_gone, wait_until
from support.private import saving_every
from support.ranks import ON_LOOPBACK, processes_in

HERE = Path(__file__).parent
# To relight the first is a command, and the second a script of its own that turns out to be a launcher.
_TORCHRUNS = ["torchrun"], [sys.executable, "-m", "torch.distributed.run"]
_STEPS_AT_FULL_SPEED = 3  # after the step of a fault
_WAIT_S = 180


class Episode:
    def __init__(self, project, seed, setup, kinds, temporary):
        """`temporary` becomes TMPDIR."""
        self.project, self.setup, self.seeded = project, setup, random.Random(seed)
        self.plan = plan_of(self.seeded, kinds, setup.ranks)
        self.steps = self.plan[-1].step + 3 * STEPS_OF_GRACE
        self.folder = RunFolder(project.path / RUNS / "run")
        self.checks, self.struck = Checks(project, self.folder), Counter()
        self._temporary, self._spare_after_s = temporary, self.seeded.choice(["0", "inf"])
        self._torchrun = _TORCHRUNS[setup.script == "Run"]
        self._divergences = [each.step for each in self.plan if each.kind == "divergence"]
        self._trainers, self._lives = {}, set()  # the present ones by rank, and the files of all that were seen
        self._to_come = []  # the kinds that are yet to follow the present fault
        self._resumes_from = 0  # or from a later step
        self._killed_workers = self._limit = self._paused_rank = 0

    def play(self):
        """Return the problems, each a kind and a description. `struck` has the faults that really were."""
        try:
            self._train_with_faults()
            self._train_undisturbed()
            self.checks.weights(self.setup.ranks)
        except (AssertionError, subprocess.TimeoutExpired, psutil.Error) as error:
            self.checks.note(BROKEN_OFF, f"{error!r}\n{(self.project.path / 'run.log').read_text()[-3000:]}")
            for process in processes_in(self.project):
                with suppress(psutil.Error):
                    process.kill()
        return self.checks.problems

    def _train_with_faults(self):
        # With the slower pace the writer is at work before a fault comes. With the faster, more faults land in a step.
        pace_s = self.seeded.choice([0.005, 0.05])
        self._write_task("run", divergences=self._divergences, rollbacks=[], pace_s=pace_s)
        self._allow(0)
        self.running = self._start(self._command("run"))
        for fault in (each for each in self.plan if each.kind not in IN_SCRIPT):
            if (step := self._moment_of(fault)) + 2 * STEPS_OF_GRACE < self.steps:
                self._wait_for_step(step)
                time.sleep(self.seeded.uniform(0, 3 * pace_s))
                self._to_come, self._paused_rank = list(fault.then), self.seeded.randrange(self.setup.ranks)
                self._strike(fault.kind, fault.rank)
                self._strike_in_resume()
        self._wait_for_step(self.steps - STEPS_OF_GRACE)
        self._allow(self.steps)
        assert self.running.wait(_WAIT_S) == 0, "the run has failed at its end"
        self.struck.update(each.kind for each in self.plan if each.kind in IN_SCRIPT)
        self.checks.processes()
        self.checks.usable_checkpoints()
        self.checks.status("finished", "at the end")
        self.checks.faults_in_script(self.plan)
        self.checks.files(self._temporary, self._killed_workers)

    def _train_undisturbed(self):
        """Train with the same bad batches and no other fault. The script repeats the rollbacks by itself."""
        self._write_task("undisturbed", divergences=[], rollbacks=self.checks.rollbacks())
        options = ["--dir=undisturbed", "--on-bad-batch=skip", *["--nproc=2"] * (self.setup.ranks > 1)]
        result = self.project.relight("run", *options, HERE / "victim.py", "undisturbed", env=ON_LOOPBACK)
        assert result.returncode == 0, result.stderr

    def _strike(self, kind, rank=0):
        """Each fault's method returns False if it has found nothing to strike."""
        with (self.project.path / "run.log").open("a") as log:
            print(f"CAMPAIGN: {kind}, rank {rank}, at step {self._step()}", file=log)
        self.struck[kind] += 1
        if getattr(self, kind)(rank) is False:
            self.struck[kind] -= 1
        self.checks.checkpoints(f"after {kind}")

    # Faults that the run goes on beside

    def kill_writer(self, rank):
        """Kill the checkpoint writer while it has a file of a checkpoint open. Checkpoints must still come."""
        writer, last_step = wait_until(lambda: self._writer(rank), "there is a writer"), self._limit + 5
        while not self._catch_writing(writer):
            if self._step() >= last_step:
                return False
            time.sleep(0.001)
        writer.kill()
        step = self._step()
        self._allow(step + 4)
        while (newest := self.checks.usable_checkpoints()[:1]) == [] or newest[0].step <= step:
            if self._step() >= self._limit + 6:
                self.checks.note(LOST, f"none was written after the writer's death at step {step}")
                break
            time.sleep(0.1)
        return True

    def clean_live(self, _rank):
        if (result := self._clean(1, *self.seeded.choice([[], ["--all"]]))).returncode:
            self.checks.note(LOST, f"clean has failed, or has touched the live run: {result}")

    # Faults after which relight restarts the run

    def kill(self, rank):
        self._restarts_after(self._trainers[rank].kill, rank, "killed")

    def kill_in_snapshot(self, rank):
        self._restarts_after(lambda: self._order(f"die-in-snapshot-{rank}", self.seeded.random()), rank, "killed")

    def kill_worker(self, rank):
        trainer, failures = self._trainers[rank], len(self._failures())

        def workers():  # From Python 3.14 on they are a fork server's children.
            return [each for each in trainer.children(recursive=True) if each.name() == "pt_data_worker"]

        def strike():  # Between epochs there is none.
            with suppress(psutil.NoSuchProcess):
                wait_until(workers, "the loader has a worker")[0].kill()
                self._killed_workers += 1
            deadline = time.monotonic() + 8
            while not (is_noticed := len(self._failures()) > failures) and time.monotonic() < deadline:
                time.sleep(0.05)
            return is_noticed

        self._restarts_after(lambda: wait_until(strike, "a worker's death is noticed"), rank, "killed", "exception")

    def out_of_memory(self, rank):
        self._restarts_after(lambda: self._order(f"exhaust-{rank}", ""), rank, "host-out-of-memory")

    def full_disk(self, rank):
        """No weights can be written until the next attempt has begun."""
        logs = (self.folder.events, self.folder.output, self.project.path / "run.log")
        self._limit_files(max(each.stat().st_size for each in logs if each.exists()) + 50_000)
        self.kill(rank)

        def lift():  # Again and again, since a fork that was under way has kept the limit.
            is_back = self._see_trainers() or (self.project.path / "paused").exists()
            self._limit_files(resource.RLIM_INFINITY)
            time.sleep(0 if is_back else 0.2)
            return is_back

        self._wait(lift, "the next attempt has begun")

    # Faults after which the user starts the run again

    def sigterm(self, _rank):
        self.running.terminate()
        self._start_again("interrupted")

    def kill_supervisor(self, rank):
        self.running.kill()
        self.running.wait()
        self.checks.status("running", "after the supervisor's death")
        self._trainers[rank].terminate()
        self._start_again("interrupted")

    def kill_all(self, _rank):
        for process in [self.running, *self._trainers.values()]:
            with suppress(ProcessLookupError):
                os.killpg(os.getpgid(process.pid), signal.SIGKILL)
        self._killed_workers += self.setup.ranks
        self._start_again("failed")

    # Faults of a stopped run

    def damage(self, _rank):
        if len(usable := self.checks.usable_checkpoints()) < 2:  # With none left, a resume is rightly refused.
            return False
        path = self.seeded.choice(sorted(usable[0].path.rglob("*.safetensors")))
        content = bytearray(path.read_bytes())
        content[self.seeded.randrange(len(content))] ^= 1
        path.write_bytes(self.seeded.choice([content, content[:-1]]))
        self.checks.damaged.add(usable[0].path)
        self.checks.saved_step = usable[1].step
        return True

    def kill_clean(self, _rank):
        result = self._clean(self.seeded.randint(2, 6))
        assert result.returncode in (0, -signal.SIGKILL), result.stderr
        self.checks.damaged = {path for path in self.checks.damaged if path.exists()}
        return result.returncode != 0

    # Faults of a resume. The script waits for them.

    def kill_in_resume(self, rank):
        def strike():  # The file has to be gone before the next trainer makes its own.
            paused.suspend()
            (self.project.path / "paused").unlink()
            paused.kill()

        paused = self._paused()
        self._restarts_after(strike, rank, "killed", may_stop=True)  # It may take this for the last fault again.

    def stop_in_resume(self, _rank):
        paused = self._paused()
        self.running.terminate()
        deadline = time.monotonic() + 1  # The signal may be put off until the script goes on.
        while not is_gone(paused) and time.monotonic() < deadline:
            time.sleep(0.02)
        (self.project.path / "paused").unlink()
        self._start_again("interrupted")

    # Driving the run

    def _write_task(self, name, **own):
        bad_data = [(each.step, each.kind, each.rank) for each in self.plan if each.kind in BAD_DATA]
        self._order(f"{name}.json", json.dumps(vars(self.setup) | own | {"steps": self.steps, "bad_data": bad_data}))

    def _command(self, name):
        script, launcher = [HERE / "victim.py", name], self.setup.launcher
        options = ["--dir", RUNS / name, "--on-bad-batch=skip", "--on-divergence=rollback", "--snapshot-every=2"]
        options += ["--max-restarts", len(self.plan), *["--resume"] * bool(launcher or self.setup.script != "Run")]
        if launcher == "bash":
            self.project.write(f"set -e\n{shlex.join(map(str, [sys.executable, *script]))}\necho done", "train.sh")
            return ["run", *options, "bash", "train.sh"]
        if launcher == "torchrun":
            own = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", f"--log-dir={os.devnull}"]
            return ["run", *options, *self._torchrun, *own, *script]
        return ["run", *options, *["--nproc=2"] * (self.setup.ranks > 1), *script]

    def _start(self, arguments):
        env = {**saving_every(0.05), **ON_LOOPBACK, "TMPDIR": str(self._temporary)}
        env["RELIGHT_SPARE_AFTER_S"] = self._spare_after_s
        env["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        with (self.project.path / "run.log").open("a") as log:
            return self.project.start([*RELIGHT, *arguments], env=env, stdout=log, stderr=log)

    def _start_again(self, status):
        self.running.wait(_WAIT_S)
        self.checks.processes()
        self.checks.status(status, f"before a new start at step {self._step()}")
        self.checks.checkpoints("before a new start")
        while self._to_come and self._to_come[0] in WHILE_STOPPED:
            self._strike(self._to_come.pop(0))
        self._expect_new_trainers()
        self.running = self._start(self.seeded.choice([["resume"], self._command("run")]))

    def _restarts_after(self, strike, rank, *causes, may_stop=False):
        def restarts():
            return sum(start.restarts for start in self.checks.starts())

        restarts_before, failures = restarts(), len(self._failures())
        self._expect_new_trainers()
        strike()
        wait_until(lambda: restarts() > restarts_before or self.running.poll() is not None, "it restarts")
        found = [(each.cause, each.rank) for each in self._failures()[failures:]]
        if found not in ([(cause, rank)] for cause in causes):
            self.checks.note(MISDIAGNOSED, f"{found} for {causes[0]} on rank {rank} at step {self._step()}")
        if self.running.poll() is not None:
            assert may_stop, "it was not restarted"
            self._start_again("failed")

    def _expect_new_trainers(self):
        """Note what they have to go on from, and have one of them wait if a fault is to strike its resume."""
        self._see_trainers()
        self._resumes_from, self._trainers = self.checks.saved_step, {}
        if self._to_come:
            where = "load" if self._to_come[0] == "kill_in_resume" else self.seeded.choice(["start", "load"])
            self._order(f"pause-{self._paused_rank}", where)

    def _strike_in_resume(self):
        while self._to_come:
            kind = self._to_come.pop(0)
            self._wait((self.project.path / "paused").exists, "the resume has begun")
            self._strike(kind, self._paused_rank)

    def _moment_of(self, fault):
        """Return the fault's step, or a later one if the script has run ahead or a divergence is near."""
        step = max(fault.step, self._step() + 2)
        for ruined in self._divergences:
            if ruined - STEPS_OF_GRACE * (1 + (fault.kind == "kill_writer")) <= step <= ruined + STEPS_TO_ROLL_BACK:
                step = ruined + STEPS_TO_ROLL_BACK
        return step

    def _wait_for_step(self, step):
        self._allow(step + _STEPS_AT_FULL_SPEED)
        self._wait(lambda: self._step() >= step - 1 and self._see_trainers(), f"step {step} is near")
        self.checks.checkpoints(f"by step {step}")
        self._wait(lambda: self._step() >= step, f"step {step} is reached")

    def _see_trainers(self):
        """Take up those that have come to their first step, check which that was, and return whether all have."""
        for path in set(self.project.path.glob("life-*")) - self._lives:
            self._lives.add(path)
            rank, pid = map(int, path.name.split("-")[1:])
            if (step := int(path.read_text())) < self._resumes_from:
                self.checks.note(LOST, f"rank {rank} has gone on from step {step}, not from {self._resumes_from}")
            with suppress(psutil.NoSuchProcess):
                if not is_gone(trainer := psutil.Process(pid)):
                    self._trainers[rank] = trainer
        return len(self._trainers) == self.setup.ranks

    def _wait(self, condition, what):
        def is_met():
            assert self.running.poll() is None, f"the run has ended before {what}"
            return condition()

        wait_until(is_met, what)

    def _step(self):
        return read_steps_passed(self.folder) or 0

    def _failures(self):
        return self.checks.incidents("stopped", "restarted")

    def _paused(self):
        return psutil.Process(int((self.project.path / "paused").read_text()))

    def _allow(self, step):
        """The script slows down from there on."""
        self._limit = step
        self._order("limit", step)

    def _order(self, name, content):
        (self.project.path / "order.new").write_text(str(content))
        (self.project.path / "order.new").replace(self.project.path / name)

    def _clean(self, killed_at_change, *options):
        return self.project.python(HERE / "killed_clean.py", killed_at_change, "clean", "--yes", *options)

    def _limit_files(self, size):
        """Limit the size of the files that the run's processes write."""
        for process in processes_in(self.project):
            with suppress(psutil.Error):
                process.rlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def _writer(self, rank):
        """Return the checkpoint writer of a rank's present trainer, or None."""
        start = self.checks.starts()[-1]
        writer = (start.group.ranks[rank] if start.group else start).writer
        return psutil.Process(writer.pid) if writer and writer.runs_here() else None

    def _catch_writing(self, writer):
        """Return whether the writer is in the middle of a checkpoint. If so, it has been stopped there."""

        def is_writing():
            with suppress(OSError):
                links = (os.readlink(each) for each in Path(f"/proc/{writer.pid}/fd").iterdir())
                return any(UNFINISHED in each for each in links)
            return False

        if is_writing():
            writer.suspend()
            wait_until(lambda: writer.status() == psutil.STATUS_STOPPED, "the writer has stopped")
            if is_writing():
                return True
            writer.resume()
        return False
