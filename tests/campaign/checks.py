"""What no fault may do to a run."""

import multiprocessing
import os
import re
import time
from pathlib import Path

from campaign.plan import BAD_DATA, STEPS_TO_ROLL_BACK
from relight.record.checkpoint.manifest import read_checkpoint
from relight.record.events.reader import ChangingRunState
from relight.report.report import Report
from relight.util.errors import RecordError
from support.ranks import processes_in

PROBLEMS = LOST, UNREADABLE, INEXACT, MISDIAGNOSED, LEFTOVERS, BROKEN_OFF = (
    "lost checkpoints",
    "unreadable checkpoints",
    "inexact resumes",
    "wrong diagnoses",
    "leftovers",
    "runs that did not go on",
)
_MOST_STEPS_UNDONE = 50  # Large gradients by chance count as a first sign, and take a rollback further back.


class Checks:
    """Looks at one run, and collects `problems`: each is a kind and a description."""

    def __init__(self, project, folder):
        self.problems = []
        self.damaged = set()  # by the campaign
        self.saved_step = 0  # of the newest usable checkpoint at the last look
        self._project, self._folder, self._state = project, folder, ChangingRunState()

    def note(self, kind, description):
        if (kind, description) not in self.problems:
            self.problems.append((kind, description))

    def starts(self):
        """Return the state of the latest start, behind those of the earlier ones that it has yet to take over."""
        starts = [self._state.of(self._folder)]
        while starts[0].earlier:
            starts.insert(0, starts[0].earlier)
        return starts

    def incidents(self, *actions):
        return [each for start in self.starts() for each in start.incidents if each.action in actions]

    def rollbacks(self):
        """Return what the messages say: for each rollback, the step whose state is back and the step that goes on."""
        texts = (" ".join(each.details) for each in self.incidents("rolled-back"))
        found = (re.search(r"of step (\d+) are back, and go on at step (\d+)", text) for text in texts)
        return [(int(match[1]), int(match[2])) for match in found]

    def usable_checkpoints(self):
        """Read every checkpoint whole, and return those that a script can go on from, newest first."""
        while True:  # A live run may add and delete some meanwhile.
            before, whole, errors = self._listing(), [], []
            for path in {path for path, _ in before} - self.damaged:
                try:
                    checkpoint = read_checkpoint(path)
                    for name in checkpoint.entries:
                        checkpoint.verify(name)
                    whole.append(checkpoint)
                except RecordError as error:
                    errors.append(str(error))
            if self._listing() == before:
                break
        for error in errors:
            self.note(UNREADABLE, error)
        return sorted((each for each in whole if each.has_position), key=lambda each: each.created, reverse=True)

    def checkpoints(self, when):
        """Check that all can be read, and that the newest is no older than before, unless a rollback has undone it."""
        step = next((each.step for each in self.usable_checkpoints()), 0)
        if step < self.saved_step and not any(good <= step and self.saved_step < at for good, at in self.rollbacks()):
            self.note(LOST, f"the newest is of step {step} {when}, and was of step {self.saved_step}")
        self.saved_step = step

    def status(self, expected, when):
        if (found := Report.of(self._folder).status) != expected:
            self.note(MISDIAGNOSED, f"{found} and not {expected} {when}")

    def processes(self):
        deadline = time.monotonic() + 60
        while (left := processes_in(self._project)) and time.monotonic() < deadline:
            time.sleep(0.1)
        for process in left:
            self.note(LEFTOVERS, f"{process}, started by {process.parent()}")
            process.kill()

    def weights(self, ranks):
        for rank in range(ranks):
            ends = [(self._project.path / f"{name}-{rank}.sha").read_text() for name in ("undisturbed", "run")]
            if ends[0] != ends[1]:
                self.note(INEXACT, f"rank {rank} has ended with other weights")
        if not (checks := {check for _, check in self.starts()[-1].resumes}) <= {None, "same"}:
            self.note(MISDIAGNOSED, f"the resumes were called {checks}")

    def faults_in_script(self, plan):
        """Check that the report has each bad batch and each divergence, once, and nothing else of the kind."""
        skipped = [(each.step, each.cause, each.rank) for each in self.incidents("skipped", "warned")]
        if skipped != (bad := [(each.step, BAD_DATA[each.kind], each.rank) for each in plan if each.kind in BAD_DATA]):
            self.note(MISDIAGNOSED, f"{skipped} for {bad}")
        rollbacks, ruined = self.rollbacks(), [each.step for each in plan if each.kind == "divergence"]
        if len(rollbacks) != len(ruined) or not all(
            step - _MOST_STEPS_UNDONE <= good <= step < at <= step + STEPS_TO_ROLL_BACK
            for (good, at), step in zip(rollbacks, ruined, strict=True)
        ):
            self.note(MISDIAGNOSED, f"the rollbacks {rollbacks} for divergences at {ruined}")

    def files(self, temporary, killed_workers):
        files = [*self._folder.checkpoints.glob(".*"), *temporary.iterdir()]
        # A worker that the campaign itself kills cannot remove the folder that multiprocessing has made for it.
        excused = [each for each in files if each.name.startswith("pymp-")][:killed_workers]
        if multiprocessing.get_start_method() == "forkserver":  # Nor can a killed trainer remove its fork server's.
            excused += [each for each in files if each.name.startswith("pymp-")]
        # torch opens empty files to test its limit, and its own handler for the worker's death can cut that short.
        excused += [each for each in files if each.name.startswith("tmp") and not each.stat().st_size][:killed_workers]
        excused += [each for each in files if each.name.startswith("torchinductor_")]
        # A kill can come while `tempfile` tries whether it can write here.
        excused += [each for each in files if len(each.name) == 8 and each.is_file() and each.stat().st_size <= 4]
        excused += [each for each in files if (each / "_remote_module_non_scriptable.py").exists()]  # torch 2.9's own
        for each in set(files) - set(excused):
            self.note(LEFTOVERS, str(each))

    def _listing(self):
        """Return the checkpoints' paths with their inodes, since one may take the name of another."""
        if not self._folder.checkpoints.exists():
            return set()
        with os.scandir(self._folder.checkpoints) as entries:
            return {(Path(each.path), each.inode()) for each in entries if each.name[0].isdigit()}
