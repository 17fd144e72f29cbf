"""`relight run` must be indistinguishable from `python`, for the script and for whoever called it."""

import fcntl
import os
import signal
import struct
import subprocess
import sys
import termios
import zipfile

import psutil
import pytest

from support.commands import RELIGHT, is_gone, wait_until

pytestmark = pytest.mark.cold

SELF_PORTRAIT = """
    import os, sys
    print(sys.argv, sys.path[0], __name__, __file__, __spec__ and __spec__.name, __package__, sorted(globals()))
    variables = sorted(name for name in os.environ if not name.startswith("_RELIGHT_"))
    print(sys.modules["__main__"].__dict__ is globals(), variables, "torch" in sys.modules)
    print(sys.stdin.read().upper(), file=sys.stderr)
"""
AWKWARD = ["--dir", "x", "-m", "--help", "--", "two words", "$(echo hi)", "", "ü\n"]


def assert_like_python(project, *arguments, **options):
    plain, protected = project.python(*arguments, **options), project.relight("run", *arguments, **options)
    assert (protected.returncode, protected.stdout, protected.stderr) == (plain.returncode, plain.stdout, plain.stderr)
    return protected


@pytest.mark.parametrize(
    "program", [["source/app/main.py"], ["link.py"], ["-m", "source.app.main"], ["folder"], ["app.zip"]]
)
def test_what_the_script_sees(program, project):
    project.write(SELF_PORTRAIT, "source/app/main.py")
    project.write(SELF_PORTRAIT, "folder/__main__.py")
    (project.path / "link.py").symlink_to("source/app/main.py")
    with zipfile.ZipFile(project.path / "app.zip", "w") as archive:
        archive.write(project.path / "folder/__main__.py", "__main__.py")
    assert assert_like_python(project, *program, *AWKWARD, input="typed").stderr == "TYPED\n"
    assert project.report()["status"] == "finished"


@pytest.mark.parametrize(
    ("source", "code", "status", "cause"),
    [
        ("raise SystemExit(0)", 0, "finished", None),
        ("import sys; sys.exit(7)", 7, "failed", None),
        ("import sys; sys.exit('no data')", 1, "failed", None),
        ("import os; os._exit(3)", 3, "failed", None),
        ("def f():\n    {}['k']\nf()", 1, "failed", "exception"),
        ("import no_such_module", 1, "failed", "exception"),
        ("print(", 1, "failed", "exception"),
        ("raise KeyboardInterrupt", -signal.SIGINT, "interrupted", None),
        ("import sys; sys.excepthook = lambda *a: print('mine'); 1 / 0", 1, "failed", "exception"),
        (
            "import atexit, threading; atexit.register(print, 2); threading.Timer(.1, print, [1]).start()",
            0,
            "finished",
            None,
        ),
    ],
)
def test_how_the_script_ends(source, code, status, cause, project):
    assert assert_like_python(project, project.write(source)).returncode == code
    report = project.report()
    assert (report["status"], report["steps"], report["checkpoint"]) == (status, 0, None)
    assert [each["cause"] for each in report["incidents"]] == [cause] * bool(cause)
    assert all(each["file"] == "train.py" for each in report["incidents"])


@pytest.mark.parametrize("content", [b"\xef\xbb\xbfprint('\xc3\xa9')\r\n", b"# coding: latin-1\nprint('\xe9')"])
def test_scripts_as_editors_save_them(content, project):
    (project.path / "my train.py").write_bytes(content)
    assert assert_like_python(project, "my train.py").stdout == "é\n"


def test_spawned_processes_find_the_script(project):
    project.write("""
        import multiprocessing
        def square(x): return x * x
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [3]))
    """)
    assert assert_like_python(project, "train.py").stdout == "[9]\n"


def test_both_streams_keep_their_order_in_one_place(project):
    project.write("import os\nfor n in range(20000): os.write(1 + n % 2, b'%d\\n' % n)")
    assert len(assert_like_python(project, "train.py", stderr=subprocess.STDOUT).stdout.split()) == 20000


def test_a_closed_pipe_ends_the_script(project):
    project.write("while True: print('more')")
    process = project.start([*RELIGHT, "run", "train.py"], stderr=subprocess.STDOUT)
    process.stdout.readline()
    process.stdout.close()
    assert process.wait(60) != 0


def test_a_background_process_of_the_scripts_does_not_hold_the_run_up(project):
    project.write("import subprocess\nprint(subprocess.Popen(['sleep', '600'], stdout=subprocess.DEVNULL).pid)")
    process = project.start([*RELIGHT, "run", "train.py"])
    sleeper = psutil.Process(int(process.stdout.readline()))
    try:
        assert process.wait(60) == 0
        assert not is_gone(sleeper)
    finally:
        sleeper.kill()


