"""Importing torch ahead of a restart, just as the script did. supervisor/standby.py is the other side."""

import contextlib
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

from relight.util.descriptors import moved_up
from relight.util.import_hooks import SLOW_MODULES, when_imported
from relight.util.signals import PASSED_ON

_OWN_MODULE = "relight.runtime.run"
_OOM_SCORE = Path("/proc/self/oom_score_adj")


@dataclass(frozen=True, kw_only=True)
class ImportEnv:
    """What a script may change before an import, and torch reads during it. The number of threads depends on it."""

    variables: dict[str, str]
    path: list[str]
    cores: list[int]

    @classmethod
    def current(cls) -> "ImportEnv":
        return cls(variables=dict(os.environ), path=list(map(str, sys.path)), cores=sorted(os.sched_getaffinity(0)))

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Use this environment for the block. What the block adds to the variables and the path stays."""
        own = ImportEnv.current()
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


class StandbySocket:
    """The socket over which a trainer describes its imports, and a standby learns of them and is told to start.

    The variables may hold secrets, and so never touch the disk.
    """

    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=moved_up(descriptor))
        self._socket.set_inheritable(False)
        self._environments: dict[str, ImportEnv] = {}

    def note_imports(self) -> None:
        """Record the environment in which the script imports each of the slow modules."""
        for name in SLOW_MODULES:
            when_imported(name, functools.partial(self._note, name), before=True)

    def ask_for_standby(self) -> None:
        message = json.dumps({name: vars(env) for name, env in self._environments.items()})
        with contextlib.suppress(OSError), self._socket:
            self._socket.sendall(message.encode() + b"\n", socket.MSG_NOSIGNAL)

    def stand_by(self) -> None:
        """Import torch, and return once this process is to run the script. Exits if the supervisor is gone."""
        try:
            with self._socket.makefile("rb") as lines, _first_to_be_killed():
                self._environments = {name: ImportEnv(**env) for name, env in json.loads(lines.readline()).items()}
                self._import()
                if not lines.readline():
                    raise EOFError
        except Exception:  # The supervisor starts a new interpreter instead.
            sys.exit(1)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, PASSED_ON)

    def _note(self, name: str, _module: object) -> None:
        self._environments[name] = ImportEnv.current()

    def _import(self) -> None:
        with _silenced():  # The user has seen these warnings, and they would land amid the trainer's output.
            for name, env in self._environments.items():
                with env.applied():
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
    """Make the kernel kill this standby, and not the trainer, if memory runs out during the block."""
    score = _OOM_SCORE.read_text()
    _OOM_SCORE.write_text("1000")
    yield
    _OOM_SCORE.write_text(score)
