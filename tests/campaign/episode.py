"""One training run that suffers a seeded series of faults, and what went wrong with relight's handling of them."""

import json
import multiprocessing
import os
import random
import resource
import signal
import time
from collections import Counter
from contextlib import suppress

import psutil

from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.events.reader import read_run_state
from relight.record.events.writer import read_steps_passed
from relight.record.folder import RunFolder
from relight.report.report import Report
from relight.util.errors import RecordError
from support.commands import CHECKOUT, RELIGHT, wait_until
from support.private import saving_every
from support.ranks import processes_in

SCRIPT = CHECKOUT / "tests/campaign/victim.py"
BAD_DATA = {"bad index": "index-out-of-range", "NaN": "non-finite"}
# Each is a method below.
OF_PROCESSES = ("kill", "kill_worker", "kill_supervisor", "kill_all", "sigterm", "out_of_memory", "full_disk", "damage")
KINDS = (*BAD_DATA, *OF_PROCESSES)
_STEPS_APART = 14


class Episode:
    def __init__(self, project, seed, kinds, layout, script, temporary):
        """`layout` is "alone", "DDP" or "FSDP2", and `script` "Run" or "unmodified". `temporary` becomes TMPDIR."""
        self._script, self._temporary = script, temporary
        self.project, self.layout, self.seeded = project, layout, random.Random(seed)
        self.ranks = 1 if layout == "alone" else 2
        moments = [_STEPS_APART * number + self.seeded.randrange(8, 14) for number in range(len(kinds))]
        self.plan = [(step, kind, self.seeded.randrange(self.ranks)) for step, kind in zip(moments, kinds, strict=True)]
        self.steps = _STEPS_APART * (len(kinds) + 1)
        self.folder = RunFolder(project.path / "run")
        self.problems = []
        self._damaged = set()
        self._spare_after_s = "0" if seed % 2 else "inf"

    def play(self):
        """Returns how many problems of each kind there were. `problems` describes them."""
        self.project.finish(self._start("undisturbed"))
        self._allow(0)
        self.running = self._start("run")
        for step, kind, rank in self.plan:
            if kind in OF_PROCESSES:
                self._allow(step + 6)
                self._wait_for_step(step)
                time.sleep(self.seeded.uniform(0, 0.02))
                getattr(self, kind)(rank)
                self._check_checkpoints()
        self._allow(self.steps)
        self.running.wait(180)
        self._check_the_end()
        return Counter(kind for kind, _ in self.problems)

    # The faults

    def kill(self, rank):
        self._restarts_after(self._trainer(rank).kill, rank, "killed")

    def kill_worker(self, rank):
        trainer = self._trainer(rank)

        def workers():  # From Python 3.14 on they are a fork server's children.
            return [each for each in trainer.children(recursive=True) if each.name() == "pt_data_worker"]

        def strike():  # Between epochs there is none.
            with suppress(psutil.NoSuchProcess):
                wait_until(workers, "the loader has a worker")[0].kill()
            return self._has_failed(within_s=8)

        self._restarts_after(lambda: wait_until(strike, "a worker's death is noticed"), rank, "killed", "exception")

    def out_of_memory(self, rank):
        self._restarts_after((self.project.path / f"exhaust-{rank}").touch, rank, "host-out-of-memory")

    def full_disk(self, rank):
        """No weights can be written until the next attempt has begun."""
        limit = self.folder.events.stat().st_size + 50_000
        for process in processes_in(self.project):
            with suppress(psutil.Error):
                process.rlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        self.kill(rank)
        for process in processes_in(self.project):
            with suppress(psutil.Error):
                process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)

    def kill_supervisor(self, rank):
        trainer = self._trainer(rank)
        self.running.kill()
        self.running.wait()
        self._expect("running", "after the supervisor's death")
        trainer.terminate()
        self._start_again("interrupted")

    def kill_all(self, _rank):
        for process in [self.running, *map(self._trainer, range(self.ranks))]:
            with suppress(ProcessLookupError):
                os.killpg(os.getpgid(process.pid), signal.SIGKILL)
        self._start_again("failed")

    def sigterm(self, _rank):
        self.running.terminate()
        self._start_again("interrupted")

    def damage(self, _rank):
        def spoil():
            checkpoints = [each for each in list_checkpoints(self.folder)[0] if each.path not in self._damaged]
            if (
                len([each for each in checkpoints if each.has_position]) > 1
            ):  # With none left, a resume is rightly refused.
                path = self.seeded.choice(sorted(checkpoints[0].path.rglob("*.safetensors")))
                content = bytearray(path.read_bytes())
                content[self.seeded.randrange(len(content))] ^= 1
                path.write_bytes(self.seeded.choice([content, content[:-1]]))
                self._damaged.add(checkpoints[0].path)

        self.running.terminate()
        self._start_again("interrupted", spoil)

    # Driving the run

    def _start(self, folder):
        ranks = ["--nproc", self.ranks] * (self.ranks > 1)
        options = [*ranks, "--dir", folder, "--on-bad-batch", "skip", "--max-restarts", len(self.plan)]
        options += ["--resume"] * (self._script == "unmodified")
        bad = [each for each in self.plan if each[1] in BAD_DATA]
        env = {**saving_every(0.05), "TMPDIR": str(self._temporary), "OMP_NUM_THREADS": "1"}
        env["RELIGHT_SPARE_AFTER_S"] = self._spare_after_s if folder == "run" else "inf"
        with (self.project.path / f"{folder}.log").open("a") as log:
            command = [*RELIGHT, "run", *options, "--snapshot-every", 2, SCRIPT, folder, self.layout, self.steps]
            return self.project.start([*command, json.dumps(bad), self._script], env=env, stdout=log, stderr=log)

    def _allow(self, step):
        """The script slows down from there on, so that it is not over before a busy machine gets to the fault."""
        (self.project.path / "slow-from.new").write_text(str(step))
        (self.project.path / "slow-from.new").replace(self.project.path / "slow-from")

    def _wait_for_step(self, step):
        def is_there():
            assert self.running.poll() is None, (self.project.path / "run.log").read_text()[-3000:]
            return (
                all((self.project.path / f"trainer-{rank}").exists() for rank in range(self.ranks))
                and (read_steps_passed(self.folder) or 0) >= step
            )

        wait_until(is_there, f"step {step} is reached")

    def _trainer(self, rank):
        return psutil.Process(int((self.project.path / f"trainer-{rank}").read_text()))

    def _forget_trainers(self):
        for path in self.project.path.glob("trainer-*"):
            path.unlink()

    def _has_failed(self, within_s):
        deadline = time.monotonic() + within_s
        while not (failed := self._failures() > self._failures_before) and time.monotonic() < deadline:
            time.sleep(0.05)
        return failed

    def _failures(self):
        return sum(each.action in ("stopped", "restarted") for each in read_run_state(self.folder).incidents)

    def _restarts_after(self, strike, rank, *causes):
        restarts, self._failures_before = read_run_state(self.folder).restarts, self._failures()
        strike()
        wait_until(
            lambda: read_run_state(self.folder).restarts > restarts or self.running.poll() is not None, "it restarts"
        )
        self._forget_trainers()
        failures = [each for each in read_run_state(self.folder).incidents if each.action == "restarted"]
        found = [(each.cause, each.rank) for each in failures[self._failures_before :]]
        if found not in ([(cause, rank)] for cause in causes):
            self.problems.append(("wrong diagnoses", f"{found} for {causes[0]} on rank {rank}"))

    def _expect(self, status, when):
        if (found := Report.of(self.folder).status) != status:
            self.problems.append(("wrong diagnoses", f"{found} and not {status} {when}"))

    def _start_again(self, status, meanwhile=lambda: None):
        self.running.wait(180)
        self._check_processes()
        self._expect(status, "before a new start")
        self._forget_trainers()
        meanwhile()
        self.running = self._start("run")

    # The checks

    def _check_processes(self):
        deadline = time.monotonic() + 60
        while (left := processes_in(self.project)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for process in left:
            self.problems.append(("leftovers", " ".join(process.cmdline())))
            process.kill()

    def _check_checkpoints(self):
        for path in set(self.folder.checkpoints.glob("[0-9]*")) - self._damaged:
            try:
                (checkpoint,) = [each for each in list_checkpoints(self.folder)[0] if each.path == path]
                for name in checkpoint.entries:
                    checkpoint.verify(name)
            except (RecordError, ValueError) as error:
                self.problems += [("unreadable checkpoints", f"{path}: {error}")] * path.exists()

    def _check_the_end(self):
        self._check_processes()
        self._check_checkpoints()
        self._expect("finished", "at the end")
        for rank in range(self.ranks):
            ends = [self.project.path / f"{folder}-{rank}.sha" for folder in ("undisturbed", "run")]
            if not ends[1].exists() or ends[0].read_text() != ends[1].read_text():
                self.problems.append(("inexact resumes", f"on rank {rank}"))
        checks = {check for _, check in read_run_state(self.folder).resumes}
        self.problems += [("wrong diagnoses", f"the resumes were called {checks}")] * (not checks <= {None, "same"})
        skipped = [
            (each.step, each.cause, each.rank)
            for each in read_run_state(self.folder).incidents
            if each.action == "skipped"
        ]
        planned = [(step, BAD_DATA[kind], rank) for step, kind, rank in self.plan if kind in BAD_DATA]
        self.problems += [("wrong diagnoses", f"{skipped} for {planned}")] * (skipped != planned)
        files = [*self.folder.checkpoints.glob(".*"), *self._temporary.iterdir()]
        # A worker that the campaign itself kills cannot remove the folder that multiprocessing has made for it.
        killed_workers = sum({"kill_worker": 1, "kill_all": self.ranks}.get(kind, 0) for _, kind, _ in self.plan)
        excused = [each for each in files if each.name.startswith("pymp-")][:killed_workers]
        if multiprocessing.get_start_method() == "forkserver":  # Nor can a killed trainer remove its fork server's.
            excused += [each for each in files if each.name.startswith("pymp-")]
        # torch opens empty files to test its limit, and its own handler for the worker's death can cut that short.
        excused += [each for each in files if each.name.startswith("tmp") and not each.stat().st_size][:killed_workers]
        excused += [each for each in files if each.name.startswith("torchinductor_")]
        # A kill can come while `tempfile` tries whether it can write here.
        excused += [each for each in files if len(each.name) == 8 and each.is_file() and each.stat().st_size <= 4]
        excused += [each for each in files if (each / "_remote_module_non_scriptable.py").exists()]  # torch 2.9's own
        self.problems += [("leftovers", str(each)) for each in files if each not in excused]
