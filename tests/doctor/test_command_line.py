import ast
import json
import random
import subprocess
import sys
import venv
from importlib.util import find_spec
from pathlib import Path

import pytest
from click.testing import CliRunner
from doctor.samples import WORKING_TORCH, collect_env, install

from relight.cli.main import main
from relight.diagnose.doctor import describe, interpreter, machine, probe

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
    for module in (describe, probe):
        assert ast.parse(Path(module.__file__).read_text(), feature_version=(3, 6)).body


@pytest.mark.parametrize(
    ("settings", "verdict", "words"),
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
def test_what_the_driver_says(on_machine, site, settings, verdict, words):
    install(site)
    done = on_machine(*DOCTOR, **settings)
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
        ("raise SystemExit('no licence')", "torch fails: SystemExit: no licence"),
        (
            WORKING_TORCH + "cuda.init.side_effect = AssertionError('Torch not compiled with CUDA enabled')",
            "a CPU build's files have been installed over it",
        ),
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
    assert interpreter.run_probe(sys.executable, timeout_s=0.2) == {"torch": "no answer in 0.2 s"}


@pytest.mark.slow
@pytest.mark.cold
@pytest.mark.skipif(not find_spec("torch"), reason="needs torch")
def test_the_launch_computes_what_it_expects_with_a_real_torch_on_the_cpu(site, monkeypatch):
    (site / "sitecustomize.py").write_text(CPU_AS_GPU)
    monkeypatch.setenv("PYTHONPATH", str(site))
    assert interpreter.run_probe(sys.executable, launch=True) == {"torch": "", "launch": ""}


def test_another_environment_is_read(on_machine, tmp_path):
    environment = tmp_path / "other env"
    venv.create(environment, symlinks=True)
    assert "This Python has no torch" in on_machine(*DOCTOR, "--python", environment, gpus=A100).stdout
    (packages,) = environment.glob("lib/*/site-packages")
    install(packages, "2.6.0+cpu", None)
    (packages / "torchvision").mkdir()
    (packages / "torchvision" / "__init__.py").touch()
    (packages / "torchvision-0.19.0.dist-info").mkdir()
    done = on_machine(*DOCTOR, "--python", environment / "bin" / "python", gpus=A100)
    assert done.stdout.startswith("relight: torch was built without CUDA")
    assert "torchvision 0.19.0 belongs to torch 2.4" in done.stdout
    assert f"'{environment}/bin/python' -m pip install torch==" in done.stdout


def compile_library(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", path, f"-Wl,-soname,{path.name},--no-as-needed", *flags]
    subprocess.run(command, input=source, text=True, check=True)


@pytest.fixture
def linked_torch(site):
    """The folder of the libraries of a torch that loads libtorch_cpu.so, which needs a function of libc10.so."""
    load = "import ctypes; ctypes.CDLL(__path__[0] + '/lib/libtorch_cpu.so')"
    lib = install(site, code=load + WORKING_TORCH) / "lib"
    compile_library(lib / "libc10.so", "void _ZN3c103newEv(void) {}")
    source = "void _ZN3c103newEv(void); void run(void) { _ZN3c103newEv(); }"
    compile_library(lib / "libtorch_cpu.so", source, f"-L{lib}", "-lc10", f"-Wl,-rpath,{lib},--enable-new-dtags")
    return lib


@pytest.mark.parametrize("gpus", [A100, ""])
def test_a_cuda_build_that_lacks_a_library_is_to_be_reinstalled(on_machine, linked_torch, gpus):
    (linked_torch / "libc10.so").unlink()
    answer = json.loads(on_machine(*DOCTOR, "--json", gpus=gpus).stdout)
    assert answer["verdict"] == "library-mismatch"
    assert answer["recommend"]["command"].endswith("torch==2.6.0 --force-reinstall")


def test_a_library_that_a_variable_puts_in_the_way_is_found_by_trying(on_machine, linked_torch, tmp_path):
    compile_library(tmp_path / "other" / "libc10.so", "void _ZN3c103oldEv(void) {}")
    text = on_machine(*DOCTOR, gpus=A100, LD_PRELOAD=str(tmp_path / "other" / "libc10.so")).stdout
    assert "undefined symbol: _ZN3c103newEv" in text
    assert "1. Unset LD_PRELOAD" in text
    assert "--force-reinstall" not in text


@pytest.mark.parametrize(
    ("symbol", "metadata", "start"),
    [
        ("_ZN3c103newEv", "Requires-Dist: torch==2.6.0", "relight: ok"),
        ("_ZN3c103newEv", "Requires-Dist: torch==2.1.0; extra == 'old'", "relight: ok"),
        ("of_a_library_that_it_loads_first", "", "relight: ok"),
        ("_ZN3c103oldEv", "", "relight: fast-ops does not load"),
        ("_ZN3c103newEv", "Requires-Dist: torch (==2.4.1)", "relight: probably libraries of different releases"),
    ],
)
def test_an_extension_is_checked_without_importing_it(on_machine, site, linked_torch, symbol, metadata, start):
    source = f"void {symbol}(void); void run(void) {{ {symbol}(); }}"
    compile_library(site / "fast_ops" / "_C.so", source, f"-L{linked_torch}", "-lc10")
    compile_library(
        site / "fast_ops" / "_aborts.so",
        "void abort(void); __attribute__((constructor)) void start(void) { abort(); }",
        f"-L{linked_torch}",
        "-lc10",
    )
    other = "void _ZN3c105olderEv(void); void run(void) { _ZN3c105olderEv(); }"
    compile_library(site / "fast_ops" / "for_torch21.so", other, f"-L{linked_torch}", "-lc10")
    (site / "fast_ops" / "__init__.py").write_text("raise SystemExit")
    (site / "fast_ops" / "text.so").write_text("not a library")
    (info := site / "fast_ops-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: fast_ops\nVersion: 1.0\n{metadata}\n")
    names = ("_aborts", "text", "gone", "for_torch21", "_C")
    (info / "RECORD").write_text("".join(f"fast_ops/{name}.so,,\n" for name in names))
    (site / "damaged-1.0.dist-info").mkdir()
    (site / "damaged-1.0.dist-info" / "RECORD").write_bytes(b"\xff\0.so")
    done = on_machine(*DOCTOR, gpus=A100)
    assert (done.stdout.partition("\n")[0], done.stderr) == (start, "")
    assert "fast-ops 1.0" in done.stdout


@pytest.mark.parametrize(
    ("code", "verdict"),
    [
        ("", "ok"),
        ("raise RuntimeError('operator torchvision::nms does not exist')", "library-mismatch"),
        ("raise OSError('cannot load') from OSError('_C.so: undefined symbol: _ZN2at3addEv')", "library-mismatch"),
        ("import a_package_that_is_missing", "unknown"),
        ("import os; os.kill(os.getpid(), 9)", "unknown"),
    ],
)
def test_a_companion_is_imported(on_machine, site, code, verdict):
    install(site)
    (site / "torchvision").mkdir()
    (site / "torchvision" / "__init__.py").write_text(code)
    (site / "torchvision" / "version.py").write_text("__version__ = '0.21.0+cu124'")
    assert json.loads(on_machine(*DOCTOR, "--json", gpus=A100).stdout)["verdict"] == verdict


@pytest.mark.parametrize(
    ("version", "has_device", "words"),
    [(90010, True, "relight: ok"), (100301, True, "relight: ok"), (90010, False, "/kfd, and there is none")],
)
def test_amd_gpus_are_read_from_their_driver(site, tmp_path, monkeypatch, version, has_device, words):
    (install(site) / "version.py").write_text("__version__ = '2.7.1+rocm6.3'\ncuda = None\nhip = '6.3.4'\n")
    for node, target in enumerate((0, version)):
        (tmp_path / "nodes" / str(node)).mkdir(parents=True)
        (tmp_path / "nodes" / str(node) / "properties").write_text(f"simd_count 4\ngfx_target_version {target}\n")
    if has_device:
        (tmp_path / "kfd").touch()
    monkeypatch.setattr(machine, "_KFD", tmp_path / "kfd")
    monkeypatch.setattr(machine, "_KFD_NODES", tmp_path / "nodes")
    monkeypatch.setenv("PYTHONPATH", str(site))
    text = CliRunner().invoke(main, ["doctor", "--python", sys.executable]).output
    assert words in text
    assert text.count("AMD GPU") == text.count({90010: "(gfx90a)", 100301: "(gfx1031)"}[version]) == 1
