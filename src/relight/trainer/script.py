"""Running the user's script in this process, as `python` itself would."""

import builtins
import os
import pkgutil
import runpy
import sys
import types
from importlib.machinery import BuiltinImporter, SourceFileLoader
from pathlib import Path

from relight.record.folder import RunFolder
from relight.record.journal import Journal
from relight.record.launch import Launch, Program
from relight.record.process import Process
from relight.trainer.imports import SLOW_MODULES, hasten_import
from relight.trainer.protection import Protection
from relight.trainer.spare import SpareLine


def main() -> None:
    for name in SLOW_MODULES:
        hasten_import(name)
    launch = Launch.from_arguments(sys.argv[1:], os.getcwd())
    spare_line = None if launch.spare_line is None else SpareLine(launch.spare_line)
    if spare_line and launch.is_spare:
        spare_line.stand_by()
    elif spare_line:
        spare_line.note_imports()
    journal = Journal(RunFolder.at(launch.folder), launch.member)
    journal.joined(Process.current())
    protection = Protection(journal, launch)
    if spare_line:
        protection.ask_for_spare = spare_line.ask_for_spare
    protection.start()
    try:
        _run(launch.program)
    except SystemExit as leaving:
        protection.script_exited(leaving)
        raise
    except BaseException:
        # The script may have set its own hook. Raising on leaves the exit code, and death by SIGINT, to Python.
        protection.take_excepthook()
        raise


def _run(program: Program) -> None:
    script = types.ModuleType("__main__")
    vars(script).update(__builtins__=builtins, __annotations__={}, __loader__=BuiltinImporter)
    sys.modules["__main__"] = script
    sys.orig_argv[1:] = [*(["-m"] if program.is_module else []), program.name, *program.arguments]
    sys.argv[:] = ["-m" if program.is_module else program.name, *program.arguments]
    path = os.path.join(os.getcwd(), program.name)
    # What the interpreter calls for -m. The public run_module takes `__main__` away again before threads have ended.
    run_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    if program.is_module:
        _import_from(os.getcwd())
        run_as_main(program.name)
    elif pkgutil.get_importer(path) is not None:  # a folder or a zip file
        sys.path.insert(0, path)
        run_as_main("__main__", alter_argv=False)
    else:
        _import_from(os.path.dirname(os.path.realpath(path)))
        vars(script).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
        exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), vars(script))


def _import_from(folder: str) -> None:
    if not getattr(sys.flags, "safe_path", False):
        sys.path.insert(0, folder)
