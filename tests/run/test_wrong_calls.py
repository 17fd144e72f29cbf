"""Bad input gets one line that names the cause, and nothing is lost."""

import json
import os
import stat
import subprocess
import sys

import pytest

from support.commands import RELIGHT


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "cannot run missing.py: no such file"),
        (["run", "python3", "missing.py"], "cannot run missing.py: no such file"),
        (["run", "."], "a folder with no __main__.py"),
        (["run", "notes.ipynb"], "it is a notebook"),
        (["run"], "Missing argument"),
        (["run", "--on-bad-batch", "ignore", "train.py"], "'ignore' is not one of 'stop', 'skip'"),
        (["run", "--dir", "train.py", "train.py"], "cannot write the run folder train.py: it is a file"),
        (["run", "--dir", "train.py/run", "train.py"], "Not a directory"),
        (["run", "--dir", "/proc/relight", "train.py"], "cannot write the run folder /proc/relight"),
        (["run", "--dir", "mine", "train.py"], "its checkpoints would be overwritten"),
        (["report"], "no run found in relight-runs"),
        (["report", "missing"], "missing does not exist"),
        (["report", "train.py"], "train.py is not a folder"),
        (["report", "future"], "has format 99, and this relight reads up to 1: upgrade relight"),
        (["report", "damaged"], "run.json is damaged"),
    ],
)
def test_refused(arguments, message, project):
    project.write("print('ran')")
    project.write("{}", "notes.ipynb")
    project.write("", "mine/checkpoints/best.pt")
    project.write('{"format": 99}', "future/run.json")
    project.write('{"form', "damaged/run.json")
    result = project.relight(*arguments)
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not (project.path / "relight-runs").exists()


def test_without_a_writable_default_folder_the_run_goes_on_elsewhere(project, tmp_path_factory):
    project.write("a file in the way", "relight-runs")
    spare = tmp_path_factory.mktemp("spare")
    result = project.relight("run", project.write("print('ran')"), env={"TMPDIR": str(spare)})
    assert (result.returncode, result.stdout) == (0, "ran\n")
    (folder,) = spare.glob("*/train-1")
    assert f"This run is kept in {folder} instead" in result.stderr


def test_a_live_or_finished_folder_is_refused(project):
    project.write("print(flush=True); input()")
    first = project.start([*RELIGHT, "run", "--dir", "out", "train.py"], stdin=-1)
    first.stdout.readline()
    assert "out is in use by process" in project.relight("run", "--dir", "out", "train.py").stderr
    assert project.finish(first, "\n").returncode == 0
    assert "out holds a finished run" in project.relight("run", "--dir", "out", "train.py").stderr
    assert project.report("out")["status"] == "finished"


def test_runs_are_numbered_and_private_and_the_newest_is_reported(project):
    project.write("import sys; sys.exit(int(sys.argv[1]))")
    together = [project.start([*RELIGHT, "run", "train.py", "0"]) for _ in range(3)]
    assert [project.finish(each).returncode for each in together] == [0, 0, 0]
    project.relight("run", "train.py", "5", "--token=hunter2")
    assert (project.report()["dir"], project.report()["exit_code"]) == ("relight-runs/train-4", 5)
    assert project.relight("report").stdout.startswith("relight-runs/train-4: train.py failed")
    folder = project.path / "relight-runs/train-4"
    assert all(not stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *folder.rglob("*")])
    assert all(b"hunter2" not in path.read_bytes() for path in folder.iterdir() if path.is_file())


def test_a_run_that_is_started_again_is_the_newest(project):
    project.write("import sys\nsys.exit(int(sys.argv[1]))")
    project.relight("run", "train.py", 3)
    project.relight("run", "train.py", 4)
    assert project.report()["exit_code"] == 4
    project.relight("run", "--dir", "relight-runs/train-1", "train.py", 0)
    assert project.report()["exit_code"] == 0
    project.relight("run", "train.py", 5)
    assert project.report()["exit_code"] == 5


def test_a_report_is_printed_on_a_terminal_that_lacks_its_characters(project):
    project.relight("run", project.write("raise ValueError('\\u6a21')"))
    result = project.relight("report", env={"PYTHONIOENCODING": "latin-1"})
    assert (result.returncode, result.stderr) == (0, "")
    assert "  ValueError: \\u6a21\n" in result.stdout


def test_the_help_needs_no_posix():
    hide = "import sys, psutil; sys.modules.update(dict.fromkeys(['fcntl', 'resource', 'termios']))"
    program = f"{hide}; from relight.cli.main import main; main(['--help'])"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_the_public_names_are_listed_and_the_import_loads_nothing_else():
    loaded = "(name for name in sys.modules if name.startswith(('relight.', 'torch')))"
    program = f"import sys, relight; print(*dir(relight), *{loaded})"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert [name for name in result.stdout.split() if name[0] != "_"] == [
        "Job",
        "Run",
        "protect",
        "restore",
        "submit",
        "summary",
    ]


def test_the_commands_import_no_torch(project):
    project.write("raise ImportError('torch was imported')", "shadow/torch.py")
    shadowed = {"PYTHONPATH": str(project.path / "shadow") + os.pathsep + os.environ.get("PYTHONPATH", "")}
    assert project.relight("run", project.write("pass"), env=shadowed).returncode == 0
    assert json.loads(project.relight("report", "--json", env=shadowed).stdout)["status"] == "finished"


def test_an_old_torch_runs_unprotected_and_says_so(project):
    project.write("__version__ = '1.4.0'", "torch.py")
    result = project.relight("run", project.write("import torch; print('ran')"))
    assert (result.returncode, result.stdout) == (0, "ran\n")
    assert "needs Linux and torch 2.9 or newer, and this is torch 1.4.0" in result.stderr


def test_only_the_script_of_a_shells_line_names_the_folder(project):
    project.relight("run", "sh", "-c", "HF_TOKEN=hf_abcdefgh12345678 true train.py")
    assert [each.name for each in project.path.glob("relight-runs/[!.]*")] == ["train-1"]
