import os
import pty
import sys
import textwrap

import psutil
import pytest

from relight.jobs.index import find_job
from relight.record.events.reader import read_run_state
from support.commands import RELIGHT
from support.jobs import TRAINING, WAITING, head_of, last_weights
from support.services import free_port

pytestmark = [pytest.mark.slow, pytest.mark.cold]


def test_pending_reasons_are_given_in_plain_words(jobs, project, slurm):
    project.write(WAITING)
    filling = slurm.call("sbatch", "--parsable", "--nodes=2", "--gres=gpu:2", "--output=/dev/null", "--wrap=sleep 600")
    slurm.wait_for(filling, "RUNNING")
    reasons = {
        ("--gpus=1",): "It is next in line",
        ("--gpus=2",): "Other jobs with a higher priority are ahead of it.",
        ("--time=2h",): "It can never start: it asks for 02:00:00 of time, and partition main allows 01:00:00.",
        ("--nodes=3",): "It can never start: it asks for 3 nodes, and partition main has 2.",
        ("--sbatch=--hold",): "You have put it on hold.",
    }
    waiting = {jobs.submit("--on=slurm", *options, "train.py", "go"): words for options, words in reasons.items()}
    for job, words in waiting.items():
        assert jobs.wait_for_reason(job, words)["status"] == "queued"
    table = jobs.call("status").stdout
    assert all(words in table for words in reasons.values())

    by_relight, by_hand, *_ = waiting
    jobs.call("cancel", by_relight)
    slurm.call("scancel", by_hand)
    for job in (by_relight, by_hand):
        assert jobs.wait_for_end(job, "interrupted")["reason"] == "It was cancelled."
        slurm.wait_for(job, "CANCELLED")


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ("--gpus=3", "could never start: it asks for 3 GPUs on a node, and those of partition main have at most 2."),
        ("--memory=1T", "1024.0 GiB of memory on a node, and those of partition main have at most 7.8 GiB."),
        ("--partition=gpu", "there is no partition gpu, only abrupt, main and spare."),
        ("--sbatch=--no-such-option", "sbatch says: unrecognized option '--no-such-option'"),
    ],
)
def test_a_refused_job_is_explained_and_leaves_nothing(jobs, project, slurm, option, words):
    assert words in jobs.call("submit", "--on=slurm", option, project.write(WAITING), code=2).stderr
    assert not list(project.path.glob("relight-runs/train*"))


def test_a_broken_node_is_found_before_training(jobs, project, slurm, two_gpus):
    job = jobs.submit("--on=slurm", "--gpus=1", project.write(WAITING), "go", env={"NVML_INIT": "18"})
    (incident,) = jobs.wait_for_end(job, "failed")["incidents"]
    assert (incident["cause"], incident["details"]) == ("driver-mismatch", ["That was on n1, before training began."])
    assert "waiting" not in jobs.log(job)


def test_before_the_time_limit_it_saves_requeues_and_resumes(jobs, project, slurm, uninterrupted):
    job = jobs.submit("--on=slurm", "--gpus=0", "--time=1", project.write(TRAINING))
    jobs.wait_for_reason(job, "It was requeued")
    assert project.report()["status"] == "queued"
    status = jobs.wait_for_end(job, "finished")
    log = jobs.log(job)
    assert (status["steps"], status["incidents"], status["requeues"]) == (240, [], 1)
    assert last_weights(log) == uninterrupted
    assert log.index("begins at step 0") < log.index("its time is nearly up") < log.index("resuming from step")
    assert "DUE TO TIME LIMIT" not in log


def preempt(slurm):
    """On this cluster that cancels the job, so it has to requeue itself."""
    slurm.call("sbatch", "--nodelist=n1", "--cpus-per-task=8", "--output=/dev/null", "--wrap=sleep 600")


def test_a_preempted_job_saves_and_goes_back_into_the_queue(jobs, project, slurm):
    job = jobs.submit("--on=slurm", "--partition=spare", "--sbatch=--nodelist=n1", project.write(TRAINING))
    jobs.wait_for_step(job, 2)
    preempt(slurm)
    slurm.wait_for(job, "PENDING")
    status = jobs.json(job)
    assert (status["status"], status["incidents"], status["checkpoint"]["step"]) == ("queued", [], status["steps"])


