import os
import subprocess
from pathlib import Path

import pytest

from support.commands import Project
from support.jobs import TRAINING, Jobs, last_weights
from support.services.line import Line
from support.services.minio import Minio
from support.services.network import Network
from support.services.slurm import Slurm


def _isolate(patch, home):
    """Nothing of the user's own is read or written, and no address but loopback is ever asked."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "SLURM_", "SBATCH_", "CUDA_VISIBLE")):
            patch.delenv(name)
    variables = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": "http://127.0.0.1:9",
        "AWS_CONFIG_FILE": home / "aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": home / "aws-credentials",
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
        "KUBECONFIG": home / "no-cluster",
        "XDG_STATE_HOME": home / "state",
        "XDG_CACHE_HOME": home / "cache",
    }
    for name, value in variables.items():
        patch.setenv(name, str(value))


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    _isolate(monkeypatch, folder)
    return folder


@pytest.fixture(scope="session")
def network():
    return Network()


@pytest.fixture
def on_loopback(network):
    with network.entered():
        yield


@pytest.fixture(scope="session")
def minio_server(network, tmp_path_factory):
    folder = tmp_path_factory.mktemp("minio")
    with network.entered(), pytest.MonkeyPatch.context() as patch:
        _isolate(patch, folder)
        server = Minio(folder)
    yield server
    server.kill()


@pytest.fixture
def minio(minio_server, on_loopback, home, monkeypatch):
    for name, value in minio_server.variables.items():
        monkeypatch.setenv(name, value)
    return minio_server


@pytest.fixture
def line(minio, monkeypatch):
    """Stands between relight and MinIO."""
    line = Line(minio.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", line.url)
    yield line
    line.close()


@pytest.fixture(scope="session")
def slurm_cluster(network):
    cluster = Slurm(network)
    try:
        with network.entered():
            cluster.start()
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def slurm(slurm_cluster, on_loopback, home, monkeypatch):
    for name, value in slurm_cluster.variables.items():
        monkeypatch.setenv(name, value)
    yield slurm_cluster
    slurm_cluster.empty()


@pytest.fixture
def jobs(project, home, monkeypatch):
    monkeypatch.chdir(project.path)
    jobs = Jobs(project)
    yield jobs
    jobs.end_local_ones()


@pytest.fixture(params=["local", "slurm"])
def on(request):
    if request.param == "slurm":
        request.getfixturevalue("slurm")
    return f"--on={request.param}"


@pytest.fixture(scope="session")
def uninterrupted(tmp_path_factory):
    """The weights that TRAINING ends with, in one process."""
    project = Project(tmp_path_factory.mktemp("uninterrupted"))
    weights = last_weights(project.python(project.write(TRAINING), "hurry").stdout)
    assert weights
    return weights


@pytest.fixture(scope="session")
def nvml_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_name("nvml_with_processes.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source], check=True)
    return folder


@pytest.fixture
def two_gpus(nvml_folder, monkeypatch):
    variables = {"LD_LIBRARY_PATH": nvml_folder, "NVML_GPUS": "NVIDIA L4:8.9,NVIDIA L4:8.9", "NVML_DRIVER": "580.65.06"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
