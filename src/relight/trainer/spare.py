"""Importing torch ahead of a restart, just as the script did. supervisor/spare.py is the other side."""

import contextlib
import dataclasses
import functools
import importlib
import json
import os
import signal
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from relight.supervisor.signals import PASSED_ON
from relight.trainer.imports import SLOW_MODULES, when_imported

_OWN_MODULE = "relight.trainer.run"
_OOM_SCORE = Path("/proc/self/oom_score_adj")


@dataclass(frozen=True, kw_only=True)
class Setting:
    """What a script may change before an import, and torch reads during it. The number of threads depends on it."""

    variables: dict[str, str]
    path: list[str]
    cores: list[int]

    @classmethod
    def current(cls) -> "Setting":
        return cls(variables=dict(os.environ), path=list(map(str, sys.path)), cores=sorted(os.sched_getaffinity(0)))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """What the import itself adds to the variables and the path stays."""
        own = Setting.current()
        changed = {name for name, _ in own.variables.items() ^ self.variables.items()}
        self._apply(changed)
        yield
        added = [folder for folder in sys.path if folder not in self.path]
        own._apply(changed)
        sys.path += added

    def _apply(self, names: set[str]) -> None:
        for name in names:
            if name in self.variables:
                os.environ[name] = self.variables[name]
            else:
                os.environ.pop(name, None)
        sys.path[:] = self.path
        os.sched_setaffinity(0, self.cores)


class SpareLine:
    """It carries the settings. They may hold secrets, and so never touch the disk."""

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.set_inheritable(False)
        self._settings: dict[str, Setting] = {}

    def note_imports(self) -> None:
        for name in SLOW_MODULES:
            when_imported(name, functools.partial(self._note, name), before=True)

    def ask_for_spare(self) -> None:
        message = json.dumps({name: dataclasses.asdict(each) for name, each in self._settings.items()})
        with contextlib.suppress(OSError), self._socket:
            self._socket.sendall(message.encode() + b"\n", socket.MSG_NOSIGNAL)

    def stand_by(self) -> None:
        """Returns once this process is to run the script. Ends it if the supervisor is gone."""
        try:
            with self._socket.makefile("rb") as lines, _first_to_be_killed():
                self._settings = {name: Setting(**each) for name, each in json.loads(lines.readline()).items()}
                self._import()
                if not lines.readline():
                    raise EOFError
        except Exception:  # The supervisor starts a new interpreter instead.
            sys.exit(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)

    def _note(self, name: str, _module: object) -> None:
        self._settings[name] = Setting.current()

    def _import(self) -> None:
        with _silenced():  # The user has seen these warnings, and they would land amid the trainer's output.
            for name, setting in self._settings.items():
                with setting.applied():
                    importlib.import_module(name)
            importlib.import_module(_OWN_MODULE)


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    originals = {stream: os.dup(stream) for stream in (1, 2)}
    with open(os.devnull, "wb") as nowhere:
        for stream in originals:
            os.dup2(nowhere.fileno(), stream)
    yield
    sys.stdout.flush()
    sys.stderr.flush()
    for stream, original in originals.items():
        os.dup2(original, stream)
        os.close(original)


@contextlib.contextmanager
def _first_to_be_killed() -> Iterator[None]:
    """Should memory run out, the kernel takes the spare and not the trainer."""
    score = _OOM_SCORE.read_text()
    _OOM_SCORE.write_text("1000")
    yield
    _OOM_SCORE.write_text(score)