def test_under_resume_an_unmodified_script_is_requeued_and_goes_on(jobs, project, slurm, uninterrupted):
    script = TRAINING.replace("relight.Run(model=model, optimizer=optimizer)", "None").replace("run.epochs", "range")
    script = script.replace("run.batches", "").replace("run.step", "0")
    script = script.replace("sleep(crawling)", "sleep('SLURM_RESTART_COUNT' not in os.environ)")
    job = jobs.submit("--on=slurm", "--gpus=0", "--resume", project.write(script))
    jobs.wait_for_step(job, 3)
    slurm.call("scontrol", "requeue", job)
    status = jobs.wait_for_end(job, "finished")
    assert (status["steps"], status["incidents"], status["requeues"]) == (240, [], 1)
    assert (last_weights(log := jobs.log(job)), "resuming from step" in log) == (uninterrupted, True)


def test_with_no_time_of_grace_the_requeue_does_not_wait_for_the_save(jobs, project, slurm):
    slow = f"import signal; signal.signal(15, signal.SIG_IGN)\n{textwrap.dedent(WAITING)}\nraise SystemExit(1)"
    job = jobs.submit("--on=slurm", "--partition=abrupt", "--sbatch=--nodelist=n1", project.write(slow), "saved")
    jobs.wait_for_log(job, "waiting")
    preempt(slurm)
    slurm.wait_for(job, "1", "RestartCnt")
    (project.path / "saved").touch()
    slurm.wait_for(job, "PENDING")


def test_a_job_that_gets_nowhere_is_not_requeued_for_ever(jobs, project, slurm):
    job = jobs.submit("--on=slurm", "--gpus=0", project.write(WAITING), "never")
    for start in (1, 2):
        jobs.wait(job, lambda _, start=start: jobs.log(job).count("waiting") == start)
        slurm.call("scancel", "--batch", "--signal=USR1", job)
    last = jobs.wait_for_end(job, "interrupted")["incidents"][-1]
    assert (last["cause"], "2 starts in a row" in last["details"][0]) == ("time-limit", True)


def test_after_scancel_nothing_comes_back(jobs, project, slurm):
    job = jobs.submit("--on=slurm", "--gpus=0", project.write(WAITING), "never")
    jobs.wait_for_log(job, "waiting")
    slurm.call("scancel", job)
    slurm.wait_for(job, "CANCELLED")
    assert jobs.wait_for_end(job, "interrupted")["reason"] == "It was cancelled."


def test_a_job_that_is_killed_outright_has_failed_and_can_be_submitted_again(jobs, project, slurm):
    job = jobs.submit("--on=slurm", "--gpus=0", project.write(WAITING), "go")
    jobs.wait_for_log(job, "waiting")
    supervisor = psutil.Process(read_run_state(find_job(job).run).processes[0].pid)
    for process in (head_of(job), supervisor, *supervisor.children(recursive=True)):
        process.kill()
    assert jobs.wait_for_end(job, "failed")["incidents"][0]["cause"] == "killed"
    (project.path / "go").touch()
    again = jobs.submit("--on=slurm", "--gpus=0", "--dir=relight-runs/train-1", "train.py", "go")
    jobs.wait_for_end(again, "finished")
    assert (jobs.json(job)["status"], jobs.json(job)["reason"]) == (
        "failed",
        f"Job {again} has taken up its run since.",
    )


def test_a_script_without_a_run_is_saved_but_never_started_again(jobs, project, slurm):
    project.write("""
        import time, torch
        print("preamble")
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        while True:
            model(torch.ones(1)).backward(); optimizer.step(); optimizer.zero_grad(); time.sleep(0.1)
    """)
    job = jobs.submit("--on=slurm", "--gpus=0", "train.py")
    jobs.wait_for_step(job, 2)
    slurm.call("scontrol", "requeue", job)
    status = jobs.wait_for_end(job, "interrupted")
    assert status["checkpoint"]["step"] >= 2
    assert "--sbatch=--requeue" in status["incidents"][0]["details"][0]
    slurm.wait_for(job, "CANCELLED")
    assert jobs.log(job).count("preamble") == 1


