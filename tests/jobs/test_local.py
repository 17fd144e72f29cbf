import os
import re
import signal
import sys
import zipfile

import psutil
import pytest

from relight.jobs.envs.python_env import Runtime
from relight.jobs.index import find_job
from support.commands import RELIGHT, is_gone, wait_until
from support.jobs import WAITING
from support.shapes import HEAD, SHAPES


def head_of(job):
    return psutil.Process(find_job(job).read_handle().process["pid"])


def test_a_job_outlives_the_terminal_and_its_own_head(jobs, project):
    login = project.start(
        ["sh", "-c", '"$@"; sleep 600', "sh", *RELIGHT, "job", "submit", project.write(WAITING), "go"]
    )
    job = login.stdout.readline().strip()
    os.killpg(login.pid, signal.SIGHUP)
    assert project.finish(login).returncode == -signal.SIGHUP  # So the job holds none of its pipes either.
    jobs.wait_for_log(job, "waiting")
    head = head_of(job)
    head.kill()
    wait_until(lambda: is_gone(head), "the head is gone")
    assert jobs.json(job)["status"] == "running"
    (project.path / "go").touch()
    jobs.wait_for_end(job, "finished")


def test_jobs_wait_for_gpus_in_their_order(jobs, project, two_gpus, monkeypatch):
    monkeypatch.setenv("NVML_BUSY_FILE", str(project.path / "busy"))
    (project.path / "busy").touch()
    # A CUDA build of torch would try a kernel on these GPUs.
    project.write("__version__ = '2.13.0+cpu'\ncuda = None\nhip = None", "cpu-build/torch/version.py")
    real = "import sys; sys.path.remove(__path__[0].removesuffix('/torch')); del sys.modules['torch']; import torch"
    project.write(real, "cpu-build/torch/__init__.py")
    monkeypatch.setenv("PYTHONPATH", str(project.path / "cpu-build"))
    project.write(WAITING)
    first = jobs.submit("train.py", "never")
    status = jobs.wait_for_log(first, "waiting on GPUs '1'")
    assert "CPU" in status["warnings"][0]
    assert jobs.call("shell", first, "--", "sh", "-c", "echo $CUDA_VISIBLE_DEVICES").stdout == "1\n"

    both = jobs.submit("--gpus=2", "--nproc=1", "train.py", "go")
    reason = f"It waits for 2 free GPUs: GPU 0 is used by process 4242 and GPU 1 is used by job {first}."
    assert jobs.wait_for_reason(both, reason)["status"] == project.report()["status"] == "queued"
    one, dropped = jobs.submit("train.py", "go"), jobs.submit("train.py", "go")
    (project.path / "busy").unlink()
    jobs.wait_for_reason(one, f"It waits for its turn, behind {both}.")
    assert "still queued" in jobs.call("shell", one, code=2).stderr
    jobs.call("cancel", dropped)
    assert jobs.json(dropped)["status"] == "interrupted"

    os.killpg(head_of(first).pid, signal.SIGKILL)
    (incident,) = jobs.wait_for_end(first, "failed")["incidents"]
    assert (incident["cause"], incident["certain"]) == ("killed", False)
    jobs.wait_for_log(both, "waiting on GPUs '0,1'")
    assert jobs.json(one)["status"] == "queued"
    (project.path / "go").touch()
    jobs.wait_for_end(one, "finished")
    assert "waiting on" not in jobs.log(dropped)
    said = jobs.call("submit", "--gpus=2", "train.py", code=2, env={"CUDA_VISIBLE_DEVICES": "1"}).stderr
    assert "could never start: it asks for 2 GPUs, and this machine has 1 under CUDA_VISIBLE_DEVICES=1" in said


@pytest.mark.slow
@pytest.mark.cold
def test_a_job_may_be_any_command(jobs, project):
    project.write("""
        import torch
        model = torch.nn.Linear(1, 2)
        for label in 0, 1, 2:
            torch.nn.functional.cross_entropy(model(torch.ones(1, 1)), torch.tensor([label])).backward()
            model.bias.data -= model.bias.grad
    """)
    project.write((project.path / "train.py").read_text().replace("0, 1, 2", "0, 1, 1, 1"), "first.py")
    job = jobs.submit("sh", "-c", 'echo "$0" && python first.py && python train.py', "$two words")
    status = jobs.wait_for_end(job, "failed")
    assert (status["incidents"][0]["cause"], status["checkpoint"]["step"]) == ("label-out-of-range", 2)
    assert "trainings/2/checkpoints/2" in jobs.call("status", job).stdout
    assert "$two words\n" in jobs.log(job)


