"""Building the device, and getting it into a script that knows nothing of it."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.sim import build

UNMODIFIED_SCRIPT = """
import importlib.util, os, sys
import support.sim
importlib.util.find_spec("torch")
assert "torch" not in sys.modules

import torch
print(torch.ones(1, device=os.environ["DEVICE"]).device, "torch.utils.cpp_extension" in sys.modules)
"""

SECOND_HOOK = """
import sys

class Hook:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs))
        execute = spec.loader.exec_module

        def execute_and_report(module):
            execute(module)
            print("hook sees", module.accelerator.current_accelerator())

        spec.loader.exec_module = execute_and_report
        return spec

sys.meta_path.insert(0, Hook())
from support import sim
print(sim.install())  # the first to import torch, so sitecustomize calls it again from within
"""


@pytest.mark.slow
@pytest.mark.cold
def test_the_site_folder_installs_the_device_once_torch_is_imported(run_python):
    result = run_python(UNMODIFIED_SCRIPT)
    assert result.stdout == "sim:0 False\n", result.stderr


@pytest.mark.slow
@pytest.mark.cold
def test_the_site_folder_cooperates_with_another_import_hook(run_python):
    result = run_python(SECOND_HOOK)
    assert result.stdout == "hook sees sim\nsim:0\n", result.stderr


@pytest.fixture
def fake_compiler(tmp_path, monkeypatch):
    """Points the build at an empty folder and a PATH with no ninja. Call it to put a Python program there as g++."""
    tools = tmp_path / "my tools"
    tools.mkdir()
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("SIMDEV_BUILD", str(tmp_path / "build"))

    def write(program):
        (tools / "g++").write_text(f"#!{sys.executable}\nimport sys\n{program}\n")
        (tools / "g++").chmod(0o755)

    return write


WRITE_OUTPUT = "open(sys.argv[-1], 'w').write('whole')"


@pytest.mark.usefixtures("fake_compiler")
def test_a_missing_compiler_is_named():
    with pytest.raises(build.BuildError, match=r"needs g\+\+, which was not found: install it"):
        build.build()


def test_simultaneous_builds_compile_once(fake_compiler, tmp_path):
    log = tmp_path / "outputs"
    fake_compiler(f"{WRITE_OUTPUT}\nprint(sys.argv[-1], file=open({str(log)!r}, 'a'))")
    with ThreadPoolExecutor() as pool:
        builds = [pool.submit(build.build) for _ in range(4)]
    assert [future.result().read_text() for future in builds] == ["whole"] * 4
    assert log.read_text().count(build.LIBRARY) == 1


def test_a_build_starts_afresh_after_one_that_broke_off(fake_compiler, tmp_path):
    fake_compiler("open(sys.argv[-1], 'w').write('half')\nif '-shared' in sys.argv: sys.exit('disk full')")
    with pytest.raises(build.BuildError, match="disk full"):
        build.build()
    (folder,) = (tmp_path / "build").iterdir()
    (folder / "scratch-of-a-killed-build").mkdir()

    fake_compiler(WRITE_OUTPUT)
    assert build.build().read_text() == "whole"
    assert sorted(os.listdir(folder)) == [build.LIBRARY, "lock"]


def test_a_change_to_the_sources_builds_anew(fake_compiler, tmp_path, monkeypatch):
    fake_compiler(WRITE_OUTPUT)
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    first = build.build()
    (tmp_path / "state.h").write_text("// changed")
    assert build.build() != first
