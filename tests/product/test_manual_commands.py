"""Runs every relight command in the manual's fenced blocks, each in a tiny project that has one failed run.

A newly shown command needs nothing here, unless it names a file that `PROJECT` lacks.
"""

import contextlib
import os
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from support.commands import CHECKOUT, RELIGHT, Project
from support.jobs import WAITING, Jobs
from support.services.minio import Minio
from support.services.network import Network

pytestmark = pytest.mark.slow

JOB_ID = "4711"  # stands for a job that is running
STEPS = 6
TRAIN = f"""
    import os
    import torch

    model = torch.nn.Embedding(8, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    if "RANK" in os.environ:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    for ids in torch.utils.data.DataLoader(torch.load("data.pt")[:{STEPS}]):
        model(ids).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    if "RANK" in os.environ:
        torch.distributed.destroy_process_group()
"""
PROJECT = {
    "train.py": TRAIN,
    "package/train.py": TRAIN,
    "stages.sh": "python train.py",
    "slurm-1234.out": "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB.",
    "report.txt": """
        PyTorch version: 1.4.0
        CUDA used to build PyTorch: 10.1
        GPU models and configuration: GPU 0: Tesla K40c
        Nvidia driver version: 418.40.04
    """,
}
# What a command has to print, on either stream. One that is not listed only has to succeed.
EXPECTED = {
    "relight bundle": "report",
    "relight doctor --from": "no kernel image",
    "relight doctor": "torch",
    "relight explain --json": "gpu-out-of-memory",
    "relight explain": "out of memory",
    "relight job logs": "waiting on GPUs",
    "relight job submit --on slurm": "#SBATCH",
    "relight job submit --on kubernetes": "kind: Job",
    "relight replay": "sample 4",
    "relight report": "sample 4",
    "relight resume": "resuming from step",
    "relight run --resume": "resuming from step",
}


def shown_commands(text):
    """Return the lines that call relight, without prompt or comment. Its messages begin with `relight:`."""
    blocks = re.findall(r"(?ms)^```(\w*)\n(.*?)^```", text)
    code = "".join(block for language, block in blocks if language in ("", "sh", "bash", "console"))
    lines = [line.removeprefix("$ ").partition("  #")[0].rstrip() for line in code.replace("\\\n", "").splitlines()]
    return [line for line in lines if re.search(r"^(?![ #]|relight:)(.*[ (])?relight( |\)|$)", line)]


COMMANDS = sorted(
    {
        line
        for page in [CHECKOUT / "README.md", *CHECKOUT.glob("docs/*.md")]
        for line in shown_commands(page.read_text())
    }
    - {"relight demo"}  # tests/run/test_training.py runs it, and it is slow.
)


def write_data(project, ids):
    import torch

    torch.save(torch.tensor(ids), project.path / "data.pt")


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """The project after a run that has failed on sample 4, and a copy of it. The data has been fixed since."""
    project = Project(tmp_path_factory.mktemp("project"))
    for name, source in PROJECT.items():
        project.write(source, name)
    write_data(project, [0, 1, 2, 3, 8, 5])
    assert project.relight("run", "--snapshot-every", "2", "train.py").returncode == 1
    write_data(project, range(STEPS))
    return project.path, shutil.copytree(project.path, tmp_path_factory.mktemp("copy") / "project", symlinks=True)


@pytest.fixture
def project(original, monkeypatch):
    """A fresh copy at the path that the run has recorded. It is HOME too, so nothing of the user's is used."""
    path, copy = original
    shutil.rmtree(path)
    shutil.copytree(copy, path, symlinks=True)
    for name in list(os.environ):
        if name.startswith(("AWS_", "SLURM_", "SBATCH_", "XDG_", "KUBE")):
            monkeypatch.delenv(name)
    variables = {"HOME": path, "TMPDIR": path, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    variables |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    project = Project(path)
    yield project
    Jobs(project).end_local_ones()
    project.end_processes()


@contextlib.contextmanager
def loopback_only(line):
    """Keep URLs, clusters' clients, and torchrun's store, which listens on every address, off the machine's network.

    Other commands stay outside, since the fork server starts no process in another namespace.
    """
    if not any(word in line for word in ("://", "--dry-run", "torchrun")):
        yield
        return
    network = Network()
    if re.search(r"(?<!s3)://", line) and not network.is_private:
        pytest.skip("this system gives no private network, and the URL must not be reached")
    with network.entered():
        yield


@contextlib.contextmanager
def s3_server(line, folder, monkeypatch):
    """Serve one file under each S3 URL of a command that is no dry run."""
    urls = [] if "--dry-run" in line else re.findall(r"s3://([^/ ]+)/(\S+)", line)
    with contextlib.ExitStack() as stack:
        if urls:
            minio = Minio(folder)
            stack.callback(minio.kill)
            for name, value in minio.variables.items():
                monkeypatch.setenv(name, value)
        for bucket, prefix in urls:
            minio.client.create_bucket(Bucket=bucket)
            minio.client.put_object(Bucket=bucket, Key=f"{prefix}/part-0", Body=b"data")
        yield


def words_of(line):
    """A plain call needs no shell, and so is started by the fork server."""
    if line.startswith("relight ") and not re.search(r"[|&;<>$~*]", line):
        return [*RELIGHT, *shlex.split(line)[1:]]
    return ["bash", "-eo", "pipefail", "-c", line]


@pytest.mark.parametrize("shown", COMMANDS)
def test_a_command_of_the_manual(shown, project, tmp_path, monkeypatch):
    jobs = Jobs(project)
    line = re.sub(r"--on (slurm|kubernetes)", r"\g<0> --dry-run", shown)  # tests/jobs has the clusters.
    if JOB_ID in line:
        job_id = jobs.submit("--gpus", "0", project.write(WAITING, "waiting.py"), "never")
        jobs.wait_for_log(job_id, "waiting on GPUs")
        line = line.replace(JOB_ID, job_id)

    with loopback_only(line), s3_server(line, tmp_path, monkeypatch):
        result = project.call(words_of(line))
        output = result.stdout + result.stderr
        assert result.returncode in ((0, 1) if "relight doctor" in line else (0,)), output  # 1: no usable GPU
        assert "Traceback" not in output
        assert next((text for words, text in EXPECTED.items() if words in shown), "") in output

        if "job submit" in line and "--dry-run" not in line:
            assert jobs.wait_for_end(result.stdout.strip(), "finished")["steps"] == STEPS
        elif re.search(r"relight (run|resume)\b", line):
            report = project.report()
            assert (report["status"], report["steps"]) == ("finished", STEPS)
        elif "relight stage" in line:
            assert [each.read_bytes() for each in project.path.glob("*/part-0")] == [b"data"]


def test_commands_are_found_behind_a_prompt_a_variable_or_a_pipe_and_messages_are_not():
    lines = ["relight top", "A=1 relight run x.py", "cat log | relight explain", 'eval "$(A=1 relight)"']
    others = ["relight: NaN. Try relight replay", "  2. To go on: relight resume", "pip install .  # gets relight"]
    assert shown_commands("\n".join(["```", *lines, "$ relight demo  # shows", *others, "```"])) == [
        *lines,
        "relight demo",
    ]
