import random
import shlex
from dataclasses import replace

import pytest
from doctor.samples import WINDOWS, collect_env, diagnosed, incompatible_warning, smi

from relight.diagnose.doctor.diagnosis import diagnose
from relight.diagnose.doctor.facts import Installer, Limits
from relight.diagnose.doctor.pasted.report import read_report
from relight.diagnose.wheels.tables import cuda_of_tag, dotted, rows
from relight.report.doctor import diagnosis_text

INDEX = "https://download.pytorch.org/whl"
KEPLER = collect_env("Tesla K20m", torch="1.5.0", cuda="10.1", driver="418.87.01", python="3.6", available=True)
NEWEST = {"torch": "2.14.1+cu130", "cuda": "13.0", "driver": "580.82.07"}
CPU = {"torch": "2.6.0+cpu", "cuda": "None"}
NO_KERNEL = "RuntimeError: CUDA error: no kernel image is available for execution on the device\n"
RANGE = (
    "Found GPU0 {} which is of cuda capability {}.\n"
    "Minimum and Maximum cuda capability supported by this version of PyTorch is\n(7.0) - (12.0)\n"
)

# A report, its verdict, the build to recommend, and words of the message.
CASES = {
    "old gpu": (KEPLER, "no-kernel-image", "1.3.0 cu101", "a newer Python or driver would not open one up"),
    "old gpu, new python": (
        collect_env("Tesla K40m", torch="2.0.1", cuda="11.7", driver="470.82.01"),
        "no-kernel-image",
        None,
        "With Python 2.7 to 3.7, torch 1.3.0 (cu101) would fit",
    ),
    "gpu older than every build": (
        collect_env("GeForce GTX 680", torch="1.4.0", cuda="10.1", driver="440.100"),
        "no-kernel-image",
        None,
        "whatever the driver or Python",
    ),
    "no driver can help": (collect_env("Tesla K80", driver="470.82.01"), "no-kernel-image", "2.7.1 cu118", "3.7"),
    "dropped by cuda 13": (collect_env("GeForce GTX 1070", **NEWEST), "no-kernel-image", "2.14.1 cu126", "oldest"),
    "new gpu, cuda 12 driver": (
        collect_env("GeForce RTX 5060", driver="570.133.07"),
        "no-kernel-image",
        "2.11.0 cu128",
        "With driver 580.65.06 or newer, torch 2.14.1 (cu130) would fit",
    ),
    "ptx alone": (
        collect_env("GeForce RTX 3070", torch="1.4.0", cuda="10.1", driver="460.91.03", python="3.7"),
        "no-kernel-image",
        "1.13.1 cu117",
        "probably no kernel image",
    ),
    "mixed": (collect_env("NVIDIA L4", "Tesla P4", **NEWEST), "no-kernel-image", "2.14.1 cu126", "VISIBLE_DEVICES=0"),
    "mixed, too far apart": (
        collect_env("GeForce RTX 5080", "Tesla P40", **NEWEST),
        "no-kernel-image",
        None,
        "For compute capability 6.1 alone, torch 2.14.1 (cu126) fits",
    ),
    "an extension": (collect_env("NVIDIA A40") + NO_KERNEL, "no-kernel-image", None, "another package"),
    "below the range": (RANGE.format("Tesla M40", "5.2"), "no-kernel-image", "2.14.1 cu126", "sm_70 to sm_120"),
    "just above the range": (RANGE.format("NVIDIA GB10", "12.1") + "CUDA available: True", "ok", None, "12.1"),
    "newer than the tables": (incompatible_warning("NVIDIA Z9", 140, "sm_120"), "no-kernel-image", None, "newer than"),
    "unknown name": (collect_env("NVIDIA Z9", available=True), "unknown", None, "may be newer than they are"),
    "name cut short": (smi("NVIDIA GeForce ..."), "unknown", None, "nvidia-smi -L"),
    "several chips": (
        collect_env("GeForce GTX 860M", torch="1.4.0", cuda="10.1", driver="440.100"),
        "unknown",
        None,
        "some",
    ),
    "the driver rules a chip out": (collect_env("GeForce GTX 860M"), "ok", None, "capability 5.0)"),
    "nvidia-smi alone": (smi("Tesla T4"), "unknown", "2.14.1 cu126", "It needs Python 3.10 to 3.14"),
    "old driver": (collect_env("Tesla T4", driver="470.82.01"), "driver-too-old", "2.7.1 cu118", "needs driver 525"),
    "old glibc": (collect_env("Tesla T4", driver="470.82.01", glibc="2.17"), "driver-too-old", "2.6.0 cu118", "2.28"),
    "the warning alone": (
        "The NVIDIA driver on your system is too old (found version 11040).",
        "driver-too-old",
        "2.7.1 cu118",
        "up to CUDA 11.4",
    ),
    "below the floor of its own major": (
        collect_env("Tesla T4", torch="1.9.0+cu111", cuda="11.1", driver="450.51.06", python="3.8")
        + smi("Tesla T4", "450.51.06", "11.0"),
        "driver-too-old",
        "1.12.1 cu102",
        "450.80.02",
    ),
    "minor compatibility": (collect_env("Tesla T4", driver="525.85.12"), "ok", None, "No kernel was run"),
    "forward compatibility": (collect_env("Tesla T4", driver="470.82.01", available=True), "ok", None, "470"),
    "no fabric manager": ("Error 802: system not yet initialized", "driver-mismatch", None, "nvidia-fabricmanager"),
    "mismatch": ("Failed to initialize NVML: Driver/library version mismatch", "driver-mismatch", None, "reboot"),
    "cpu build": (
        collect_env("Tesla T4", os=WINDOWS, driver="552.22", **CPU),
        "cpu-only-build",
        "2.14.1 cu126",
        "Windows",
    ),
    "a mac": (collect_env(os="macOS 14.2 (arm64)", driver="No CUDA", **CPU), "cpu-only-build", None, "mps"),
    "arm": (collect_env("NVIDIA GH200", os="Ubuntu 22.04 (aarch64)", **CPU), "cpu-only-build", None, "x86 only"),
    "no gpu": (collect_env(driver="Could not collect", available=False), "no-gpu-visible", None, "--gpus all"),
    "out of reach": (collect_env("Tesla T4", available=False), "no-gpu-visible", None, "cannot reach"),
    "lost": ("Unable to determine the device handle for GPU0: Unknown Error", "hardware-fault", None, "Xid"),
    "torchvision": (collect_env("Tesla T4", torchvision="0.19.1"), "library-mismatch", "2.6.0 cu124", "vision==0.21.0"),
    "torchaudio": (collect_env("Tesla T4", torchaudio="2.6.0+cu118"), "library-mismatch", "2.6.0 cu124", "--force-re"),
    "another pip": (collect_env("Tesla T4", torchvision="0.9.0") + "[pip3] torch==1.8.0", "ok", None, "2.6.0"),
    "from source": (collect_env("Tesla T4", torch="2.6.0a0+git12ab", available=True), "unknown", None, "do not say"),
    "a nightly": (collect_env("Tesla T4", torch="2.7.0.dev20250101+cu124"), "ok", None, "probably ok"),
    "torch newer than the tables": (collect_env("Tesla T4", **NEWEST | {"torch": "3.1.0"}), "unknown", None, "3.1.0"),
    "rocm": (collect_env("AMD Radeon", torch="2.6.0+rocm6.2", cuda="N/A", available=True), "unknown", None, "AMD"),
    "nothing": ("Dear all, it does not work.", "unknown", None, "collect_env"),
}


