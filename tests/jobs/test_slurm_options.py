"""What a job asks Slurm for, and the versions and set-ups of Slurm that the test cluster lacks."""

import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from relight.cli.main import main
from relight.jobs.backends.slurm import commands
from relight.jobs.backends.slurm.allocation import SlurmAllocation
from relight.jobs.backends.slurm.backend import SlurmBackend
from relight.jobs.index import find_job
from relight.jobs.job import Job, State
from relight.jobs.request import Resources

FIXTURE = Path(__file__).parents[1] / "fixtures/format-1-job"
NODES = "cpu*|64|256000|infinite|1-infinite|(null)\ngpu|64|256000|infinite|1-infinite|gpu:a100:4"


def row(state, job=4711):
    return f"{job}|{state}|N/A|n1|1:00|1:00|gpu|0|N/A|train-1|None|\n"


@pytest.fixture
def answer(project, monkeypatch):
    """Makes a command of Slurm's print a text. Each notes its call and its cluster in the file `calls`."""
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("PATH", str(project.path / "bin"))
    project.write("")

    def answer(name, text):
        script = f'#!/bin/sh\necho {name} "$SLURM_CLUSTERS" "$@" >>{project.path}/calls\necho \'{text}\''
        (project.path / project.write(script, f"bin/{name}")).chmod(0o755)

    answer("sinfo", NODES)
    answer("scontrol", "PartitionName=cpu Default=YES\nPartitionName=gpu Default=NO")
    answer("sbatch", "4711")
    return answer


def job_command(*words, env=None):
    return CliRunner().invoke(main, ["job", *words], env=env, catch_exceptions=False)


@pytest.mark.parametrize(
    ("options", "variables", "present", "absent"),
    [
        ("", {}, "", "--gres --partition --mincpus"),
        ("", {"SBATCH_PARTITION": "gpu"}, "--partition=gpu --gres=gpu:1", ""),
        ("--sbatch=--partition=gpu", {}, "--gres=gpu:1", ""),
        ("--sbatch=--part=gpu", {}, "--partition=gpu --gres=gpu:1", "--part"),
        ("--partition=cpu", {"SBATCH_PARTITION": "gpu"}, "--partition=cpu", "--gres --partition=gpu"),
        ("--gpus=2", {}, "--cpus-per-task=2 --nproc=2", ""),
        ("--gpus=2 --nproc=4", {}, "--cpus-per-task=4", ""),
        ("--nproc=2 --sbatch=--cpus-per-task=8", {}, "--cpus-per-task=8", "--cpus-per-task=2 --mincpus"),
        ("--nproc=2 --sbatch=--exclusive", {}, "--exclusive --mincpus=2", "--cpus-per-task"),
        ("--nproc=2", {"SBATCH_EXCLUSIVE": ""}, "--exclusive", "--cpus-per-task"),
        ("--nproc=2 --sbatch=--exclusive=user", {}, "--cpus-per-task=2", ""),
        ("--gpus=2 --cores=2 --sbatch=--cpus-per-gpu=6", {}, "--cpus-per-gpu=6", "--cpus-per-task"),
        ("--sbatch=--gres=gpu:a100:2", {}, "--gres=gpu:a100:2 --nproc=2", "--gres=gpu:2"),
        ("--sbatch=--gres=tmp:9G,gpu:3", {}, "--nproc=3", "--gres=gpu:3"),
        ("--gpus=2 --sbatch=--gres=tmp:9G", {}, "--gres=tmp:9G,gpu:2 --nproc=2", "--gres=gpu:2"),
        ("--gpus=2", {"SBATCH_GRES": "tmp:9G"}, "--gres=tmp:9G,gpu:2", ""),
        ("--gpus=1", {"SBATCH_GRES": "gpu:4"}, "--gres=gpu:1", "--gres=gpu:4 --nproc"),
        ("--sbatch=--gpus-per-node=a100:4", {}, "--nproc=4", "--gres"),
        ("", {"SBATCH_GPUS": "2"}, "--gpus=2 --nproc=2", "--gres"),
        ("--sbatch=--time=4", {}, "--signal=B:USR1@60", ""),
        ("--time=4 --sbatch=--time=infinite", {}, "--signal=B:USR1@180", "--time=00:04:00"),
        ("--memory=8G --sbatch=--mem-per-cpu=2G", {}, "--mem-per-cpu=2G", "--mem"),
        ("--sbatch=--wait-all-nodes=1 --sbatch=--nodelist=n1", {}, "--wait-all-nodes=1 --nodelist=n1", ""),
    ],
)
def test_sbatch_options_and_variables_shape_the_whole_job(answer, options, variables, present, absent):
    words = job_command("submit", "--on=slurm", "--dry-run", *options.split(), "train.py", env=variables).stdout.split()
    assert {"#SBATCH", *present.split()} <= set(words)
    assert not set(absent.split()) & {*words, *(word.partition("=")[0] for word in words)}


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--arr=1-2", "--array itself, or cannot follow"),
        ("--cluster=b", "--clusters itself"),
        ("--ntasks-per=2", "--ntasks-per-node itself"),
        ("--tasks-per-node=2", "--tasks-per-node itself"),
        ("--quiet", "--quiet itself"),
        ("--gpus=4", "may give the nodes unequal shares"),
        ("--partition", "needs a value"),
    ],
)
def test_an_option_that_would_derail_the_job_is_refused_in_any_spelling(answer, option, said):
    result = job_command("submit", "--on=slurm", "--nodes=2", f"--sbatch={option}", "train.py")
    assert (result.exit_code, said in result.stderr) == (2, True), result.stderr


