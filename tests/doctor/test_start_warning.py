import ctypes

import pytest
from doctor.samples import install

from relight.diagnose.doctor import preflight
from relight.report.start_warning import start_warning
from relight.util import nvml

ASK = (
    "-c",
    "import sys; from relight.report.start_warning import start_warning as ask; "
    "print(ask() or ''); assert 'torch' not in sys.modules",
)
K40, A100 = "Tesla K40c:3.5", "NVIDIA A100-PCIE-40GB:8.0"
CPU = {"version": "2.6.0+cpu", "cuda": None}


@pytest.mark.parametrize(
    ("torch", "machine", "words"),
    [
        ({}, {"gpus": "NVIDIA GeForce RTX 5090:12.0", "driver": "580.82.07"}, "warning: no kernel image"),
        ({}, {"gpus": f"NVIDIA B200:10.0,{A100}", "CUDA_VISIBLE_DEVICES": "GPU-0"}, "warning: no kernel image"),
        ({}, {"gpus": A100, "driver": "470.82.01"}, "warning: NVIDIA driver too old"),
        ({}, {"gpus": "", "NVML_INIT": "18"}, "rebooted"),
        (CPU, {"gpus": A100}, "CPU-only build"),
    ],
)
def test_a_doomed_start_is_warned_of(on_machine, site, torch, machine, words):
    install(site, **torch)
    done = on_machine(*ASK, **machine)
    assert words in done.stdout
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("torch", "machine"),
    [
        ({}, {"gpus": A100}),
        ({}, {"gpus": f"{K40},{A100}"}),
        ({}, {"gpus": f"{K40},{A100}", "CUDA_VISIBLE_DEVICES": "0"}),  # to CUDA, 0 is the fastest
        ({}, {"gpus": A100, "driver": "470.82.01", "NVML_CUDA": "12040"}),  # the compat package
        ({}, {"gpus": ""}),
        ({}, {"gpus": K40, "NVML_INIT": "-1"}),
        (CPU, {"gpus": A100, "CUDA_VISIBLE_DEVICES": ""}),
    ],
)
def test_any_other_start_is_left_alone(on_machine, site, torch, machine):
    install(site, **torch)
    done = on_machine(*ASK, **machine)
    assert (done.returncode, done.stdout.strip(), done.stderr) == (0, "", "")


def test_a_fault_in_the_check_is_swallowed(monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda name: None)
    monkeypatch.setattr(preflight, "preflight", lambda: 1 / 0)
    assert start_warning() is None


@pytest.mark.parametrize(
    ("model", "library", "is_asked"),
    [
        ("Tesla T4", "550.90.07", False),
        ("Tesla T4", "550.127.05", True),
        ("Tesla K80", "550.90.07", True),
        ("Unknown", "550.90.07", True),
    ],
)
def test_the_driver_is_asked_only_if_its_files_leave_a_doubt(tmp_path, site, monkeypatch, model, library, is_asked):
    files = {
        "driver/nvidia/version": "NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.90.07  Fri May 31 2024\n",
        "driver/nvidia/gpus/0000:3b:00.0/information": f"Model: \t\t {model}\nIRQ:   \t\t 90\n",
        "self/maps": f"7f00-7f10 r-xp 0 08:01 42 /usr/lib64/libnvidia-ml.so.{library}\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    asked, folder = [], install(site)
    monkeypatch.setattr(preflight, "package_folder", lambda name: str(folder))
    monkeypatch.setattr(nvml, "read_nvml", lambda timeout_s: asked.append(timeout_s) or nvml.NvmlInfo())
    assert preflight.preflight(tmp_path) is None
    assert bool(asked) == is_asked


def test_relight_run_warns_and_still_runs_the_script(on_machine, site, tmp_path):
    install(site)
    (tmp_path / "train.py").write_text("print('ran')")
    done = on_machine("-m", "relight", "run", "--dir", tmp_path / "run", tmp_path / "train.py", gpus=K40)
    assert (done.returncode, done.stdout) == (0, "ran\n")
    assert "warning: no kernel image" in done.stderr
