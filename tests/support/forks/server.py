"""The fork server: it imports torch once, and turns a fork of itself into each Python program that it is asked for.

`become` does to a fork what exec and the interpreter's start do to a new process. torch stays loaded, but is out of
`sys.modules` until the program imports it, so import hooks fire when they would have. A fork in turn starts its own
Python children as forks, which keeps parents, process groups, signals and exit codes real.

This file imports only the standard library, and knows relight only as the name of a command.
"""

import _thread
import atexit
import builtins
import contextlib
import ctypes
import faulthandler
import functools
import gc
import importlib
import inspect
import io
import linecache
import os
import pickle
import pkgutil
import runpy
import signal
import site
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import types
import warnings
import weakref
from importlib.machinery import BuiltinImporter, PathFinder, SourceFileLoader

MAX_REQUEST_BYTES = 1 << 20
# These are read as the interpreter starts or torch is loaded, which is too early for a fork to change them.
_READ_AT_START = ("LD_", "OMP_", "LANG", "LC_", "PYTHON")
_EMULATED = ("PYTHONPATH", "PYTHONUNBUFFERED")
_COMMAND = os.path.join(os.path.dirname(sys.executable), "relight")
_PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")
_EXECUTE_CHILD = subprocess.Popen._execute_child


def startup_settings(variables):
    """Return what a program must have in common with the server in order to be a fork of it."""
    names = [name for name in variables if name.startswith(_READ_AT_START) and name not in _EMULATED]
    return {name: variables[name] for name in names}, os.readlink("/proc/thread-self/ns/net")


def forking_execute_child(fork, settings):
    """Return a replacement for `Popen._execute_child` that offers each plain Python command to `fork`.

    `fork(start)` returns the child's process id, or None to leave the command to a real exec.
    """

    def execute_child(popen, *arguments):
        given = inspect.signature(_EXECUTE_CHILD).bind(popen, *arguments).arguments
        start = _start_of(given)
        pid = fork(start) if start and startup_settings(start.variables) == settings else None
        if pid is None:
            return _EXECUTE_CHILD(popen, *arguments)
        popen.pid, popen._child_created = pid, True
        return popen._close_pipe_fds(*(given[name] for name in _PIPE_ENDS))

    return execute_child


def _start_of(given):
    """Describe a call of Popen for `become`. Returns None unless it is `python [-u] (SCRIPT | -m | -c) ...`."""
    unusual = [given["shell"], given["executable"], given["uid"], given["gid"], given["gids"], given["umask"] != -1]
    if any(unusual) or given.get("process_group", -1) != -1 or not isinstance(given["args"], (list, tuple)):
        return None
    command = list(map(os.fsdecode, given["args"]))
    command = [sys.executable] * (command[0] == _COMMAND) + command
    words = command[2:] if command[1:2] == ["-u"] else command[1:]
    if command[0] != sys.executable or not words:
        return None
    if not (words[0] in ("-m", "-c", _COMMAND) or words[0].endswith(".py")):
        return None
    ends = given["p2cread"], given["c2pwrite"], given["errwrite"]
    return types.SimpleNamespace(
        command=command,
        words=words,
        variables=dict(os.environ if given["env"] is None else given["env"]),
        cwd=os.path.abspath(given["cwd"] or "."),
        streams=[number if end == -1 else end for number, end in enumerate(ends)],
        passed=given["pass_fds"],
        close_fds=given["close_fds"],
        new_session=given["start_new_session"],
        preexec_fn=given["preexec_fn"],
        blocked=signal.pthread_sigmask(signal.SIG_BLOCK, []),
    )


class HiddenTorch:
    """An import hook that answers `import torch` with the modules that the server has loaded."""

    def __init__(self, exit_handlers):
        self.modules = {name: sys.modules.pop(name) for name in list(sys.modules) if _is_torch(name)}
        self._exit_handlers = exit_handlers
        self.module = self.modules["torch"]
        self._spec = self.module.__spec__

    def find_spec(self, name, path=None, target=None):
        spec = PathFinder.find_spec(name) if name == "torch" else None
        if spec:
            # A new loader each time, since other hooks write to it.
            spec.loader = types.SimpleNamespace(create_module=lambda spec: self.module, exec_module=self._reveal)
        return spec if spec and spec.origin == self._spec.origin else None

    def _reveal(self, module):
        module.__spec__, module.__loader__ = self._spec, self._spec.loader
        sys.modules.update(self.modules)
        for handler in self._exit_handlers:
            atexit.register(handler)


def _is_torch(module_name):
    return module_name.partition(".")[0] == "torch"