def test_a_job_for_the_partition_in_the_variable_is_not_called_impossible(answer):
    result = job_command("submit", "--on=slurm", "--gpus=1", "train.py", env={"SBATCH_PARTITION": "gpu"})
    assert (result.stdout, "never" in result.stderr) == ("4711\n", False)


@pytest.mark.slow
@pytest.mark.cold
def test_slurm_grants_the_cores_and_gpus_that_were_meant(jobs, project, slurm):
    project.write('echo "got $SLURM_CPUS_ON_NODE $CUDA_VISIBLE_DEVICES $SLURM_OOM_KILL_STEP"', "show.sh")
    slurm.call(
        "scontrol", "create", "PartitionName=rich", "Nodes=n1,n2", "PreemptMode=OFF", "JobDefaults=DefCpuPerGPU=3"
    )
    try:
        granted = {
            "--gpus=2": "2 0,1",
            "--sbatch=--gpus-per-node=2 --sbatch=--partition=rich": "6 0,1",
            "--gpus=0 --cores=2 --sbatch=--exclusive": "8 ",
        }
        submitted = {jobs.submit("--on=slurm", *each.split(), "sh", "show.sh"): got for each, got in granted.items()}
        for job, got in submitted.items():
            jobs.wait_for_end(job, "finished")
            assert f"got {got}" in jobs.log(job)
            assert " 0\n" in jobs.log(job)
    finally:
        slurm.empty()
        slurm.call("scontrol", "delete", "PartitionName=rich")


def test_the_users_own_choice_of_oom_kill_step_stands():
    assert SlurmAllocation(Resources(sbatch=["--oom-kill-step=1"])).variables() == {}


@pytest.fixture
def job(answer, project):
    job = Job(shutil.copytree(FIXTURE, project.path / "run") / "jobs/1")
    job.write_state(State(starts=1, log_offset=0))
    return job


@pytest.mark.parametrize("ending", ["", "DUE to SIGNAL Terminated ", "DUE to SIGNAL Killed "])
def test_a_cancel_is_read_from_the_log_in_each_versions_words(answer, job, ending):
    answer("squeue", "")
    job.log.write_text(f"error: *** JOB 4711 ON n1 CANCELLED AT 2025-06-01T10:00:00 {ending}***\n")
    (status,) = SlurmBackend().statuses([job])
    assert (status.cause, status.reason) == (None, "It was cancelled.")


@pytest.mark.parametrize(
    ("states", "phase"),
    [
        (["CONFIGURING"], "waiting"),
        (["EXPEDITING"], "waiting"),
        (["PENDING", "REVOKED"], "waiting"),
        (["REVOKED", "TIMEOUT"], "over"),
        (["RUNNING", "REVOKED"], "running"),
    ],
)
def test_states_of_later_versions_and_of_a_federation(answer, job, states, phase):
    answer("squeue", "".join(map(row, states)))
    (status,) = SlurmBackend().statuses([job])
    assert status.phase == phase
    assert "--federation" in Path("calls").read_text()


@pytest.mark.parametrize(("version", "is_too_old"), [("slurm 21.08.8-2", True), ("slurm-wlm 22.05.8", False)])
def test_a_shell_warns_of_a_slurm_that_cannot_share_a_job(answer, job, capfd, version, is_too_old):
    for name, text in {"squeue": row("RUNNING"), "scontrol": "n1", "srun": version}.items():
        answer(name, text)
    SlurmBackend().on_node(job, None, terminal=False)
    assert ("before Slurm 22.05" in capfd.readouterr().err) == is_too_old


@pytest.mark.parametrize(("chosen", "cluster"), [("east,west2", "west2"), (None, "")])
def test_a_job_is_followed_on_the_cluster_that_took_it(answer, monkeypatch, chosen, cluster):
    answer("sbatch", f"4711;{cluster}".rstrip(";"))
    job_command("submit", "--on=slurm", "train.py", env={"SLURM_CLUSTERS": chosen})
    job, backend = find_job("4711"), SlurmBackend()
    assert ("unset SLURM_CLUSTERS" in job.script.read_text()) == bool(chosen)
    for name, text in {
        "squeue": f"CLUSTER: west2\n{row('RUNNING')}",
        "scontrol": "n1",
        "scancel": "",
        "srun": "",
    }.items():
        answer(name, text)
    monkeypatch.setenv("SLURM_CLUSTERS", "east")
    Path("calls").unlink()
    (status,) = backend.statuses([job])
    backend.stop(job, status, force=True)
    calls = [line.split(" ") for line in Path("calls").read_text().splitlines()]
    assert {(name, asked) for name, asked, *_ in calls} == {("squeue", cluster), ("scancel", cluster)}
    assert "west2" not in [word for _, _, *words in calls for word in words]
    shell = " ".join(backend.on_node(job, None, terminal=False))
    assert shell.startswith("env SLURM_CLUSTERS=west2 srun" if cluster else "env -u SLURM_CLUSTERS srun")


def test_a_job_that_never_reached_slurm_says_so_and_frees_its_folder(answer, monkeypatch):
    def unanswered(*_, **__):
        raise commands.Unanswered("sbatch gave no answer in 120 s")

    answer("squeue", "")
    with monkeypatch.context() as patch:
        patch.setattr("relight.jobs.backends.slurm.backend.call", unanswered)
        assert job_command("submit", "--on=slurm", "--dir=run", "train.py").exit_code == 2
    assert "Slurm has not got it." in job_command("status", "run").stdout
    assert job_command("submit", "--on=slurm", "--dir=run", "train.py").stdout == "4711\n"
