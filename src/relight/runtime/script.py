"""Running the user's script in this process, as `python` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from collections.abc import Collection
from importlib.machinery import BuiltinImporter, SourceFileLoader
from pathlib import Path

from relight.record.command import Command
from relight.record.config import Program, RunConfig
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.runtime.bootstrap import activate
from relight.runtime.rewriting import rewritten_loops
from relight.runtime.standby import StandbySocket
from relight.supervisor.leftovers import hide_mark
from relight.util.descriptors import mark_as_followed
from relight.util.import_hooks import SLOW_MODULES, import_without_gc
from relight.util.process import ProcessId
from relight.util.shadowing import forget_shadowed


def main(loaded_by_python: Collection[str]) -> None:
    """Protect this process, and run the script that the command line names."""
    hide_mark()
    mark_as_followed()
    for name in SLOW_MODULES:
        import_without_gc(name)
    config = RunConfig.from_arguments(sys.argv[1:], os.getcwd())
    standby = None if config.standby_socket is None else StandbySocket(config.standby_socket)
    if standby and config.is_standby:
        standby.stand_by()
    elif standby:
        standby.note_imports()
    events = EventWriter(RunFolder.at(config.folder), config.rank_info)
    events.joined(ProcessId.current())
    mode = activate(events, config, standby.ask_for_standby if standby else None, Command.inherited())
    try:
        _run(config.program, loaded_by_python)
    except SystemExit as leaving:
        mode.script_exited(leaving)
        raise
    except BaseException:
        # The script may have set its own hook. Raising on leaves the exit code, and death by SIGINT, to Python.
        mode.take_excepthook()
        raise


def _run(program: Program, loaded_by_python: Collection[str]) -> None:
    """Run the program as `__main__`, with the arguments and the path that `python` would give it."""
    script = types.ModuleType("__main__")
    vars(script).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        script.__annotations__ = {}
    sys.modules["__main__"] = script
    sys.orig_argv[1:] = program.words[bool(program.interpreter) :]
    sys.argv[:] = ["-m" if program.is_module else program.name, *program.arguments]
    path = os.path.join(os.getcwd(), program.name)
    # What the interpreter calls for -m. The public run_module takes `__main__` away again before threads have ended.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if program.is_module:
        _import_from(os.getcwd(), loaded_by_python)
        run_as_main(program.name)
    elif (
        not (rewritten := rewritten_loops().code_of(path)) and pkgutil.get_importer(path) is not None
    ):  # a folder or a zip file
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
    else:
        _import_from(os.path.dirname(os.path.realpath(path)), loaded_by_python)
        vars(script).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(rewritten or compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(script))


def _import_from(folder: str, loaded_by_python: Collection[str]) -> None:
    if not (getattr(sys.flags, "safe_path", False) or sys.flags.isolated):
        sys.path.insert(0, folder)
        forget_shadowed(loaded_by_python)
