"""Tests that ask for CUDA by name. `make cuda-host` runs them over the stand-in, and the GPU check on a card."""

import textwrap

import pytest
import torch

collect_ignore_glob = [] if torch.cuda.is_available() else ["test_*.py"]

_PREAMBLE = """
import os, signal, sys, time
import torch
from torch import nn
from torch.utils.data import DataLoader
from support import cuda_host, devices

def once(name):
    return not os.path.exists(name) and not open(name, "x").close()

torch.manual_seed(0)
"""


@pytest.fixture(autouse=True)
def on_cuda(accelerator):
    """Marks every test here as one of the accelerator's."""


@pytest.fixture
def write(project):
    """Writes train.py, after the imports that all scripts here need."""
    return lambda source: project.write(_PREAMBLE + textwrap.dedent(source))