class Interpreter:
    """The server's state after its imports, from which each program starts."""

    def __init__(self, preloaded):
        self._settings = startup_settings(os.environ)
        self._library_path = [each for each in sys.path[1:] if each not in _python_path()]
        sys.path[:] = sys.path[1:]
        handlers = _import_noting_exit_handlers(preloaded)
        self._exit_handlers = [each for each in handlers if not _is_torch(each.func.__module__ or "")]
        self._torch = HiddenTorch([each for each in handlers if each not in self._exit_handlers])
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self._torch)
        sys.modules.pop("sitecustomize", None)
        self._has_fork_hooks = False
        self._register_at_fork, os.register_at_fork = os.register_at_fork, self._note_fork_hook
        subprocess.Popen._execute_child = forking_execute_child(self._fork, self._settings)
        self._modules, self._meta_path, self._sys = dict(sys.modules), list(sys.meta_path), dict(vars(sys))
        self._path_hooks = list(sys.path_hooks)
        self._exit_handlers.insert(0, _sparing_libraries([*self._modules, *self._torch.modules]))
        gc.collect()
        gc.freeze()  # Or every fork copies the whole heap as it collects.

    def become(self, start, ready):
        """Turn this fork into the program, and end as the interpreter does.

        The pipe `ready` gets the process id, and is closed at the point at which Popen would return.
        """
        try:
            os.write(ready, b"%d" % os.getpid())
            _take_over_process(start, ready)
            self._reset(start)
            os.close(ready)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
            os._exit(127)
        exit_code = _run_program(start.words)
        # Raising SystemExit would unwind the frames that this fork has inherited.
        ctypes.pythonapi.Py_Exit(exit_code)

    def _note_fork_hook(self, **hooks):
        self._has_fork_hooks = True
        self._register_at_fork(**hooks)

    def _can_fork(self):
        """Return whether `_reset` can undo all that this program did. Any but torchrun may have patched torch."""
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
        is_torchrun = any(name.startswith("torch.distributed.elastic.") for name in callers)
        is_clean = "torch" not in sys.modules or (is_torchrun and not hasattr(self._torch.module, "sim"))
        return is_clean and not self._has_fork_hooks

    def _fork(self, start):
        """Start a child of this program. A new thread forks it, so that its stack has none of the caller's frames."""
        if not self._can_fork():
            return None
        answer, ready = os.pipe()

        def fork_and_stay():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)  # Python 3.12 warns of a fork beside threads.
                pid = os.fork()
            if not pid:
                _become_main_thread()
                self.become(start, ready)
            os.close(ready)
            # A child that has asked for a signal at its parent's death gets it as soon as this thread ends.
            with contextlib.suppress(ChildProcessError):
                os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)

        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())  # The thread must take none.
        _thread.start_new_thread(fork_and_stay, ())
        signal.pthread_sigmask(signal.SIG_SETMASK, start.blocked)
        with open(answer, "rb") as pipe:
            return int(pipe.read())

    def _reset(self, start):
        """Forget the program that this process was forked from, and start up for the new one."""
        # Nothing of the old program may be finalised: it would flush its files and remove its folders.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object([dict(sys.modules), dict(vars(sys))]))
        gc.freeze()
        for finalizer in list(weakref.finalize._registry):
            finalizer.atexit = False
        atexit._clear()
        for handler in self._exit_handlers:
            atexit.register(handler)

        vars(sys).update(self._sys)
        for name in sys.modules.keys() - self._modules.keys():
            package, _, attribute = name.rpartition(".")
            if getattr(self._modules.get(package), "__dict__", {}).get(attribute) is sys.modules.pop(name) is not None:
                delattr(self._modules[package], attribute)  # Or `from package import module` would find the old one.
        sys.modules.update(self._modules)
        importlib._bootstrap._module_locks.clear()  # Another thread may have been importing.
        sys.meta_path, sys.path, sys.orig_argv = list(self._meta_path), _python_path(), start.command
        sys.path += [each for each in self._library_path if each not in sys.path]
        sys.path_importer_cache.clear()
        sys.path_hooks = list(self._path_hooks)
        if vars(builtins).pop("_relight_loops", None):
            del SourceFileLoader.get_code
        linecache.clearcache()
        _open_streams(unbuffered=start.command[1] == "-u" or bool(os.environ.get("PYTHONUNBUFFERED")))

        tempfile.tempdir, sys.modules["multiprocessing.process"].ORIGINAL_DIR = None, os.getcwd()
        self._torch.module.default_generator.seed()
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        site.execsitecustomize()


def _become_main_thread():
    """From 3.13 on, Python finalises with the state of its first thread, also in a fork that has lost that thread.

    `_PyRuntime` keeps a pointer to that state right behind the main thread's id, which the fork has updated.
    """
    if sys.version_info >= (3, 13):
        runtime = (ctypes.c_size_t * 1024).in_dll(ctypes.pythonapi, "_PyRuntime")
        own_state = ctypes.PYFUNCTYPE(ctypes.c_size_t)(("PyThreadState_Get", ctypes.pythonapi))()
        runtime[list(runtime).index(_thread.get_ident()) + 1] = own_state


def _python_path():
    return [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]


def _import_noting_exit_handlers(names):
    """Import the modules, and return the exit handlers that they register: atexit cannot list them."""
    register, handlers = atexit.register, []

    def note(function, *arguments, **options):
        handlers.append(functools.partial(function, *arguments, **options))
        return register(function, *arguments, **options)

    atexit.register = note
    for name in names:
        importlib.import_module(name)
    atexit.register = register
    return handlers


