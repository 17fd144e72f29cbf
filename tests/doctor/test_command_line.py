import ast
import json
import random
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner
from doctor.samples import collect_env, install

from relight.cli.main import main
from relight.diagnose.doctor import describe, interpreter

DOCTOR = ("-m", "relight", "doctor")
A100 = "NVIDIA A100-PCIE-40GB:8.0"
CPU_AS_GPU = """
import torch
torch.cuda.init = lambda: None
torch.ones = lambda *size, device, ones=torch.ones: ones(*size)
"""


def test_a_report_from_a_file_or_standard_input(tmp_path):
    (tmp_path / "report.txt").write_text(collect_env("Tesla T4"), encoding="utf-16")
    done = CliRunner().invoke(main, ["doctor", "--from", str(tmp_path / "report.txt"), "--json"])
    assert (done.exit_code, json.loads(done.output)) == (0, {"verdict": "ok", "recommend": None})
    done = CliRunner().invoke(main, ["doctor", "--from", "-", "--json"], input=collect_env("Tesla T4", driver="470.10"))
    assert (done.exit_code, list(json.loads(done.output)["recommend"])) == (1, ["torch", "variant", "command"])


@pytest.mark.parametrize(
    ("arguments", "content", "words"),
    [
        (["--from", "absent"], b"", "cannot read absent: No such file"),
        (["--from", "."], b"", "Is a directory"),
        (["--from", "file"], random.Random(0).randbytes(5000), "it is not text"),
        (["--from", "file"], b"log\n" * 2**20, "relight explain"),
        (["--python", "absent"], b"", "cannot inspect absent: no such file"),
        (["--python", "."], b"", "a folder with no bin/python"),
        (["--python", "./file"], b"text", "Exec format error"),
        (["--python", "./file"], b"#!/bin/sh\necho broken >&2", "not a working Python 3.6 or newer (broken)"),
        (["--python", "file", "--from", "file"], b"", "do not go together"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_call_exits_2_and_names_the_cause(tmp_path, monkeypatch, arguments, content, words):
    monkeypatch.chdir(tmp_path)
    Path("file").write_bytes(content)
    Path("file").chmod(0o755)
    done = CliRunner().invoke(main, ["doctor", *arguments])
    assert done.exit_code == 2
    assert words in done.output


def test_what_other_interpreters_run_is_python_3_6():
    for source in (Path(describe.__file__).read_text(), interpreter._LAUNCH):
        assert ast.parse(source, feature_version=(3, 6)).body


@pytest.mark.parametrize(
    ("machine", "verdict", "words"),
    [
        ({"gpus": A100}, "relight: ok", "ran real kernels"),
        ({"gpus": f"!4,{A100}", "CUDA_VISIBLE_DEVICES": "0"}, "relight: ok", "A100"),
        ({"gpus": f"Tesla K40c:3.5,{A100}", "CUDA_VISIBLE_DEVICES": "GPU-1aaa"}, "relight: ok", "Hidden   Tesla K40c"),
        ({"gpus": A100, "CUDA_VISIBLE_DEVICES": "-1,0"}, "no GPU visible", "Unset CUDA_VISIBLE_DEVICES"),
        ({"gpus": ""}, "no GPU visible", "gives this process no GPU"),
        ({"gpus": "!15"}, "hardware fault", "lost contact"),
        ({"gpus": "", "NVML_INIT": "9"}, "no GPU visible", "kernel module is not loaded"),
        ({"gpus": "", "NVML_INIT": "18"}, "driver and its library differ", "rebooted"),
        ({"gpus": "", "NVML_INIT": "777"}, "no GPU visible", "777"),
    ],
)
def test_what_the_driver_says(on_machine, site, machine, verdict, words):
    install(site)
    done = on_machine(*DOCTOR, **machine)
    assert verdict in done.stdout.splitlines()[0]
    assert words in done.stdout
    assert (done.returncode, done.stderr) == (int(verdict != "relight: ok"), "")


def test_the_library_overrules_the_table_and_an_old_driver_falls_back_on_the_name(on_machine, site):
    install(site, architectures="sm_80", code="raise RuntimeError('Found no NVIDIA driver on your system')")
    done = on_machine(*DOCTOR, gpus="Tesla T4", NVML_CUDA="12040")
    assert "no kernels for the Tesla T4 (compute capability 7.5)" in done.stdout
    assert "sm_80 (read from its libraries)" in done.stdout
    assert "550.90.07, for CUDA up to 12.4" in done.stdout
    assert "no GPU visible" not in done.stdout


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("raise RuntimeError('CUDA error: no kernel image is available')", "relight: no kernel image"),
        ("raise ImportError('libfoo.so: cannot open')", "failed: ImportError: libfoo.so"),
        ("import os; os.kill(os.getpid(), 9)", "Python ended with status -9"),
    ],
)
def test_a_failed_launch_is_never_ok(on_machine, site, code, words):
    install(site, code=code)
    done = on_machine(*DOCTOR, gpus=A100)
    assert done.returncode == 1
    assert words in done.stdout


def test_a_launch_that_hangs_is_ended(site, monkeypatch):
    install(site, code="import threading; threading.Event().wait()")
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert interpreter.launch_kernels(sys.executable, timeout_s=0.2).error == "no answer in 0.2 s"


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_launch_computes_what_it_expects_with_a_real_torch_on_the_cpu(site, monkeypatch):
    (site / "sitecustomize.py").write_text(CPU_AS_GPU)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert interpreter.launch_kernels(sys.executable).error is None


def test_another_environment_is_read_without_importing_its_torch(on_machine, tmp_path):
    environment = tmp_path / "other env"
    venv.create(environment, symlinks=True)
    assert "This Python has no torch" in on_machine(*DOCTOR, "--python", environment, gpus=A100).stdout
    (packages,) = environment.glob("lib/*/site-packages")
    install(packages, "2.6.0+cpu", None, code=f"open({str(tmp_path / 'imported')!r}, 'w')")
    (packages / "torchvision").mkdir()
    (packages / "torchvision" / "__init__.py").touch()
    (packages / "torchvision-0.19.0.dist-info").mkdir()
    done = on_machine(*DOCTOR, "--python", environment / "bin" / "python", gpus=A100)
    assert done.stdout.startswith("relight: torch was built without CUDA")
    assert "torchvision 0.19.0 belongs to torch 2.4" in done.stdout
    assert f"'{environment}/bin/python' -m pip install torch==" in done.stdout
    assert not (tmp_path / "imported").exists()