@pytest.mark.parametrize(("report", "verdict", "build", "words"), CASES.values(), ids=CASES)
def test_verdict_build_and_wording(report, verdict, build, words):
    diagnosis = diagnosed(report)
    recommend = diagnosis.recommend
    assert (diagnosis.verdict, recommend and f"{recommend.torch} {recommend.variant}") == (verdict, build)
    assert words in diagnosis_text(diagnosis)


@pytest.mark.parametrize(
    ("report", "arguments"),
    [
        (KEPLER, "torch==1.3.0 torchvision==0.4.1"),
        (
            collect_env("Tesla T4", driver="418.87.01", python="3.7", torchaudio="2.6.0"),
            f"torch==1.8.1+cu101 torchvision==0.9.1+cu101 torchaudio==0.8.1 -f {INDEX}/torch_stable.html",
        ),
        (
            collect_env("Tesla T4", os=WINDOWS, driver="581.15", **CPU),
            f"torch==2.14.1+cu130 torchvision==0.29.1+cu130 --index-url {INDEX}/cu130",
        ),
        (
            collect_env("Tesla T4", torch="2.14.1+cpu", cuda="None", driver="580.82.07"),
            "torch==2.14.1 torchvision==0.29.1 --force-reinstall",
        ),
    ],
)
def test_the_command(report, arguments):
    assert diagnosed(report).recommend.command == f"python -m pip install {arguments}"


