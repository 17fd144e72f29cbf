import os
import pty
import re
import select
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest

from relight.incidents.incident import Incident
from relight.record.config import Program
from relight.record.metrics import StepRow, StepWriter
from relight.record.start import start_run
from support.commands import RELIGHT, wait_until

MIB = 2**20


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    if not shutil.which("cc"):
        pytest.skip("the stand-in for NVML needs a C compiler")
    folder, source = tmp_path_factory.mktemp("nvml"), Path(__file__).with_name("nvml_use.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return {"LD_LIBRARY_PATH": str(folder)}


def cells(result, start):
    assert (result.returncode, result.stderr) == (0, "")
    (line,) = [each for each in result.stdout.splitlines() if each.startswith(start)]
    return re.split(r" {2,}", line)


def test_gpus_are_read_through_the_real_binding(project, driver):
    result = project.relight("top", env={**driver, "NVML_GPUS": "H100:9.0,Tesla K80:3.7,!15"})
    *figures, processes = cells(result, "0 ")
    assert figures == ["0", "H100", "30.0 GiB of 80.0 GiB", "97%", "61 C", "412 W"]
    own = r"\S+ \(\d+\)" if os.readlink("/proc/self/ns/pid") == "pid:[4026531836]" else r"pid \d+"  # in a container
    assert re.fullmatch(f"{own} 29.0 GiB, pid 99999999", processes)
    assert cells(result, "1 ") == ["1", "Tesla K80", "1.0 GiB of 12.0 GiB", "-", "-", "-"]
    assert "NVML: GPU is lost" in result.stdout


def test_in_a_container_a_process_is_not_named_after_one_with_the_same_id(project, driver):
    container = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if project.call([*container, "true"]).returncode:
        pytest.skip("this system lets no process have its own ids")
    result = project.call([*container, *RELIGHT, "top"], env={**driver, "NVML_GPUS": "H100:9.0"})
    assert cells(result, "0 ")[-1] == "pid 1 29.0 GiB, pid 99999999"


def test_runs_are_found_wherever_they_are_and_shown_without_a_gpu(project, driver, tmp_path_factory):
    elsewhere = start_run(Program(name="far.py"), tmp_path_factory.mktemp("far") / "run\x1b[2J")
    start_run(Program(name="over.py"), project.path / "relight-runs" / "over").ended("finished", 0)
    start_run(Program(name="new.py"), project.path / "relight-runs" / "new")
    writer = StepWriter(elsewhere.folder, 0)
    for step in range(1, 101):
        figures = {"device_allocated": step * MIB, "device_limit": 1024 * MIB, "host_process": 300 * MIB}
        writer.add(StepRow(step, time=time.time() - 600, step_s=0.25, loss=0.5, **figures))
    elsewhere.incident(Incident(cause="memory-leak", action="warned", step=40))
    result = project.relight("top", env=driver)
    writer.close()
    name = f"{elsewhere.folder.path.parent}/run?[2J"
    assert cells(result, f"{name} ")[1:] == [
        *("100", "4", "0.5", "100.0 MiB of 1.0 GiB", "+1.0 MiB/step", "300.0 MiB", "flat"),
        "no step for 10 minutes",
    ]
    assert f"{name}: memory leak at step 40" in result.stdout
    assert cells(result, "relight-runs/")[:2] == ["relight-runs/new", "0"]
    assert re.match(r"No NVIDIA GPU was found.\n\nMemory: [\d.]+ \w+ of ", result.stdout)
    assert "\x1b" not in result.stdout


def test_in_a_terminal_it_redraws_until_ctrl_c(project):
    ours, theirs = pty.openpty()
    process, seen = project.start([*RELIGHT, "top"], stdout=theirs), bytearray()

    def read():
        seen.extend(os.read(ours, 1 << 16) if select.select([ours], [], [], 0)[0] else b"")
        return seen

    wait_until(lambda: read().count(b"Memory: ") >= 2, "it has drawn twice")
    process.send_signal(signal.SIGINT)
    wait_until(lambda: read().endswith(b"\x1b[?1049l"), "it has given the screen back")
    assert project.finish(process).returncode == 0
    os.close(ours)
    os.close(theirs)
