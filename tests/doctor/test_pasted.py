import html
import json
import random
import textwrap

import pytest
from doctor.samples import WINDOWS, collect_env, diagnosed, incompatible_warning, smi

from relight.diagnose.doctor.pasted.report import read_report
from relight.diagnose.doctor.pasted.text import decoded
from relight.diagnose.wheels.builds import builds
from relight.diagnose.wheels.tables import dotted, numbers, rows
from relight.incidents.causes.catalogue import CAUSES
from relight.report.doctor import diagnosis_text


@pytest.mark.parametrize(
    ("report", "gpus", "driver"),
    [
        (smi("Tesla P100-PCIE..."), ["6.0"], "535.104.05"),
        (smi("NVIDIA GeForce RTX 4070 ...", "560.94", mode="WDDM"), ["8.9"], "560.94"),
        (smi("Tesla V100-SXM2...", mode="TCC"), ["7.0"], "535.104.05"),
        (smi("NVIDIA GeForce ...") + "01:00.0 VGA: NVIDIA Corporation GA104 [GeForce RTX 3070]", ["8.6"], "535.104.05"),
        (
            smi("NVIDIA GeForce ...") + incompatible_warning("NVIDIA GeForce RTX 3060", 86, "sm_70"),
            ["8.6"],
            "535.104.05",
        ),
        (smi("Quadro K620").replace("|", " "), ["5.0"], "535.104.05"),
        (
            "| NVIDIA-SMI 352.63  Driver Version: 352.63 |\n| 0  Tesla K20m  Off | 0000:04:00.0  Off |",
            ["3.5"],
            "352.63",
        ),
        (
            "| NVIDIA-SMI 612.10  KMD Version: 612.10  CUDA UMD Version: 13.3 |\n| 0 NVIDIA B200 On |",
            ["10.0"],
            "612.10",
        ),
        ("| NVIDIA-SMI 550.54.10  Driver Version: 551.61 |\n| 0 NVIDIA T600 On |", ["7.5"], "551.61"),
        ("GPU 0: NVIDIA L4 (UUID: GPU-1a)\nGPU 1: Tesla K80 (UUID: GPU-2b)", ["8.9", "3.7"], None),
        ("Driver Version      : 470.57.02\nGPU 00000000:00:04.0\n  Product Name   : Tesla T4\n", ["7.5"], "470.57.02"),
        ("name, driver_version, compute_cap\nNVIDIA Z9, 640.12, 13.0\n", ["13.0"], "640.12"),
        ("0, NVIDIA A30, 525.85.12\n1, NVIDIA A40, 525.85.12", ["8.0", "8.6"], "525.85.12"),
        ("Found GPU1 GeForce GT 730 which is of cuda capability 3.5.", ["3.5"], None),
        ("Found GPU0 Quadro P620 which is of compute capability (CC) 6.1.", ["6.1"], None),
        ("_CudaDeviceProperties(name='Graphics Device', major=9, minor=0, total_memory=1MB)", ["9.0"], None),
        ('Device 0: "GeForce 710M"\n CUDA Capability Major/Minor version number:  2.1', ["2.1"], None),
        ("I have a Titan V with driver 450.119.03", ["7.0"], "450.119.03"),
        ("GPU 0: out of memory\nloss 512.25, step 3", [], None),
    ],
)
def test_gpus_and_driver_in_every_layout(report, gpus, driver):
    found = read_report(report)
    assert [" ".join(map(dotted, gpu.capabilities)) for gpu in found.gpus] == gpus
    assert found.driver == driver


@pytest.mark.parametrize(
    ("report", "version", "backend", "cuda"),
    [
        ("PyTorch version      : 2.9.0+cu128\nCUDA used to build PyTorch   : 12.8", "2.9.0+cu128", "cuda", "12.8"),
        ("PyTorch version: 0.4.1\nCUDA used to build PyTorch: 9.0.176", "0.4.1", "cuda", "9.0"),
        ("PyTorch version: 1.9.0\nCUDA used to build PyTorch: None", "1.9.0", "cpu", ""),
        (
            "PyTorch version: 2.3.0\nCUDA used to build PyTorch: N/A\nROCM used to build PyTorch: 6.0",
            "2.3.0",
            "rocm",
            "",
        ),
        (" - PyTorch Version (e.g., 1.0): 1.7.1+cu110.", "1.7.1+cu110", "cuda", "11.0"),
        (">>> torch.__version__\n'1.8.0'\n>>> print(torch.version.cuda)\n10.2", "1.8.0", "cuda", "10.2"),
        ("pytorch-lightning 1.5.0\ntorch      2.1.0+cpu\n", "2.1.0+cpu", "cpu", ""),
        ("Name: torch\nVersion: 2.2.1+cu118", "2.2.1+cu118", "cuda", "11.8"),
        ("pytorch   1.12.1   py3.9_cuda11.3_cudnn8.3.2_0   pytorch", "1.12.1", "cuda", "11.3"),
        ("pip install torch==2.0.0+cu118\ntorch 1.13.1", "1.13.1", None, ""),
        ("PyTorch \u7248\u672c\uff1a2.0.1+cu117", "2.0.1+cu117", "cuda", "11.7"),
    ],
)
def test_torch_however_it_is_told(report, version, backend, cuda):
    torch = read_report(report).torch
    assert (torch.version, torch.backend, dotted(torch.cuda)) == (version, backend, cuda)


