import json
import os
import subprocess
import tarfile
from pathlib import Path

import pytest

from relight.util.secrets import REMOVED
from support.commands import RELIGHT
from support.jobs import TRAINING, WAITING

ODD = [
    "a b",
    'it\'s "so"',
    "$(touch pwned)",
    "`touch pwned`",
    "one\r\n#SBATCH --hold\n",
    "",
    ":",
    "--",
    "%j\\",
    "\udcff",
]


@pytest.mark.parametrize("folder", ['it\'s "%j" #$(touch pwned)', "two\nlines\\"])
def test_names_and_arguments_reach_the_script_as_text(jobs, project, on, folder):
    source = "import json, os, sys; print(json.dumps([os.getcwd(), *sys.argv]))"
    script = project.write(source, f"{folder}/$(touch pwned) 'a'.py")
    project.write("raise SystemExit('the working directory was searched for modules')", f"{folder}/uuid.py")
    job = jobs.submit(on, "--gpus=0", "--dir", "run $(touch pwned)", Path(script).name, *ODD, cwd=project.path / folder)
    status = jobs.wait_for_end(job, "finished")
    assert json.loads(jobs.call("logs", job).stdout) == [str(project.path / folder), Path(script).name, *ODD]
    assert status["dir"] == f"{folder}/run $(touch pwned)"
    assert not list(project.path.rglob("pwned"))


def test_a_failure_is_explained_and_no_record_or_bundle_holds_a_token(jobs, project, on, home):
    project.write("""
        import os, sys
        print("logging in with", os.environ["SERVICE_TOKEN"], sys.argv[2], "and", "hf_" + "planted" * 5)
        raise PermissionError(f"{sys.argv[2]} and {os.environ['SERVICE_TOKEN']} are refused")
    """)
    for command in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=a", "-c", "user.email=a@example.org", "commit", "-m", "a"],
    ):
        subprocess.run(["git", *command], check=True, capture_output=True)
    job = jobs.submit(
        on,
        "--gpus=0",
        "train.py",
        "--api-key",
        "planted-in-an-argument",
        env={"SERVICE_TOKEN": "planted-in-a-variable"},
    )
    status = jobs.wait_for_end(job, "failed")
    assert (status["exit_code"], status["incidents"][0]["line"]) == (1, 3)
    assert status["git"] == {"commit": subprocess.getoutput("git rev-parse HEAD"), "modified": False}
    assert f"PermissionError: {REMOVED} and {REMOVED} are refused" in jobs.call("status", job).stdout

    run = project.path / status["dir"]
    (run / "checkpoints/1").mkdir(parents=True, mode=0o700)
    (run / "checkpoints").chmod(0o700)
    for path in (run, *run.rglob("*")):
        assert not path.stat().st_mode & 0o077, path
    for path in (*run.rglob("*"), *home.rglob("*")):
        assert not (path.is_file() and b"planted-in" in path.read_bytes()), path

    (run / "checkpoints/1/model.safetensors").write_text("planted weights")
    (run / "failed-batch.safetensors").write_text("planted samples")
    (run / "jobs/1/doctor-9.txt").symlink_to(run / "failed-batch.safetensors")
    name, *listing = project.relight("bundle", job).stdout.splitlines()
    with tarfile.open(name) as archive:
        members = {each.name.partition("/")[2]: archive.extractfile(each).read().decode() for each in archive}
    assert [name for name, text in members.items() if "planted" in text] == []
    assert members.pop("CONTENTS.txt").splitlines() == listing
    assert [line.split()[0] for line in listing[:-1]] == list(members)
    assert json.loads(members["report.json"])["incidents"][0]["cause"] == "exception"
    assert "logging in with" in members["jobs/1/job.log"]
    assert "torch==" in members["jobs/1/packages.txt"]
    assert "Found:" in members["jobs/1/doctor-0.txt"]
    assert not os.stat(name).st_mode & 0o077


@pytest.mark.slow
def test_status_shows_the_workers_and_cancel_saves_first(jobs, project, on):
    job = jobs.submit(on, "--gpus=0", *["--memory=3G"] * (on == "--on=slurm"), project.write(TRAINING))
    jobs.wait(job, lambda status: status["workers"] and status["workers"][0]["steps_per_s"])
    (worker,) = jobs.json(job)["workers"]
    assert 50 << 20 < worker["host_bytes"] < worker["host_limit_bytes"]
    assert on == "--on=local" or worker["host_limit_bytes"] <= 3 << 30
    assert jobs.call("status").stdout.splitlines()[1].split()[:2] == [job, "running"]
    assert "is in use by job" in jobs.call("submit", on, "--dir=relight-runs/train-1", "train.py", code=2).stderr

    said = jobs.call("cancel", job).stderr
    status = jobs.json(job)
    assert (status["status"], status["reason"], status["incidents"]) == ("interrupted", "It was cancelled.", [])
    assert (status["checkpoint"]["step"], status["checkpoint"]["exact"]) == (status["steps"], True)
    assert f"as of step {status['steps']}" in said
    assert "has ended already" in jobs.call("cancel", job).stderr
    assert "has ended" in jobs.call("shell", job, code=2).stderr


def test_logs_are_followed_to_the_end(jobs, project, on):
    job = jobs.submit(on, "--gpus=0", project.write(WAITING), "go")
    following = project.start([*RELIGHT, "job", "logs", "-f", job], cwd="/")
    assert following.stdout.readline().startswith("waiting on GPUs")
    assert 'train.py", line' in jobs.call("stack", job).stdout
    (project.path / "go").touch()
    assert (following.stdout.read(), following.wait()) == ("done\n", 0)
    assert jobs.call("logs", job, "--rank=0").stdout.endswith("\ndone\n")
    assert "only rank 0" in jobs.call("logs", job, "--rank=1", code=2).stderr


def test_a_cancelled_job_whose_training_dies_before_the_head_is_told_has_not_failed(jobs, project):
    project.write(
        "import os, pathlib\n"
        "pathlib.Path('relight-runs/train-1/jobs/1/cancelled').touch()\n"
        "os.kill(os.getppid(), 9); os.kill(os.getpid(), 9)"
    )
    jobs.wait_for_end(jobs.submit("--gpus=0", "train.py"), "interrupted")


def test_a_script_that_will_not_stop_can_be_killed(jobs, project, on):
    project.write("import signal, time; signal.signal(15, signal.SIG_IGN); print('deaf'); time.sleep(600)")
    job = jobs.submit(on, "--gpus=0", "train.py")
    jobs.wait_for_log(job, "deaf")
    jobs.call("cancel", "--force", job)
    assert project.report()["status"] == jobs.json(job)["status"] == "interrupted"