def _sparing_libraries(module_names):
    """Keep forks from tearing down what the server has loaded, which would be most of their cost.

    Returns the exit handler that has to run last. Whatever a program itself loads or registers is still finalised.
    """
    libc = ctypes.CDLL(None)
    libc.on_exit(libc["_exit"], None)  # Later handlers run before it; the destructors of torch's C++ never do.
    libraries = [name for name in module_names if name.partition(".")[0] not in sys.stdlib_module_names]
    return lambda: [sys.modules.pop(name, None) for name in libraries if name not in ("__main__", "__mp_main__")]


def _take_over_process(start, ready):
    """Do what Popen and exec do to a child: its streams, folder, session, signals, descriptors and variables."""
    for number, copy in enumerate([os.dup(each) for each in start.streams]):
        os.dup2(copy, number)
        os.close(copy)
    os.chdir(start.cwd)
    if start.new_session:
        os.setsid()

    faulthandler.disable()
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, start.blocked)
    if start.preexec_fn:
        start.preexec_fn()

    # Closed descriptors keep their numbers. libuv, under torchrun's store, closes two of its own at each later fork.
    nowhere = os.open(os.devnull, os.O_RDWR)
    for number in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, nowhere, ready}:
        with contextlib.suppress(OSError):  # One of them was the listing's own.
            is_inherited = os.get_inheritable(number) and not start.close_fds
            if is_inherited or number in start.passed:
                os.set_inheritable(number, True)
            else:
                os.dup2(nowhere, number, inheritable=False)
    os.close(nowhere)

    os.environ.clear()
    os.environ.update(start.variables)


def _open_streams(unbuffered):
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        old, is_direct = getattr(sys, name), unbuffered and number > 0
        file = open(number, "wb" if number else "rb", 0 if is_direct else -1, closefd=False)  # noqa: SIM115
        getattr(file, "raw", file).name = f"<{name}>"
        by_line = not unbuffered and (number == 2 or file.isatty())
        stream = io.TextIOWrapper(file, old.encoding, old.errors, "\n", by_line, unbuffered)
        stream.mode = old.mode
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _run_program(words):
    """Run `python WORDS...` as `__main__`, print an uncaught error, and return the exit code."""
    main = sys.modules["__main__"] = sys.modules["__mp_main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __loader__=BuiltinImporter)
    if sys.version_info < (3, 14):
        main.__annotations__ = {}
    try:
        if words[0] == "-m":
            sys.argv, sys.path[:0] = ["-m", *words[2:]], [os.getcwd()]
            runpy._run_module_as_main(words[1])
        elif words[0] == "-c":
            sys.argv, sys.path[:0] = ["-c", *words[2:]], [""]
            exec(compile(words[1], "<string>", "exec"), vars(main))
        elif pkgutil.get_importer(path := os.path.join(os.getcwd(), words[0])):
            sys.argv, sys.path[:0] = words, [path]
            runpy._run_module_as_main("__main__", alter_argv=False)
        else:
            sys.argv, sys.path[:0] = words, [os.path.dirname(os.path.realpath(path))]
            vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
            exec(compile(main.__loader__.get_data(path), path, "exec"), vars(main))
    except SystemExit as leaving:
        if leaving.code is None or isinstance(leaving.code, int):
            return leaving.code or 0
        print(leaving.code, file=sys.stderr)
        return 1
    except BaseException as error:
        uncaught = error.with_traceback(error.__traceback__.tb_next)
    else:
        return 0
    sys.last_type, sys.last_value, sys.last_traceback = type(uncaught), uncaught, uncaught.__traceback__
    try:
        sys.excepthook(sys.last_type, uncaught, sys.last_traceback)
    except Exception:  # Python goes on to its exit handlers too.
        print(f"Error in sys.excepthook:\n{traceback.format_exc()}", file=sys.stderr)
    if isinstance(uncaught, KeyboardInterrupt):
        _die_of_sigint_at_exit()
    return 1


def _die_of_sigint_at_exit():
    """Have libc raise SIGINT once the interpreter is finalised, when no Python code can run any more."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signal.SIGINT), None)


def serve(descriptor, preloaded):
    """Answer each request on the socket with a program's process id, until the client closes it."""
    interpreter, line = Interpreter(preloaded), socket.socket(fileno=descriptor)
    line.send(b"ready")
    while (received := socket.recv_fds(line, MAX_REQUEST_BYTES, 4))[0]:
        start = pickle.loads(received[0])
        *start.streams, ready = received[1]
        if not (parent := os.fork()):
            parent = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == parent:  # The client adopts the orphan.
                time.sleep(0.001)
            interpreter.become(start, ready)
        for each in received[1]:
            os.close(each)
        os.waitpid(parent, 0)
    os._exit(0)


if __name__ == "__main__":
    serve(int(sys.argv[1]), sys.argv[2:])