def check_shells(jobs, project, job):
    for node, name in (("n2", "n2"), ("0", "n1")):
        command = [
            "sh",
            "-c",
            'echo $SLURMD_NODENAME $SLURM_JOB_ID $CUDA_VISIBLE_DEVICES "$PWD" "$1"; exit 7',
            "sh",
            ":",
        ]
        said = jobs.call("shell", job, "--node", node, "--", *command, code=7, cwd="/").stdout
        assert said == f"{name} {job} 0,1 {project.path} :\n"
    assert "it runs on n1 and n2" in jobs.call("shell", job, "--node=n3", code=2).stderr
    outer, inner = pty.openpty()
    shell = [*RELIGHT, "job", "shell", job, "--node=1"]
    process = project.start(shell, stdin=inner, stdout=inner, stderr=inner, env={"SHELL": "/bin/sh"})
    os.write(outer, b"test -t 0 && echo $SLURMD_NODENAME >seen; exit\n")
    assert (project.finish(process).returncode, (project.path / "seen").read_text()) == (0, "n2\n")


def test_two_nodes_stage_are_requeued_and_end_with_the_weights_of_an_uninterrupted_run(jobs, project, slurm, minio):
    bucket = minio.new_bucket({f"numbers/{number}": b"%d" % number for number in range(3)})
    data = ["--stage", f"s3://{bucket}/numbers", "--stage-dir", "disk-of-$SLURMD_NODENAME"]
    job = jobs.submit("--on=slurm", "--nodes=2", "--gpus=2", "--nproc=1", "--cores=2", *data, project.write(TRAINING))
    status = jobs.wait(job, lambda status: len(status["workers"]) == 2 and status["steps"] >= 2)
    assert [worker["rank"] for worker in status["workers"]] == [0, 1]
    stacks = jobs.call("stack", job).stdout
    assert stacks.count('train.py", line') >= 2
    assert "Rank 1" in stacks
    check_shells(jobs, project, job)

    slurm.call("scontrol", "requeue", job)
    saved = jobs.wait(job, lambda status: status["status"] == "queued")["checkpoint"]
    assert saved["exact"]
    assert 2 <= saved["step"] < 60
    status = jobs.wait_for_end(job, "finished")
    assert (status["steps"], status["requeues"], status["incidents"]) == (120, 1, [])
    log, of_rank = jobs.log(job), jobs.call("logs", job, "--rank=1").stdout
    assert (log.count("3 downloaded"), log.count("3 unchanged")) == (2, 2)
    assert "rank 1 begins at step 0 on n2" in of_rank
    assert f"rank 1 begins at step {saved['step']} on n2" in of_rank
    assert "rank 1 has GPUs 0,1" in of_rank
    assert "rank 0" not in of_rank

    group = {
        "RELIGHT_DATA": "disk-of-n1",
        "WORLD_SIZE": "2",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
    }
    ranks = [project.start([sys.executable, "train.py", "hurry"], env=group | {"RANK": rank}) for rank in "01"]
    uninterrupted = last_weights("".join(project.finish(each).stdout for each in ranks))
    assert len(uninterrupted) == 1
    assert last_weights(log) == uninterrupted


def test_a_failing_rank_is_named_and_not_its_echo(jobs, project, slurm, minio):
    project.write("""
        import torch
        torch.distributed.init_process_group("gloo")
        if torch.distributed.get_rank() == 1:
            raise ValueError("this shard is empty")
        torch.distributed.barrier()
    """)
    job = jobs.submit(
        "--on=slurm", "--nodes=2", "--gpus=0", "--stage", f"s3://{minio.new_bucket({'a': b'a'})}", "train.py"
    )
    first = jobs.wait_for_end(job, "failed")["incidents"][0]
    assert (first["rank"], first["line"]) == (1, project.line_of("raise"))
    assert "this shard is empty" in jobs.call("status", job).stdout
    assert jobs.log(job).count("1 downloaded") == 1  # The nodes share the folder.
    slurm.wait_for(job, "FAILED")
