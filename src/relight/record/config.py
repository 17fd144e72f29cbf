"""How a script is run: what the trainer process is told, and what a later replay needs to know."""

import dataclasses
import json
import os
import shlex
import sys
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from relight.record.launchers import is_launcher
from relight.record.policy import DivergencePolicy, Policy
from relight.record.rank_info import RankInfo
from relight.util.entrypoints import TRAINER
from relight.util.files import open_to_read
from relight.util.secrets import without_secrets
from relight.util.validate import from_json

_MAX_SCRIPT_BYTES = 16 << 20


@dataclass(frozen=True, kw_only=True)
class Program:
    """The script, module or command that a run executes, with its arguments."""

    name: str
    is_module: bool = False
    arguments: Sequence[str] = ()
    cwd: str | None = None
    nproc: int | None = None
    is_command: bool = False  # any program, which relight starts as it is
    interpreter: Sequence[str] = ()  # the words that were typed before a script, such as `python -u`
    python: str | None = None  # the path of the script's interpreter, if that is not relight's own

    def to_record(self) -> dict[str, Any]:
        """Return the fields of the `start` event, without the arguments that look like credentials."""
        fields = {**vars(self), "arguments": without_secrets(self.arguments)}
        return {"program": fields.pop("name"), **fields}

    @classmethod
    def from_record(cls, fields: dict[str, Any]) -> "Program":
        return from_json(cls, {"interpreter": [], **fields, "name": fields["program"]})

    @property
    def identity(self) -> str:
        """What is the same in all runs of one script, however its path was typed."""
        return os.path.realpath(os.path.join(self.cwd or "", self.name)) if self.is_script else self.name

    @property
    def is_script(self) -> bool:
        return not (self.is_module or self.is_command or self.cwd is None)

    @property
    def words(self) -> list[str]:
        """What follows the options of `relight run`."""
        return [*self.interpreter, *(["-m"] if self.is_module else []), self.name, *self.arguments]

    @property
    def title(self) -> str:
        """The name for a run folder: a launcher's or a shell's run goes by the script that it is given."""
        scripts = (word for word in self.arguments if word.endswith((".py", ".sh")) and not word.startswith("-"))
        last_words = (script.split()[-1] for script in scripts)  # The rest of a shell's line may hold a credential.
        return next(last_words, self.name) if self.is_command or is_launcher(self.name) else self.name

    def is_same_command(self, other: "Program") -> bool:
        """Return whether a run of one can go on as a run of the other. Credentials may differ."""
        own, others = ((each.identity, each.cwd, each.nproc, each.to_record()["arguments"]) for each in (self, other))
        return own == others

    def checksum(self) -> int | None:
        """Return the CRC-32 of the script's file, or None if it has none."""
        with suppress(OSError), open_to_read(Path(self.identity), _MAX_SCRIPT_BYTES) as file:
            return zlib.crc32(file.read()) if self.is_script else None
        return None

    def command_with(self, *options: str) -> str:
        """Return the `relight run` command with these options, for the user to copy."""
        ranks = ["--nproc", str(self.nproc)] if self.nproc else []
        return f"relight run {shlex.join([*ranks, *options, *without_secrets(self.words)])}"


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Tells a trainer what to run and how. It travels on the command line, so that no child process inherits it."""

    program: Program
    folder: str
    folder_was_named: bool = True
    policy: Policy = "stop"
    on_divergence: DivergencePolicy = "warn"
    snapshot_every: int | None = None
    shared_memory: Sequence[int] = ()  # inherited descriptors
    stack_socket: int | None = None  # an inherited socket, on which the watchdog asks where the script is
    standby_socket: int | None = None  # another, on which a `Run` asks for a standby interpreter
    is_standby: bool = False  # whether it waits for the supervisor before it runs the script
    hang_timeout_s: float | None = None
    rank_info: RankInfo | None = None
    reports_itself: bool = True  # False where one supervisor speaks for all ranks
    restarted: bool = False
    resumes: bool = False  # whether a script without a `Run` goes on from the folder's checkpoint
    has_restarts_left: bool = field(default=False, compare=False)
    replay_of: str | None = None  # the run folder whose failure is to be replayed
    replay_batch: bool = True  # False: train up to the step, although its batch was recorded

    def command(self) -> list[str]:
        """Return the command that starts the trainer."""
        if self.program.is_command:
            return self.program.words
        options = [*self.program.interpreter[1:], *(["-u"] if self.rank_info else [])]  # as torchrun has it
        return [self.program.python or sys.executable, *options, str(TRAINER), *self.arguments()]

    def arguments(self) -> list[str]:
        """Return the config as command-line words, which `from_arguments` reads back."""
        settings = {**vars(self), "rank_info": self.rank_info and vars(self.rank_info)}
        settings["program"] = {
            name: value for name, value in vars(self.program).items() if name not in ("name", "arguments", "cwd")
        }
        return [json.dumps(settings), self.program.name, *self.program.arguments]

    @classmethod
    def from_arguments(cls, words: Sequence[str], cwd: str) -> "RunConfig":
        encoded, name, *arguments = words
        settings = json.loads(encoded)
        program = Program(name=name, arguments=arguments, cwd=cwd, **settings.pop("program"))
        rank_info = settings.pop("rank_info")
        return cls(program=program, rank_info=rank_info and RankInfo(**rank_info), **settings)

    def for_restart(self, folder: Path) -> "RunConfig":
        """Return the config of the next attempt, which resumes in `folder`."""
        return dataclasses.replace(self, folder=str(folder), folder_was_named=True, restarted=True)
