"""A process from the fork server behaves as a new interpreter does, and the costly processes do come from it."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from support import forks
from support.ranks import ON_LOOPBACK

pytestmark = [pytest.mark.slow, pytest.mark.cold]  # Each test turns forking on where it wants it.

IS_FORK = "b'fork' + b' server' in open('/proc/self/cmdline', 'rb').read()"
PORTRAIT = """
    import os, signal, sys, tempfile

    def inherited(number):
        try:
            return os.get_inheritable(number)
        except OSError:
            return False

    print(sys.argv, sys.orig_argv, sys.path, __name__, sorted(globals()), "torch" in sys.modules)
    print(os.getppid() == int(os.environ.pop("PARENT", os.getppid())), [*filter(inherited, range(99))])
    print(sorted(os.environ.items()), os.getcwd(), tempfile.gettempdir(), os.getsid(0) == os.getpid())
    print([signal.getsignal(each) for each in range(1, 32)], signal.pthread_sigmask(signal.SIG_BLOCK, []))
    for each in (sys.stdin, sys.stdout, sys.stderr):
        print(each, each.errors, each.line_buffering, each.write_through)
    print(sys.stdin.read(), file=sys.stderr)
"""
# It leaves behind all that its child must not inherit, or may.
PARENT = """
    import atexit, os, signal, subprocess, sys, tempfile
    atexit.register(print, "the parent's handler")
    signal.signal(signal.SIGTERM, print), signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    folder, private = tempfile.TemporaryDirectory(), os.pipe()
    os.dup2(private[1], 77)
    sys.path.append("nowhere"), print("buffered")
    sys.excepthook = print
    os.environ["PARENT"] = str(os.getpid())
    child = subprocess.run([sys.executable, "-u", *sys.argv[1:]], close_fds=False)
    print(child.returncode, os.path.exists(folder.name))
"""


@pytest.fixture(autouse=True)
def possible():
    if not forks.is_possible():
        pytest.skip("every process starts cold in this session")


def assert_as_cold(project, *arguments):
    seen = []
    for way in (contextlib.nullcontext, forks.forking):
        with way():
            result = project.python(*arguments, input="typed", env={"PYTHONUNBUFFERED": "", "TMPDIR": "."})
        seen.append((result.returncode, result.stdout, result.stderr))
    assert seen[0] == seen[1]
    return result


@pytest.mark.parametrize("through", [[], ["parent.py"]], ids=["from the test", "from a fork"])
@pytest.mark.parametrize("program", [["app/main.py"], ["-m", "app.main"], ["-c", "import app.main"]], ids=" ".join)
def test_what_a_program_sees(program, through, project):
    project.write(PORTRAIT, "app/main.py")
    project.write(PARENT, "parent.py")
    assert assert_as_cold(project, *through, *program, "an argument").stderr == "typed\n"


@pytest.mark.parametrize("through", [[], ["parent.py"]], ids=["from the test", "from a fork"])
@pytest.mark.parametrize(
    "source",
    [
        "raise SystemExit(7)",
        "raise SystemExit('no data')",
        "def f():\n    {}['k']\nf()",
        "print(",
        "import atexit; atexit.register(print, 'last'); raise KeyboardInterrupt",
        "import os; os.kill(os.getpid(), 15)",
        "import atexit, threading; atexit.register(print, 2); threading.Timer(.1, print, [1]).start()",
        "log = open(1, 'w', closefd=False); log.write('unflushed')",
    ],
)
def test_how_a_program_ends(source, through, project):
    project.write(PARENT, "parent.py")
    assert_as_cold(project, *through, project.write(source))


def test_forks_draw_their_own_random_numbers(project):
    source = "import random, numpy, torch; print(random.random(), numpy.random.rand(), torch.rand(1).item())"
    with forks.forking():
        first, second = (project.python("-c", source).stdout.split() for _ in range(2))
    assert [one != other for one, other in zip(first, second, strict=True)] == [True] * 3


def test_a_fork_is_the_tests_own_child(project):
    with forks.forking():
        command = [sys.executable, "-c", f"import os; print(os.getppid(), {IS_FORK}); input()"]
        process = project.start(command, stdin=subprocess.PIPE, env={"PYTHONUNBUFFERED": "1"})
    assert process.stdout.readline() == f"{os.getpid()} True\n"
    process.kill()
    assert process.wait() == -signal.SIGKILL


@pytest.mark.parametrize("ranks", [[], ["--nproc", 1]], ids=["alone", "a rank"])
def test_a_trainer_is_a_fork_and_its_own_children_are_not(ranks, project):
    """Otherwise nothing would fail, but the tests would take twice as long."""
    project.write(f"""
        import subprocess, sys, torch
        print({IS_FORK}, flush=True)
        subprocess.run([sys.executable, "-c", "print({IS_FORK})"])
    """)
    with forks.forking():
        result = project.relight("run", *ranks, "train.py", env=ON_LOOPBACK)
    assert result.stdout == "True\nFalse\n", result.stderr
