import os
import subprocess
import sys

import pytest
import torch

from support import SITE, sim


@pytest.fixture(autouse=True)
def device():
    """The simulated device, with default settings and no fault."""
    if torch.cuda.is_available():
        pytest.skip("the simulated device would displace CUDA as this process's accelerator")
    device = sim.install()
    sim.reset()
    yield device
    sim.reset()


@pytest.fixture
def run_python(tmp_path):
    """Runs code in a new process that has only the site folder on its PYTHONPATH."""

    def run(code):
        environment = {**os.environ, "PYTHONPATH": str(SITE)}
        environment.pop("DEVICE", None)
        command = [sys.executable, "-c", code]
        return subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True, timeout=120)

    return run