@pytest.mark.parametrize(
    ("settings", "start"),
    [
        ({"way": "user"}, "PY -m pip install --user"),
        ({"way": "pip", "has_pip": False}, "PY -m ensurepip && PY -m pip install torch==1.3.0"),
        ({"way": "new-venv"}, "PY -m venv torch-env && torch-env/bin/python -m pip install"),
    ],
)
def test_the_command_needs_no_root_and_quotes_the_path(settings, start):
    python = "/home/o'neil/my $(env)/bin/python"
    command = diagnose(replace(read_report(KEPLER), installer=Installer(python=python, **settings))).recommend.command
    expected = [python if word == "PY" else word for word in start.split()]
    assert shlex.split(command)[: len(expected)] == expected


def test_what_is_recommended_is_then_found_ok():
    generator, recommended = random.Random(0), 0
    for row in rows("gpus"):
        name = f"NVIDIA {row['family']} {generator.choice(row['models'].split(';'))}"
        machine = {"driver": f"{generator.randrange(390, 600)}.10", "python": f"3.{generator.randrange(6, 15)}"}
        if recommend := diagnosed(collect_env(name, **CPU, **machine)).recommend:
            torch = {"torch": f"{recommend.torch}+{recommend.variant}", "cuda": dotted(cuda_of_tag(recommend.variant))}
            assert diagnosed(collect_env(name, **torch, **machine)).verdict == "ok"
            recommended += 1
    assert recommended > 10


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        ('export TORCH_CUDA_ARCH_LIST="3.5"', "TORCH_CUDA_ARCH_LIST does nothing for a prebuilt torch"),
        ("CUDA runtime version: 9.2.148", "CUDA toolkit (9.2) plays no part"),
        ("shm   64M   0   64M   0% /dev/shm", "/dev/shm holds 64 MiB"),
        (
            "This DataLoader will create 8 worker processes in total. "
            "Our suggested max number of worker in current system is 2, which is smaller",
            "8 DataLoader workers share 2 allotted cores",
        ),
    ],
)
def test_notes_are_given_only_when_due(extra, words):
    assert words in diagnosis_text(diagnosed(KEPLER + extra))
    assert words not in diagnosis_text(diagnosed(KEPLER))


def test_a_job_with_few_of_the_machines_cores_is_told_and_stays_ok():
    environment = read_report(collect_env("Tesla T4") + "OMP_NUM_THREADS=32")
    diagnosis = diagnose(replace(environment, limits=Limits(cores=4, machine_cores=64)))
    assert diagnosis.verdict == "ok"
    assert "keep num_workers at 4 or below" in diagnosis.notes[0]
    assert "OMP_NUM_THREADS=32" in diagnosis.notes[1]
