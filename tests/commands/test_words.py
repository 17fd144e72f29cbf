"""What the words after `relight run` stand for."""

import os
import sys

import pytest

from relight.cli.program import program_of
from relight.record.launchers import present_launcher

PYTHON = sys.executable


@pytest.fixture(autouse=True)
def files(project, monkeypatch):
    monkeypatch.chdir(project.path)
    project.write("print('trained')")
    project.write("print('trained')", "no_suffix")
    (project.path / "sh").mkdir()
    programs = {
        "train.sh": "#!/bin/sh\n",
        "tool": "#!/usr/bin/env python3\n",
        "bare.sh": "echo\n",
        "dos.sh": "#!/bin/sh\r\n",
    }
    for name, text in programs.items():
        (project.path / name).write_bytes(text.encode())
        (project.path / name).chmod(0o700)
    project.write("#!/bin/sh\n", "unmarked.sh")


@pytest.mark.parametrize(
    ("typed", "kind", "name", "arguments", "options"),
    [
        (["train.py", "-u"], "script", "train.py", ["-u"], None),
        (["no_suffix"], "script", "no_suffix", [], None),
        (["./tool"], "script", "./tool", [], None),
        ([PYTHON, "train.py", "-m"], "script", "train.py", ["-m"], []),
        (
            [PYTHON, "-uO", "-W", "error", "-Xdev", "train.py"],
            "script",
            "train.py",
            [],
            ["-uO", "-W", "error", "-X", "dev"],
        ),
        ([PYTHON, "-um", "json.tool", "-c"], "module", "json.tool", ["-c"], ["-u"]),
        ([PYTHON, "-mjson.tool"], "module", "json.tool", [], []),
        ([PYTHON, "-c", "pass"], "command", PYTHON, ["-c", "pass"], None),
        ([PYTHON, "-i", "train.py"], "command", PYTHON, ["-i", "train.py"], None),
        ([PYTHON, "-"], "command", PYTHON, ["-"], None),
        ([PYTHON, "-W"], "command", PYTHON, ["-W"], None),
        ([PYTHON], "command", PYTHON, [], None),
        (["sh", "train.sh"], "command", "sh", ["train.sh"], None),
        (["train.sh"], "command", "./train.sh", [], None),
        (["SEED=1", "sh"], "command", "env", ["SEED=1", "sh"], None),
    ],
)
def test_the_kind_of_program(typed, kind, name, arguments, options):
    program = program_of(typed[0], typed[1:], is_module=False)
    found = "command" if program.is_command else "module" if program.is_module else "script"
    assert (found, program.name, list(program.arguments)) == (kind, name, arguments)
    assert list(program.interpreter) == ([] if options is None else [PYTHON, *options])


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        (["no-such-tool", "x"], "cannot run no-such-tool: no such file, and no such command on PATH"),
        (["./missing.sh"], "cannot run ./missing.sh: no such file"),
        ([PYTHON, "missing.py"], "cannot run missing.py: no such file"),
        (["unmarked.sh"], "it is not executable. If it is a shell script: relight run bash ./unmarked.sh"),
        (["./bare.sh"], "its first line names no interpreter"),
        (["./dos.sh"], "line ends of Windows"),
        (["--nproc", "2", "-m", "torch.distributed.run"], "Leave one of them out"),
    ],
)
def test_what_cannot_be_run_leaves_no_folder(typed, message, project):
    result = project.relight("run", *typed)
    assert (result.returncode, message in result.stderr) == (2, True), result.stderr
    assert not (project.path / "relight-runs").exists()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=1 WORLD_SIZE=4 MASTER_PORT=1", (1, 4)),
        ("RANK=1 WORLD_SIZE=4", None),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=3 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2", (2, 3)),
        ("PMI_RANK=1 PMI_SIZE=2", (1, 2)),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16 MASTER_PORT=1", (9, 16)),
        ("SLURM_PROCID=0 SLURM_NTASKS=4", None),  # a batch script itself
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PTY_PORT=1", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", None),
    ],
)
def test_the_variables_of_launchers(variables, expected, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(pair.split("=") for pair in variables.split()))
    launcher = present_launcher()
    assert (launcher and launcher.rank_and_size()) == expected