def test_a_relight_without_torch_leaves_python_to_the_path(monkeypatch):
    monkeypatch.setenv("PATH", "/bin")
    assert Runtime().variables() == {"PATH": f"{os.path.dirname(sys.executable)}:/bin"}
    monkeypatch.setitem(sys.modules, "torch", None)
    assert Runtime().variables() == {}


def write_wheel(folder, name, version):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{name}.py", f"VERSION = {version!r}")
        about = f"{name}-{version}.dist-info"
        wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{about}/RECORD", "")


@pytest.mark.slow
@pytest.mark.cold
def test_requirements_are_built_once_on_top_of_the_submitters_environment(jobs, project, home):
    write_wheel(project.path, "iniconfig", "0.0.1")  # pytest's own is installed below.
    project.write("--no-index\n--find-links .\n-r nested.txt\n", "requirements.txt")
    project.write("iniconfig==0.0.1\npsutil\n", "nested.txt")
    project.write("import iniconfig, importlib.util; print(iniconfig.VERSION, bool(importlib.util.find_spec('torch')))")
    first, second = (jobs.call("submit", "--requirements=requirements.txt", "train.py") for _ in range(2))
    assert ("building" in first.stderr, "building" in second.stderr) == (True, False)
    for job in (first.stdout.strip(), second.stdout.strip()):
        jobs.wait_for_end(job, "finished")
        assert jobs.log(job) == "0.0.1 True\n"
        assert "iniconfig==0.0.1\n" in find_job(job).packages.read_text()
    assert project.python("-c", "import iniconfig; iniconfig.IniConfig").returncode == 0

    project.write("iniconfig==0.0.2\n", "nested.txt")
    said = jobs.call("submit", "--requirements=requirements.txt", "train.py", code=2).stderr
    assert "iniconfig==0.0.2" in said
    assert "nothing was submitted" in said
    assert len(list(home.glob("cache/relight/environments/*"))) == 1
    assert len(list(project.path.glob("relight-runs/train-*"))) == 2


@pytest.mark.parametrize("options", [[], ["--pin-code"]])
def test_resume_takes_only_an_unfinished_run_of_the_same_job(jobs, project, options):
    def folder_for(*words):
        script = jobs.call("submit", "--dry-run", "--gpus=0", *options, *words).stdout
        return re.search(r"--dir=\S*/(train-\w+)", script)[1]

    words = ["--gpus=0", *options, "--resume", project.write(WAITING), "go"]
    first = jobs.submit(*words)
    assert f"train-1 is in use by job {first}" in jobs.call("submit", *words, code=2).stderr
    jobs.call("cancel", first)
    assert folder_for("--resume", "train.py", "other") == "train-N"
    assert folder_for("--resume", "--stage=s3://data/other", "train.py", "go") == "train-N"
    assert folder_for("train.py", "go") == "train-N"
    project.write("[tool.relight.run]\nresume = true", "pyproject.toml")
    (project.path / "go").touch()
    assert jobs.wait_for_end(jobs.submit("--gpus=0", *options, "train.py", "go"), "finished")["dir"].endswith("train-1")
    assert folder_for("train.py", "go") == "train-N"


def test_a_job_goes_on_with_what_relight_run_has_left(jobs, project):
    project.relight("run", project.write("raise SystemExit(1)"))
    submitted = jobs.call("submit", "--gpus=0", "--resume", project.write(""))
    assert "goes on with this command's unfinished run" in submitted.stderr
    assert jobs.wait_for_end(submitted.stdout.strip(), "finished")["dir"].endswith("train-1")


@pytest.mark.slow
def test_a_job_with_resume_goes_on_after_a_cancel(jobs, project):
    waiting = "    while step == 9 and not os.path.exists('go'): print('waiting', flush=True); time.sleep(0.1)\n"
    project.write("import time" + HEAD + SHAPES["endless"].replace("    tick()\n", waiting))
    first = jobs.submit("--snapshot-every=2", "train.py")
    jobs.wait_for_log(first, "waiting")
    jobs.call("cancel", first)
    assert "submit the job again, with --resume --dir relight-runs/train-1" in jobs.call("status", first).stdout
    (project.path / "go").touch()
    second = jobs.submit("--resume", "train.py")
    assert jobs.wait_for_end(second, "finished")["resumes"] == [{"step": 8, "check": "same"}]
    assert project.python("train.py").stdout in jobs.log(second)
