import random
import shlex
from dataclasses import replace

import pytest
from doctor.samples import WINDOWS, collect_env, diagnosed, incompatible_warning, smi

from relight.diagnose.doctor.diagnosis import diagnose
from relight.diagnose.doctor.facts import Installer, Limits
from relight.diagnose.doctor.hosts import ADVICE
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
NO_HIP_KERNEL = "RuntimeError: HIP error: invalid device function\n"
ARM = "Ubuntu 22.04 (aarch64)"
WSL = "Python platform: Linux-6.6.87.2-microsoft-standard-WSL2-x86_64-with-glibc2.34\n"
ORIN = collect_env("Orin (nvgpu)", torch="2.9.1{}", cuda="{}", driver="{}", os=ARM)


def rocm(target, available=True, **more):
    report = collect_env(torch="2.7.1+rocm6.3", cuda="N/A", driver="Could not collect", available=available, **more)
    return report.replace("configuration: ", f"configuration: AMD Radeon Graphics ({target})")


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
        "With driver 580.65.06 or newer, torch 2.16.0 (cu132) would fit",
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
    "arm": (collect_env("NVIDIA GH200", os=ARM, **CPU), "cpu-only-build", "2.14.1 cu126", "before 2.11"),
    "arm, new driver": (
        collect_env("NVIDIA GB300", os=ARM, driver="580.82.07", **CPU),
        "cpu-only-build",
        "2.16.0 cu132",
        "pip install torch==2.16.0 torchvision",
    ),
    "arm has fewer kernels": (collect_env("NVIDIA T4G", os=ARM, **NEWEST), "no-kernel-image", None, "from source"),
    "power": (collect_env("Tesla V100", os="RHEL 8 (ppc64le)", **CPU), "cpu-only-build", None, "only for Windows"),
    "jetson": (ORIN.format("+cpu", "None", "540.4.0"), "cpu-only-build", None, "JetPack"),
    "jetson, nvidia's wheel": (ORIN.format("", "12.6", "540.4.0"), "unknown", None, "do not say"),
    "jetson, a server's wheel": (ORIN.format("+cu126", "12.6", "540.4.0"), "no-kernel-image", None, "JetPack"),
    "jetson, new jetpack": (ORIN.format("+cpu", "None", "595.58"), "cpu-only-build", "2.16.0 cu132", "Jetson"),
    "wsl goes by the driver of windows": (
        collect_env("GeForce RTX 3060", driver="527.56") + WSL,
        "driver-too-old",
        "2.7.1 cu118",
        "needs driver 528.33",
    ),
    "wsl without a gpu": (collect_env(available=False) + WSL, "no-gpu-visible", None, "no NVIDIA driver inside WSL"),
    "wsl 1": ("4.4.0-22000-Microsoft\nNo CUDA GPUs are available", "no-gpu-visible", None, "--set-version"),
    "the newest supported": (
        collect_env("NVIDIA L4", torch="2.16.0+cu132", cuda="13.2", driver="580.82.07", torchvision="0.29.2"),
        "ok",
        None,
        "relight: ok",
    ),
    "unknown driver": (
        incompatible_warning("NVIDIA H100", 90, "sm_80"),
        "no-kernel-image",
        "2.14.1 cu126",
        "With driver 580.65.06 or newer, torch 2.16.0 (cu132) would fit",
    ),
    "a second torch": (
        collect_env("Tesla T4") + "AssertionError: Torch not compiled with CUDA enabled",
        "cpu-only-build",
        None,
        "sys.executable",
    ),
    "a hidden torch": (
        collect_env("Tesla T4", **CPU) + "[pip3] torch==2.6.0+cu124",
        "cpu-only-build",
        "2.14.1 cu126",
        "pip lists torch 2.6.0+cu124",
    ),
    "cuda torchvision, rocm torch": (
        rocm("gfx1100", torchvision="0.22.1+cu126"),
        "library-mismatch",
        "2.7.1 rocm6.3",
        "built for CUDA",
    ),
    "rocm fits": (rocm("gfx90a:sramecc+:xnack-"), "ok", None, "gfx90a"),
    "rocm too old": (rocm("gfx1151"), "no-kernel-image", "2.13.0 rocm7.2", "HSA_OVERRIDE_GFX_VERSION=11.0.0"),
    "rocm, old python": (rocm("gfx950", python="3.9"), "no-kernel-image", None, "With Python 3.10 to 3.14"),
    "in no rocm build": (rocm("gfx1012"), "no-kernel-image", None, "torch[device-gfx1012]"),
    "in no build of amd's": (rocm("gfx803"), "no-kernel-image", None, "PYTORCH_ROCM_ARCH=gfx803"),
    "passed off": (rocm("gfx1032") + "HSA_OVERRIDE_GFX_VERSION=10.3.0", "ok", None, "gfx1032"),
    "a cpu's own gpu": (rocm("gfx1100") + "Name: gfx1036", "ok", None, "gfx1036"),
    "a cpu's own gpu fails": (rocm("gfx1100") + "Name: gfx1036\n" + NO_HIP_KERNEL, "no-kernel-image", None, "Hide the"),
    "an extension on rocm": (rocm("gfx1100") + NO_HIP_KERNEL, "no-kernel-image", None, "another package"),
    "the report's own targets": (
        rocm("gfx1100") + "['gfx90a', 'gfx942']",
        "no-kernel-image",
        "2.13.0 rocm7.2",
        "report",
    ),
    "rocm out of reach": (rocm("gfx1100", available=False), "no-gpu-visible", None, "render"),
    "rocm on wsl": (rocm("gfx1100", available=False) + WSL, "no-gpu-visible", None, "libhsa-runtime64"),
    "cuda build, amd gpu": (
        collect_env(driver="No CUDA", available=False) + "My card is a Radeon RX 7800 XT.",
        "no-gpu-visible",
        "2.13.0 rocm7.2",
        "needs a ROCm build",
    ),
    "rocm build, nvidia gpu": (
        collect_env("Tesla T4", torch="2.7.1+rocm6.3", cuda="N/A", available=False),
        "no-gpu-visible",
        "2.14.1 cu126",
        "needs a CUDA build",
    ),
    "the extension is named": (
        collect_env("NVIDIA A40") + 'File "/env/lib/site-packages/mamba_ssm/ops.py", line 3, in f\n' + NO_KERNEL,
        "no-kernel-image",
        None,
        "comes from mamba-ssm",
    ),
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
            f"torch==2.16.0+cu132 torchvision==0.29.2+cu132 --index-url {INDEX}/cu132",
        ),
        (
            collect_env("Tesla T4", torch="2.16.0+cpu", cuda="None", driver="580.82.07"),
            "torch==2.16.0 torchvision==0.29.2 --force-reinstall",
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


@pytest.mark.parametrize(("host", "maker", "cause"), ADVICE)
def test_a_host_gets_its_own_advice_on_the_driver(host, maker, cause):
    report = rocm("gfx1100") if maker == "amd" else collect_env("NVIDIA L4")
    diagnosis = diagnose(replace(read_report(report), host=host, symptoms={cause: "Seen."}))
    assert diagnosis.findings[0].advice == ADVICE[host, maker, cause]
    assert "takes root" not in diagnosis_text(diagnosis)


@pytest.mark.parametrize("row", rows("amd-gpus"), ids=lambda row: row["target"])
def test_every_amd_gpu_is_given_a_torch(row):
    for name in [f"({row['target']})", *filter(None, row["models"].split(";"))]:
        diagnosis = diagnosed(collect_env(driver="No CUDA", **CPU) + f"AMD {name}")
        if recommend := diagnosis.recommend:
            report = rocm(row["target"]).replace("2.7.1+rocm6.3", f"{recommend.torch}+{recommend.variant}")
            assert diagnosed(report).verdict == "ok"
        else:
            assert f"torch[device-{row['target']}]" in diagnosis.advice[0]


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
