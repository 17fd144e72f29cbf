import datetime
import re
from pathlib import Path

import pytest

from relight.diagnose.wheels.amd import TARGET, relative_of
from relight.diagnose.wheels.builds import builds, pypi_build
from relight.diagnose.wheels.companions import companion_for, made_for_another_torch
from relight.diagnose.wheels.drivers import oldest_driver
from relight.diagnose.wheels.gpus import capabilities_of
from relight.diagnose.wheels.kernels import ARCHITECTURE, Support, support
from relight.diagnose.wheels.tables import DATA, dotted, numbers, rows


@pytest.mark.parametrize("table", sorted(path.stem for path in DATA.glob("*.csv")))
def test_every_row_has_its_source_and_date(table):
    for row in rows(table):
        assert None not in (*row, *row.values())
        assert row["source"]
        assert datetime.date.fromisoformat(row["date"])


@pytest.mark.parametrize("system", ["linux", "windows", "aarch64"])
def test_every_build_is_listed_once_and_can_be_judged(system):
    assert len({(build.release, build.variant) for build in builds(system)}) == len(builds(system))
    for build in builds(system):
        assert build.architectures
        assert all(map(ARCHITECTURE.fullmatch, build.architectures))
        assert oldest_driver(build.cuda, system)
        assert build.python_min <= build.python_max
        assert companion_for("torchvision", build.release) or not build.may_recommend


def test_every_rocm_build_is_listed_once_and_has_the_target_that_others_pass_for():
    assert len({(build.release, build.variant) for build in builds("rocm")}) == len(builds("rocm"))
    relatives = {relative_of(row["target"]) for row in rows("amd-gpus")} - {None}
    for build in builds("rocm"):
        assert all(re.fullmatch(TARGET, target) for target in build.architectures)
        assert relatives <= set(build.architectures)


@pytest.mark.parametrize("platform", ["linux", "aarch64"])
def test_the_tables_reach_the_newest_torch_that_the_readme_names(platform):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    newest = numbers(re.search(r"torch \d\.\d+ to (\d\.\d+)", readme)[1])
    assert pypi_build((*newest, 0), platform).may_recommend


def test_every_gpu_is_found_by_its_name():
    for row in rows("gpus"):
        for model in row["models"].split(";"):
            assert numbers(row["capability"]) in capabilities_of(f"NVIDIA {row['family']} {model}")


@pytest.mark.parametrize(
    ("name", "capabilities"),
    [
        ("Tesla K40c", "3.5"),
        ("Tesla V100S-PCIE-32GB", "7.0"),
        ("NVIDIA A10G", "8.6"),
        ("NVIDIA A100 80GB PCIe MIG 1g.10gb", "8.0"),
        ("NVIDIA RTX A1000 Laptop GPU", "8.6"),
        ("GRID T4-16Q", "7.5"),
        ("GRID RTX6000P-6Q", "7.5"),
        ("Quadro RTX 6000", "7.5"),
        ("NVIDIA RTX 6000 Ada Generation", "8.9"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "12.0"),
        ("GeForce GTX TITAN X", "5.2"),
        ("TITAN X (Pascal)", "6.1"),
        ("GeForce GTX 960M", "5.0"),
        ("GeForce GTX 960", "5.2"),
        ("rtx3090ti", "8.6"),
        ("GeForce GTX 860M", "3.0 5.0"),
        ("GeForce RTX 208...", "7.5"),
        ("NVIDIA RTX 6000...", "8.9 12.0"),
        ("Tesla P100-PCIE...", "6.0"),
        ("NVIDIA A100-SXM...", "8.0"),
        ("GeForce GTX TIT...", "3.5 5.2"),
        ("NVIDIA GeForce ...", ""),
        ("NVIDIA GeForce RTX 9090", ""),
        ("NVIDIA RTX 6000 Future Generation", ""),
    ],
)
def test_names_as_drivers_and_people_write_them(name, capabilities):
    assert " ".join(map(dotted, capabilities_of(name))) == capabilities


@pytest.mark.parametrize(
    ("architecture", "capability", "cuda", "expected"),
    [
        ("sm_37", (3, 5), (10, 1), Support.NONE),
        ("sm_60", (6, 1), (11, 8), Support.NATIVE),
        ("sm_86", (9, 0), (11, 7), Support.NONE),
        ("sm_100", (12, 0), (12, 8), Support.NONE),
        ("sm_120", (12, 1), (13, 0), Support.NATIVE),
        ("sm_100a", (10, 3), (12, 9), Support.NONE),
        ("sm_100f", (10, 3), (12, 9), Support.NATIVE),
        ("compute_90a", (10, 0), (12, 4), Support.NONE),
        ("compute_100f", (12, 0), (12, 9), Support.NONE),
        ("compute_37", (8, 6), (10, 1), Support.PTX),
        ("compute_37", (3, 5), (10, 1), Support.NONE),
        ("sm_50", (5, 3), (10, 2), Support.NONE),
        ("sm_80", (8, 7), (12, 6), Support.NONE),
        ("sm_80", (8, 7), (13, 2), Support.NATIVE),
        ("sm_87", (8, 9), (12, 6), Support.NONE),
    ],
)
def test_which_code_runs_where(architecture, capability, cuda, expected):
    assert support([architecture], capability, cuda) is expected


@pytest.mark.parametrize(
    ("cuda", "system", "driver"),
    [
        ((10, 2), "linux", "440.33"),
        ((11, 8), "linux", "450.80.02"),
        ((12, 7), "windows", "528.33"),
        ((14, 0), "linux", None),
        ((), "linux", None),
    ],
)
def test_oldest_driver(cuda, system, driver):
    assert oldest_driver(cuda, system) == driver


@pytest.mark.parametrize(
    ("package", "version", "torch", "other"),
    [
        ("torchvision", "0.16.0", "2.2.0", (2, 1)),
        ("torchvision", "0.16.0", "2.1.2", None),
        ("torchvision", "0.2.2", "1.9.0", None),
        ("torchvision", "0.29.1", "2.16.0", None),
        ("torchvision", "0.29.1", "2.13.0", (2, 14)),
        ("torchaudio", "2.11.0", "2.14.1", None),
        ("torchaudio", "2.11.0", "2.10.0", (2, 11)),
        ("torchaudio", "9.0.0", "2.10.0", None),
    ],
)
def test_which_companions_fit(package, version, torch, other):
    assert made_for_another_torch(package, numbers(version), numbers(torch)) == other