class Terminal:
    def __init__(self, project, command):
        self.master, slave = os.openpty()
        self.resize(91)
        self.screen = b""
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        self.process = project.start(command, preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0), **streams)
        os.close(slave)

    def resize(self, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", 24, columns, 0, 0))

    def expect(self, text):
        while text not in self.screen:
            self.screen += os.read(self.master, 4096)


def test_in_a_terminal(project):
    project.write("""
        import os, sys, time
        print([each.isatty() for each in (sys.stdin, sys.stdout, sys.stderr)], os.get_terminal_size(2).columns)
        print("hello", input("name? "))
        while os.get_terminal_size(2).columns != 60:
            time.sleep(0.01)
        try:
            sys.stderr.write("\\r10%\\r20%")
            while True:  # A signal that comes just before a sleep does not end it.
                time.sleep(0.01)
        except KeyboardInterrupt:
            time.sleep(0.5)  # A second SIGINT would land here.
            print("tidied up")
    """)
    screens = []
    for command in ([sys.executable], [*RELIGHT, "run"]):
        terminal = Terminal(project, [*command, "train.py"])
        terminal.expect(b"name? ")
        os.write(terminal.master, b"Ada\n")
        terminal.expect(b"hello Ada")
        terminal.resize(60)
        terminal.expect(b"20%")
        os.write(terminal.master, b"\x03")
        terminal.expect(b"tidied up\r\n")
        assert terminal.process.wait(60) == 0
        screens.append(terminal.screen)
    assert screens[0] == screens[1]
    assert screens[1].startswith(b"[True, True, True] 91\r\n")


@pytest.mark.parametrize("send", [os.kill, os.killpg], ids=["to relight", "to the group"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_arrives_once(send, number, project):
    project.write(f"""
        import signal, time
        seen = []
        signal.signal({int(number)}, lambda *_: seen.append(1))
        print("ready", flush=True)
        while not seen: time.sleep(0.01)
        time.sleep(0.5)
        print(len(seen))
    """)
    process = project.start([*RELIGHT, "run", "train.py"])
    process.stdout.readline()
    send(process.pid, number)
    assert project.finish(process).stdout == "1\n"


@pytest.mark.parametrize(
    ("source", "number", "cause"),
    [
        ("import os; os.kill(os.getpid(), 9)", signal.SIGKILL, "killed"),
        ("import ctypes; ctypes.string_at(0)", signal.SIGSEGV, "killed"),
        (
            "import os; os.write(2, b'what():  CUDA error: an illegal memory access was encountered\\n'); os.abort()",
            signal.SIGABRT,
            "illegal-memory-access",
        ),
    ],
)
def test_a_death_is_passed_on_and_recorded(source, number, cause, project):
    result = project.relight("run", project.write(source))
    assert (result.returncode, number.name in result.stderr) == (-number, True)
    report = project.report()
    assert (report["status"], [each["cause"] for each in report["incidents"]]) == ("failed", [cause])


def test_the_script_outlives_the_supervisor(project):
    project.write("""
        import os, sys, time
        print("ready", flush=True)
        while not os.path.exists("go"): time.sleep(0.01)
        print("still here", file=sys.stderr)
    """)
    process = project.start([*RELIGHT, "run", "train.py"])
    process.stdout.readline()
    children = psutil.Process(process.pid).children()
    process.kill()
    process.wait()
    assert project.report()["status"] == "running"
    (project.path / "go").touch()
    assert project.finish(process).stderr == "still here\n"
    wait_until(lambda: all(map(is_gone, children)), "the trainer and the relay have ended")
    assert project.report()["status"] == "finished"


def test_the_script_outlives_its_relay(project):
    project.write("""
        import os, sys, time
        print(os.getpid(), flush=True)
        while not os.path.exists("go"): time.sleep(0.01)
        print("still here", file=sys.stderr)
    """)
    process = project.start([*RELIGHT, "run", "train.py"])
    trainer = int(process.stdout.readline())
    (relay,) = [each for each in psutil.Process(process.pid).children() if each.pid != trainer]
    relay.kill()
    wait_until(lambda: is_gone(relay), "the relay has ended")
    (project.path / "go").touch()
    assert project.finish(process).stderr == "still here\n"
    assert project.report()["status"] == "finished"
    assert [log.read_text() for log in project.path.glob("relight-runs/*/output.log")] == ["still here\n"]


def test_a_run_whose_processes_all_vanished_has_failed(project):
    process = project.start([*RELIGHT, "run", project.write("import time; print(flush=True); time.sleep(600)")])
    process.stdout.readline()
    children = psutil.Process(process.pid).children()
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    wait_until(lambda: all(map(is_gone, children)), "all have died")
    report = project.report()
    assert (report["status"], report["incidents"][0]["cause"], report["incidents"][0]["certain"]) == (
        "failed",
        "killed",
        False,
    )
