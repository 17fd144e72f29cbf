"""Appending to a run's event log. Several processes may do so at once, and any of them may be killed."""

import dataclasses
import enum
import json
import os
import sys
import time
from contextlib import suppress
from typing import Any

from relight.incidents.incident import Incident, Outcome
from relight.record.config import Program
from relight.record.folder import RunFolder
from relight.record.rank_info import RankInfo
from relight.util.console import say
from relight.util.descriptors import Descriptor
from relight.util.errors import reason
from relight.util.files import display_path, open_private, read_json, read_tail, replace_file
from relight.util.locks import lock
from relight.util.process import ProcessId
from relight.util.secrets import known_secrets, scrubbed, scrubbed_fields
from relight.util.validate import from_json

_LOCK_WAIT_S = 2.0


class Role(enum.Enum):
    """What a process is to the run whose events it writes."""

    OWN = enum.auto()  # the supervisor, a trainer that it has started itself, or one that has no supervisor
    FOLLOWED = enum.auto()  # any other trainer under the command; its end is not the command's
    BYSTANDER = enum.auto()  # a process under the command that has not trained, such as a launcher


class EventWriter:
    """Records a run's events, with one method for each kind, and its step count.

    No method raises: a write that fails is reported once, and the run goes on.
    """

    def __init__(self, folder: RunFolder, rank_info: RankInfo | None = None, role: Role = Role.OWN) -> None:
        self.folder, self.rank_info, self.role = folder, rank_info, role
        self._gaps: set[tuple[str, str]] = set()
        self._progress: Descriptor | None = None
        self._log: Descriptor | None = None  # It can still be read after the script has deleted the file.
        self._complained = False

    @property
    def rank(self) -> int:
        return self.rank_info.rank if self.rank_info else 0

    @property
    def ranks(self) -> int:
        return self.rank_info.size if self.rank_info else 1

    @property
    def attempt_name(self) -> str:
        return self.rank_info.attempt_name if self.rank_info else ""

    def take_over_from(self, other: "EventWriter") -> None:
        """Write from now on as `other` does. The parts of a trainer share one writer, made before it has its place."""
        other.close()
        if (self.folder, self.rank_info, self.role) != (other.folder, other.rank_info, other.role):
            self.close()
            self.folder, self.rank_info, self.role = other.folder, other.rank_info, other.role
            self._hold_log()

    def queued(self) -> None:
        """Record that a job is going to start the run, or to resume it."""
        self._append("queued")

    def started(self, program: Program) -> None:
        self._append("start", **program.to_record(), process=vars(ProcessId.current()), crc32=program.checksum())
        self._hold_log()
        self.stepped(0)

    def joined(self, process: ProcessId) -> None:
        """Record a process of the run, which counts as live for as long as that process is."""
        self._append("join", process=vars(process))
        self._hold_log()

    def claimed(self, place: str, key: str) -> None:
        """Record where a training of the command is kept. By its `key` it finds that place again in a later start."""
        self._append("claim", place=place, key=key)

    def released(self, place: str) -> None:
        """Record that a training has left its place before its first step, for the folder that its script names."""
        self._append("release", place=place)

    def training_began(self, program: Program, *, can_replay: bool) -> None:
        fields = {"process": vars(ProcessId.current()), "followed": self.role is Role.FOLLOWED}
        self._append("training", **program.to_record(), **fields, can_replay=can_replay, crc32=program.checksum())

    def gap(self, what: str, why: str, *, unsaid: bool = False) -> None:
        """Record once what is not covered, and why. The supervisor tells the user of one that is `unsaid`."""
        if (what, why) not in self._gaps:
            self._gaps.add((what, why))
            secrets = known_secrets(sys.argv)
            self._append("gap", what=scrubbed(what, secrets), why=scrubbed(why, secrets), unsaid=unsaid)

    def group_started(self, launch: str, attempt: int, size: int, *, supervised: bool) -> None:
        """Record the start of an attempt with several ranks."""
        self._append("group", launch=launch, attempt=attempt, size=size, supervised=supervised)

    def listening(self, port: int) -> None:
        """Record the port at which the other nodes find torch's store."""
        self._append("port", port=port)

    def writer_started(self, writer: ProcessId) -> None:
        self._append("keeper", process=vars(writer))

    def handed_over(self, descriptors: list[int], mark: int) -> None:
        """Record that this checkpoint writer's slots can be read, through these descriptors, until it ends."""
        self._append("handover", process=vars(ProcessId.current()), descriptors=descriptors, mark=mark, size=self.ranks)

    def handover_failed(self, step: int, why: str) -> None:
        self._append("handover-failed", step=step, why=scrubbed(why, known_secrets(sys.argv)))

    def resumable(self, policy: str) -> None:
        """Record that the script uses a `Run`, and so may be restarted."""
        self._append("resumable", policy=policy)

    def on_device(self, device_type: str | None) -> None:
        self._append("device", type=device_type)

    def resumed(self, step: int) -> None:
        if not self.rank:
            self._append("resume", step=step)
        self.stepped(step)

    def checked(self, result: str) -> None:
        """Record how the steps that the latest resume has repeated compare with their record."""
        self._append("check", result=result)

    def options_given(self, words: list[str]) -> None:
        self._append("options", words=words)

    def restarted(self, dropping: int | None, *, whole: bool = False) -> None:
        """Record a restart of a training, or of the `whole` command. The batch `dropping` is left out from now on."""
        self._append("restart", dropping=dropping, whole=whole)

    def diagnosed(self, incident: Incident) -> None:
        """Record a better explanation that replaces the last incident, or with several ranks that rank's last."""
        self._append("diagnosis", incident=_recordable(incident))

    def move_to(self, folder: RunFolder) -> None:
        if folder != self.folder:
            self.close()
            self.folder = folder

    def close(self) -> None:
        for file in filter(None, (self._progress, self._log)):
            file.close()
        self._progress = self._log = None

    def repair_folder(self) -> None:
        """Put the header and the events back if the script has emptied the folder, as an --overwrite option does."""
        if self._log is None or self.folder.header.exists():
            return
        with suppress(OSError):
            descriptor = self._log.fileno()
            status = os.fstat(descriptor)
            self.folder.write_header()  # It raises for all but the first of several processes.
            if not status.st_nlink:
                since = read_tail(self.folder.events, sys.maxsize)
                replace_file(self.folder.events, os.pread(descriptor, status.st_size, 0) + since)
        self._hold_log()

    def incident(self, incident: Incident) -> None:
        self._append("aside" if self.role is Role.BYSTANDER else "incident", incident=_recordable(incident))

    def secondary_failure(self, incident: Incident) -> None:
        """Record that this rank has failed only because another did."""
        self._append("echo", incident=_recordable(incident) | {"rank": self.rank})

    def diverged(self, good_step: int, level: float) -> None:
        """Record that the weights after `good_step` are ruined, unless the loss comes back down to `level`."""
        self._append("divergence", step=good_step, level=level)

    def recovered(self) -> None:
        """Record that the divergence is over: the loss has come back, was rolled back, or is another model's now."""
        self._append("recovery")

    def noted(self, text: str) -> None:
        self._append("note", text=scrubbed(text, known_secrets(sys.argv)))

    def not_saved(self, why: str) -> None:
        self._append("not-saved", why=scrubbed(why, known_secrets(sys.argv)))

    def ended(
        self, outcome: Outcome, exit_code: int | None, *, batch: int | None = None, aborted: bool = False
    ) -> None:
        """Record the end of the run, or of this rank if it is one of several, or of a followed training.

        `batch` is the number of the current batch. `aborted` says that relight ended the rank because of another.
        """
        if self.role is Role.BYSTANDER:
            return
        if self.rank_info:
            steps = read_steps_passed(self.folder, self.rank)
            self._append("rank-end", outcome=outcome, exit_code=exit_code, steps=steps, batch=batch, aborted=aborted)
        else:
            self._append("end" if self.role is Role.OWN else "training-end", outcome=outcome, exit_code=exit_code)

    def stepped(self, steps: int) -> None:
        """Record the step count with one write in place, which is cheap and stays whole after a SIGKILL."""
        try:
            self._progress = self._progress or Descriptor(self._open_progress(), self._open_progress, follow_name=True)
            os.pwrite(self._progress.fileno(), b'{"steps": %19d}\n' % steps, 0)
        except OSError as error:
            self._complain(error)

    def _open_progress(self) -> int:
        self.repair_folder()
        path = self.folder.rank_progress(self.rank)
        if self.rank:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        return open_private(path, os.O_WRONLY)

    def _hold_log(self) -> None:
        if self._log:
            self._log.close()
        with suppress(OSError):
            self._log = Descriptor(os.open(self.folder.events, os.O_RDONLY))

    def _append(self, event: str, **fields: Any) -> None:
        self.repair_folder()
        fields |= {"rank": self.rank} if self.rank_info else {}
        line = json.dumps({"event": event, "time": time.time(), **fields}).encode() + b"\n"
        try:
            with open(self.folder.events, "ab+", opener=open_private) as file:
                lock(file.fileno(), _LOCK_WAIT_S)  # On NFS, two machines' appends overwrite each other.
                size = file.seek(0, os.SEEK_END)
                torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
                file.write(b"\n" + line if torn else line)
        except OSError as error:
            self._complain(error)

    def _complain(self, error: OSError) -> None:
        if not self._complained:
            self._complained = True
            problem = f"cannot write to {display_path(self.folder.path)}: {reason(error)}"
            say(f"relight: {problem}. The run goes on, but its record will be incomplete.")


def _recordable(incident: Incident) -> Any:
    """Return an incident's fields without secrets, since an error's message can quote a credential."""
    return scrubbed_fields(dataclasses.asdict(incident), known_secrets(sys.argv))


def read_steps_passed(folder: RunFolder, rank: int = 0) -> int | None:
    """Return the step count that a rank last recorded, or None if it cannot be read."""
    try:
        return from_json(int, read_json(folder.rank_progress(rank))["steps"])
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        return None
