"""Jobs that commit e7f9579 has queued, and that start only after relight has been upgraded under them.

The fixtures are the run folders as `relight job submit` left them. A local job keeps no script, so that one is what
`--dry-run` printed. The commands below are those that the same commit's processes give to the entry file.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

import relight
from support.commands import CHECKOUT

SCRIPT = "import os, sys; print('rank', os.environ.get('RANK'), 'got', sys.argv[1:])"
OPTIONS = ["--on-bad-batch=skip", "--snapshot-every=5"]


def queued(project, back_end):
    """Copy the fixture, with this machine's paths filled in. Returns the job's folder."""
    project.write(SCRIPT)
    run = shutil.copytree(CHECKOUT / f"tests/fixtures/format-1-queued-{back_end}", project.path / "run")
    paths = {"project": project.path, "bin/python": sys.executable, "relight": Path(relight.__file__).parent}
    for file in (run / "jobs/1/job.sh", run / "jobs/1/job.json"):
        for name, path in paths.items():
            file.write_text(file.read_text().replace(f"/example/{name}", str(path)))
    return run / "jobs/1"


def entry_of(job):
    runtime = json.loads((job / "job.json").read_text())["runtime"]
    return [runtime["python"], runtime["entry"]]


def test_a_local_jobs_script_runs(project):
    """Commit e7f9579 wrote it."""
    result = project.call(["sh", queued(project, "local") / "job.sh"])
    assert (result.returncode, result.stdout) == (0, "rank None got ['an argument']\n"), result.stderr
    assert project.report("run")["status"] == "finished"


@pytest.mark.slow
@pytest.mark.cold
def test_a_slurm_jobs_script_runs_on_its_two_nodes(project, slurm):
    """Commit e7f9579 wrote it."""
    job = queued(project, "slurm")
    submitted = project.call(["sbatch", job / "job.sh"])
    assert submitted.returncode == 0, submitted.stderr
    slurm.wait_until_empty()
    log = (job / "job.log").read_text()
    assert [f"rank {rank} got ['an argument']" in log for rank in range(2)] == [True, True], log
    assert project.report("run")["status"] == "finished"


def test_the_roles_answer_a_head_that_is_already_running(project):
    """Such a head still has the code of commit e7f9579, and so its role words and its orders."""
    job = queued(project, "local")
    entry = entry_of(job)
    assert json.loads(project.call([*entry, "checkup", "0"]).stdout)["incident"] is None
    assert project.call([*entry, "prepare", job]).returncode == 0
    assert json.loads((job / "node-0.json").read_text())["incident"] is None
    assert project.call([*entry, "shell", job, json.dumps(["pwd"])], cwd="/").stdout == f"{project.path}\n"

    arguments = [f"--dir={project.path}/run", *OPTIONS, "train.py", "an argument"]
    orders = {"arguments": arguments, "first_node": "127.0.0.1", "launch": "4f1589b8"}
    result = project.call([*entry, "train", job], input=json.dumps(orders) + "\n")
    assert (result.returncode, result.stdout) == (0, "rank None got ['an argument']\n"), result.stderr


@pytest.mark.slow
def test_the_hidden_options_join_two_nodes(project):
    """These are the commands that the `train` role of commit e7f9579 gives on each node."""
    command = [*entry_of(queued(project, "slurm")), "relight", "run", "--nodes=2"]
    rest = ["--master=127.0.0.1", "--launch-id=4f1589b8", f"--dir={project.path}/run", *OPTIONS, "--nproc=1"]
    nodes = [project.start([*command, f"--node={node}", *rest, "train.py", "an argument"]) for node in range(2)]
    for rank, result in enumerate(map(project.finish, nodes)):
        assert (result.returncode, result.stdout) == (0, f"rank {rank} got ['an argument']\n"), result.stderr
