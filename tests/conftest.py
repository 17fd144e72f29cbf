import gc
import os
import signal

import pytest

from support import cuda_host, forks, sim
from support.commands import Project


@pytest.fixture(scope="session")
def accelerator_type():
    """CUDA where there is one. Autograd counts the devices at its first backward pass, so this comes before any."""
    import torch

    return "cuda" if torch.cuda.is_available() else sim.install().type


@pytest.fixture
def accelerator(accelerator_type):
    """Fails the test if it leaves the device poisoned."""
    import torch

    from support import devices

    if can_recover := accelerator_type == "sim" or cuda_host.is_loaded():
        devices.recover()
    yield accelerator_type
    try:
        torch.accelerator.synchronize()
    except RuntimeError:
        if not can_recover and "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # Every later test would fail too. xdist reports this one, and starts another worker.
        raise


@pytest.fixture(params=["cpu", pytest.param("accelerator", marks=pytest.mark.accelerator)])
def device(request, accelerator):
    return "cpu" if request.param == "cpu" else accelerator


@pytest.fixture
def protect(tmp_path, accelerator):
    """Switches the guard and the gate on in this process, until the test ends."""
    from support.protected import Protected

    started = []

    def start(policy="stop", snapshot_every=None):
        for earlier in started:
            earlier.training.close()
        started.append(Protected(tmp_path / f"run-{len(started)}", policy, snapshot_every))
        return started[-1]

    yield start
    for protected in reversed(started):
        protected.close()


@pytest.fixture
def project(tmp_path):
    """An empty folder in which to write scripts and call the command."""
    project = Project(tmp_path)
    yield project
    project.end_processes()


@pytest.fixture(autouse=True, scope="module")
def small_heap():
    """relight searches the heap for models, and the libraries of all tests together make it large."""
    gc.collect()
    gc.freeze()


def _uses_the_accelerator(item):
    """Whether the test or one of its fixtures asks for it. `protect` and `device` do so for the CPU too."""
    fixtures = item._fixtureinfo.name2fixturedefs
    askers = [item._fixtureinfo, *(each[-1] for name, each in fixtures.items() if name not in ("protect", "device"))]
    return any("accelerator" in asker.argnames for asker in askers)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if _uses_the_accelerator(item):
            item.add_marker(pytest.mark.accelerator)
        if item.get_closest_marker("stand_in") and not cuda_host.is_loaded():
            item.add_marker(pytest.mark.skip(reason="it needs the CUDA stand-in's counters, limits or second GPU"))
    # The clusters' tests wait and hardly compute, so one worker takes them first while the others keep the cores busy.
    items.sort(key=lambda item: ("test_kubernetes" not in item.nodeid, "slurm" not in item.nodeid))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Starts a slow test's processes from the fork server, those of its fixtures too."""
    if not item.get_closest_marker("slow") or item.get_closest_marker("cold") or not forks.is_possible():
        return (yield)
    with forks.forking(tuple(name for mark in item.iter_markers("preload") for name in mark.args)):
        return (yield)


def pytest_sessionfinish():
    forks.stop_servers()


def pytest_configure():
    # Tests run side by side, and sums split over threads round differently from run to run.
    os.environ["OMP_NUM_THREADS"] = "1"
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    # A shell's background job ignores Ctrl-C, and the processes that the tests interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # The same under nohup. A handler is not inherited.
        signal.signal(signal.SIGHUP, lambda *_: None)
