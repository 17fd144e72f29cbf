"""A real controller that falls silent, and still carries out what it was asked meanwhile."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from relight.jobs.backends.slurm import allocation, commands
from relight.jobs.request import Resources
from relight.util.errors import CommandError
from support.commands import RELIGHT, is_gone, wait_until
from support.jobs import WAITING, head_of

pytestmark = [pytest.mark.slow, pytest.mark.cold]


def test_a_job_whose_sbatch_got_no_answer_is_found_or_kept(jobs, project, slurm):
    submit = [*RELIGHT, "job", "submit", "--on=slurm", "--gpus=0", "--sbatch=--hold", "--sbatch=--job-name=same"]
    project.write(WAITING)
    with slurm.silent():
        unconfirmed = project.call([*submit, "--dir=first", "train.py"], env=slurm.impatient())
        second = project.start([*submit, "--dir=second", "train.py"], env=slurm.impatient())
        assert "Socket timed out on send/recv operation. Looking whether" in second.stderr.readline()
    assert unconfirmed.returncode == 2
    assert unconfirmed.stderr.endswith(
        "its folder is kept. Before you submit it again, ask: relight job status first\n"
    )
    assert project.finish(second).returncode in (0, 2)  # Slurm may answer squeue before it gets to sbatch's request.

    wait_until(lambda: len(slurm.call("squeue", "-h", "-o", "%A").split()) == 2, "Slurm has both")
    assert "is in use by job" in project.call([*submit, "--dir=first", "train.py"]).stderr
    for folder in ("first", "second"):
        status = jobs.json(folder)
        assert status["status"] == "queued"
        assert slurm.call("squeue", "-h", "-j", status["job"], "-O", "StdOut:999").endswith(f"/{folder}/jobs/1/job.log")
        assert jobs.json(status["job"])["dir"] == folder


def test_a_job_stops_in_time_and_is_requeued_once_when_the_controller_is_back(jobs, project, slurm):
    job = jobs.submit("--on=slurm", "--gpus=0", project.write(WAITING), "never")
    jobs.wait_for_log(job, "waiting")
    head = head_of(job)
    with slurm.silent():
        head.send_signal(signal.SIGUSR1)
        wait_until(lambda: "its time is nearly up" in jobs.log(job), "it stops")
    slurm.wait_for(job, "1", "RestartCnt")
    wait_until(lambda: is_gone(head), "the first start has ended")
    assert "could not be requeued" not in jobs.log(job)


def test_a_requeue_that_kills_its_own_scontrol_has_not_failed(jobs, project, slurm):
    """Slurm signals all of the job's processes, and on a busy node scontrol is still one of them."""
    lingering = f'#!/bin/sh\n{shutil.which("scontrol")} "$@" || exit\n[ "$1" != requeue ] || exec sleep 600\n'
    (project.path / project.write(lingering, "bin/scontrol")).chmod(0o755)
    variables = {"PATH": f"{project.path / 'bin'}:{os.environ['PATH']}"}
    job = jobs.submit("--on=slurm", "--gpus=0", project.write(WAITING), "never", env=variables)
    jobs.wait_for_log(job, "waiting")
    (head := head_of(job)).send_signal(signal.SIGUSR1)
    slurm.wait_for(job, "1", "RestartCnt")
    wait_until(lambda: is_gone(head), "the first start has ended")
    assert "could not be requeued" not in jobs.log(job)
    assert "scontrol was ended by signal 15" in jobs.log(job)
    assert jobs.json(job)["status"] in ("queued", "running")


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_requeue_is_repeated_until_slurm_answers(slurm, monkeypatch, capfd, is_cancelled):
    job = slurm.call("sbatch", "--parsable", "--requeue", "--output=/dev/null", "--wrap=sleep 600")
    slurm.wait_for(job, "RUNNING")
    for name, value in (slurm.impatient() | {"SLURM_JOB_ID": job}).items():
        monkeypatch.setenv(name, value)
    if is_cancelled:  # The request is lost, and the user cancels the job before the next.

        def lose(command):
            slurm.call("scancel", job)
            raise commands.Unanswered("lost")

        monkeypatch.setattr(allocation, "call", lose)
        with pytest.raises(CommandError, match="cancelled meanwhile"):
            allocation.SlurmAllocation(Resources()).requeue()
    else:
        with ThreadPoolExecutor() as pool, slurm.silent():
            requeue = pool.submit(allocation.SlurmAllocation(Resources()).requeue)
            wait_until(lambda: requeue.done() or "is tried again" in capfd.readouterr().err, "a request has failed")
        requeue.result()
    assert commands.queued_jobs(job)[job].restarts == (not is_cancelled)


def test_the_time_limit_is_kept_without_an_answer(monkeypatch):
    now, answers = [0.0], ["7|RUNNING|N/A|n1|4:00|1:00:00|main|0|N/A|train-1|None|\n"]

    def call(command, timeout_s, **_):
        assert timeout_s <= 5
        if not answers:
            raise commands.Unanswered("silent")
        return answers.pop()

    monkeypatch.setattr(commands, "call", call)
    monkeypatch.setitem(os.environ, "SLURM_JOB_ID", "7")
    monkeypatch.setattr(allocation.time, "monotonic", lambda: now[0])
    own = allocation.SlurmAllocation(Resources(time_s=3600))
    assert not own.is_time_up(signalled=True)  # Slurm's signal is a minute early.
    now[0] = 61
    assert own.is_time_up(signalled=False)