def test_collect_env_without_torch_shows_none():
    assert read_report("PyTorch version: N/A\nCUDA used to build PyTorch: N/A\nIs CUDA available: N/A").torch is None


def test_the_glibc_that_an_old_python_tells_is_not_believed():
    report = collect_env(python="3.6", glibc="2.3.4", os="CentOS Linux release 7.9.2009 (Core)")
    assert read_report(report).glibc == (2, 17)


def prefixed(prefix):
    return lambda text: textwrap.indent(text, prefix)


MANGLINGS = [
    prefixed("> "),
    prefixed("    "),
    prefixed("[rank0]: "),
    prefixed("2024-05-06T07:08:09.123Z "),
    lambda text: f"Any idea?\n<details>\n\n```text\n{text}```\n</details>\nThanks!",
    lambda text: text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "\n\n"),
    lambda text: text.replace("\n", " "),
    lambda text: text.replace("\n", "\x1b[0m\n\x1b[1;33m"),
    lambda text: text.replace(" ", "\u00a0"),
    lambda text: text.replace(": ", "\uff1a "),
    lambda text: text.replace("_", "\\_"),
    lambda text: text.replace("version:", "**version:**"),
    lambda text: html.escape(text).replace("\n", "<br>"),
    lambda text: json.dumps({"body": text}),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("seed", range(10))
def test_how_a_report_is_pasted_does_not_change_what_is_read(seed):
    generator = random.Random(seed)
    for mangle in MANGLINGS:
        row, build = generator.choice(rows("gpus")), generator.choice(builds("linux"))
        name = f"NVIDIA {row['family']} {generator.choice(row['models'].split(';'))}".replace("  ", " ")
        driver, python = f"{generator.randrange(384, 620)}.{generator.randrange(10, 130)}", generator.randrange(6, 15)
        torch = f"{dotted(build.release)}+{build.variant}"
        parts = [
            collect_env(
                name, torch=torch, cuda=dotted(build.cuda), driver=driver, python=f"3.{python}", available=True
            ),
            smi(name, driver),
            incompatible_warning(name, int(row["capability"].replace(".", "")), " ".join(build.architectures)),
        ]
        report = "".join(generator.sample(parts, len(parts)))
        found = read_report(decoded(mangle(report).encode(generator.choice(ENCODINGS)), "report"))
        assert found == read_report(report)
        assert (found.driver, found.python, found.torch.version) == (driver, (3, python), torch)
        assert (found.capabilities, found.torch.architectures) == ((numbers(row["capability"]),), build.architectures)


def test_a_report_in_a_legacy_code_page():
    report = collect_env("Tesla T4")
    assert read_report(decoded(report.replace(" ", "\u00a0").encode("cp1252"), "report")) == read_report(report)


@pytest.mark.parametrize("width", range(20, 100, 7))
def test_a_warning_wrapped_in_mid_word(width):
    text = incompatible_warning("NVIDIA GeForce RTX 5080", 120, "sm_50 sm_86 sm_90").replace("\n", " ")
    found = read_report("\n".join(text[at : at + width] for at in range(0, len(text), width)))
    assert (found.capabilities, found.torch.architectures) == (((12, 0),), ("sm_50", "sm_86", "sm_90"))


@pytest.mark.parametrize("seed", range(10))
def test_any_shreds_of_reports_get_a_verdict(seed):
    generator = random.Random(seed)
    source = "".join(
        [
            collect_env("Tesla K80", "GeForce GT 730", available=False, torchvision="0.9.0+cu102"),
            collect_env("NVIDIA Z9", torch="1.4.0", cuda="None", os=WINDOWS, driver="391.35"),
            smi("GeForce GTX TIT..."),
            incompatible_warning("NVIDIA H100", 90, "sm_37 compute_37"),
            "The NVIDIA driver on your system is too old (found version 9010).\nOMP_NUM_THREADS=9\n",
            "supported by this version of PyTorch is (7.0) - (12.0)\nshm 64M 0 64M 0% /dev/shm\n",
        ]
    )
    for _ in range(60):
        starts = generator.sample(range(len(source)), generator.randrange(1, 9))
        shreds = "".join(source[start : start + generator.randrange(400)] for start in starts)
        noisy = (generator.choice("0123456789.\n") if generator.random() < 0.02 else letter for letter in shreds)
        diagnosis = diagnosed("".join(noisy))
        assert diagnosis.verdict in {*CAUSES, "ok", "unknown"}
        assert diagnosis_text(diagnosis).startswith("relight: ")
        assert diagnosis.verdict != "ok" or (diagnosis.environment.gpus and not diagnosis.recommend)
