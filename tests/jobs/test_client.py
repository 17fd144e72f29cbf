"""`relight.submit` and `relight.Job`, and the code that a job runs."""

import json
import subprocess
from pathlib import Path

import pytest
from IPython.core.formatters import DisplayFormatter

import relight
from relight.jobs.code import pin
from support.jobs import WAITING

KUBERNETES = {"on": "kubernetes", "image": "a", "volume": "shared:/work"}


def test_a_job_is_submitted_followed_and_cancelled(jobs, project, on):
    job = relight.submit(Path(project.write(WAITING)), "<go>", on=on.removeprefix("--on="), gpus=0, max_restarts=1)
    jobs.wait_for_log(job.id, "waiting")
    assert job.wait(timeout_s=0.1)["status"] == "running"
    assert job.logs() == job.logs(rank=0) == jobs.call("logs", job.id).stdout
    with pytest.raises(RuntimeError, match="only rank 0"):
        job.logs(rank=-1)
    shown, _ = DisplayFormatter().format(job)
    assert shown["text/plain"].startswith(f"job {job.id}: running (")
    assert shown["text/html"].startswith(f"<pre>job {job.id}: running (")
    relight.Job(job.id).cancel()
    job.cancel()
    assert job.wait() == job.status() == jobs.json(job.id)
    assert job.status()["reason"] == "It was cancelled."


def test_the_client_imports_no_torch(jobs, project):
    source = """
        import sys, relight
        job = relight.submit("-m", "json.tool", "--help", gpus=0)
        print(job.wait()["status"], "usage" in job.logs(), job, "torch" in sys.modules)
    """
    result = project.python(project.write(source, "submitting.py"))
    assert result.stdout == "finished True relight.Job('local-1') False\n", result.stderr


def test_keywords_are_the_commands_options(jobs, project, monkeypatch):
    monkeypatch.setenv("PATH", str(project.path / "absent"))
    project.write("[tool.relight]\nresume = true\ntime = '2h'", "pyproject.toml")
    options = {"on": "slurm", "gpus": "a100:2", "sbatch": ["--qos=high"], "on_divergence": "rollback", "memory": None}
    script = relight.submit(project.write(""), "--lr", 0.1, **options, dry_run=True)
    words = ["--on=slurm", "--gpus=a100:2", "--sbatch=--qos=high", "--on-divergence=rollback", "--dry-run"]
    assert script == jobs.call("submit", *words, "train.py", "--lr", "0.1").stdout
    assert "#SBATCH --gres=gpu:a100:2\n" in script
    assert script.endswith(" --resume --on-divergence=rollback --nproc=2 train.py --lr 0.1\n")
    assert "--resume" not in relight.submit("train.py", resume=False, dry_run=True)


@pytest.mark.parametrize(
    ("command", "options", "error", "words"),
    [
        ([], {}, TypeError, "needs a script"),
        ([["train.py", "-v"]], {}, TypeError, "each on its own, not list"),
        (["train.py"], {"gpu": 1}, TypeError, "no keyword 'gpu'. Is it 'gpus'?"),
        (["train.py"], {"gpus": "a100"}, ValueError, "with a type a100:2"),
        (["train.py"], {"gpus": "a100\n#SBATCH --hold:1"}, ValueError, "not a number of GPUs"),
        (["train.py"], {"gpus": True}, ValueError, "a value, not True or False"),
        (["train.py"], {"gpus": [1, 2]}, ValueError, "one value"),
        (["train.py"], {"resume": "no"}, ValueError, "takes True or False"),
        (["train.py"], {"nodes": 2}, RuntimeError, "add --on slurm or --on kubernetes"),
        (["absent.py"], {}, RuntimeError, "cannot run absent.py"),
        (["train.py"], {"on": "kubernetes"}, RuntimeError, "needs --image"),
        (["train.py"], {"on": "kubernetes", "image": "a"}, RuntimeError, "needs --volume"),
        (["train.py"], KUBERNETES, RuntimeError, "kubectl is not on the PATH"),
        (["train.py"], KUBERNETES | {"volume": "shared"}, ValueError, "absolute path"),
        (["train.py"], KUBERNETES | {"label": {"a b": "c"}}, ValueError, "not a label"),
        (["train.py"], KUBERNETES | {"partition": "a"}, RuntimeError, "--partition is not for --on kubernetes"),
        (["train.py"], KUBERNETES | {"pod_template": "absent"}, RuntimeError, "cannot read absent"),
        (["train.py"], KUBERNETES | {"pod_template": "train.py"}, RuntimeError, "not a pod's template"),
        (["train.py", "\udcff"], KUBERNETES | {"dry_run": True}, RuntimeError, "only UTF-8"),
        (["train.py"], {"pin_code": True}, RuntimeError, "git is not on the PATH"),
    ],
)
def test_a_wrong_call_names_the_cause_and_leaves_no_run(jobs, project, monkeypatch, command, options, error, words):
    monkeypatch.setenv("PATH", str(project.path / "absent"))
    project.write("")
    with pytest.raises(error) as raised:
        relight.submit(*command, **options)
    assert words in str(raised.value)
    assert not list(project.path.rglob("run.json"))


def test_a_local_job_gets_gpus_of_its_type(jobs, project, two_gpus, monkeypatch):
    monkeypatch.setenv("NVML_GPUS", "NVIDIA A100-SXM4-40GB:8.0,NVIDIA A10:8.6")
    project.write(WAITING)
    assert (
        "of type h100, and this machine has NVIDIA A100"
        in jobs.call("submit", "--gpus=h100:1", "train.py", code=2).stderr
    )
    job = jobs.submit("--gpus=a10:1", "train.py", "train.py")
    jobs.wait_for_end(job, "finished")
    assert "waiting on GPUs '1'" in jobs.log(job)


READS_LATE = """
    import json, os, sys, time
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    import helper, installed
    print(json.dumps([helper.WORD, installed.WORD, *(open(name).read() for name in ("../a.yaml", "../data/x"))]))
    open("result", "a").write("+")
    sys.exit("fail" in sys.argv)
"""


def write_project(project, word):
    project.write("data/\n*.log", ".gitignore")
    project.write(READS_LATE, "app/train.py")
    for name in ("app/helper.py", "src/installed.py"):
        project.write(f"WORD = {word!r}", name)
    for name in ("a.yaml", "data/x", "app/old.log"):
        project.write(word, name)


def git(*words):
    subprocess.run(["git", *words], check=True, capture_output=True)


def test_pinned_code_stays_as_submitted_and_other_code_is_said_to_have_changed(jobs, project):
    write_project(project, "old")
    git("init")
    git("add", "app")
    where = {
        "cwd": project.path / "app",
        "env": {"PYTHONPATH": f"{project.path}/src:{Path(relight.__file__).parents[1]}"},
    }
    words = ["--gpus=0", project.path / "app/train.py", project.path / "go"]
    pinned, plain = jobs.submit("--pin-code", "--dir=run", *words, "fail", **where), jobs.submit(*words, **where)
    assert jobs.json(plain)["warnings"] == []
    write_project(project, "new")
    assert (
        "The code has changed since submission: app/helper.py, a.yaml and src/installed.py."
        in jobs.call("status", plain).stdout
    )
    (project.path / "go").touch()
    assert jobs.wait_for_end(plain, "finished")["code"]["changed"] == ["app/helper.py", "a.yaml", "src/installed.py"]
    status = jobs.wait_for_end(pinned, "failed")
    assert (status["code"], status["warnings"]) == ({"pinned": "app/run/code", "changed": []}, [])
    assert json.loads(jobs.log(plain)) == ["new", "new", "new", "new"]
    assert json.loads(jobs.log(pinned).splitlines()[0]) == ["old", "old", "old", "new"]

    (project.path / "go").rename("went")
    (project.path / "app/result").unlink()
    again = jobs.submit("--pin-code", "--dir=run", "--gpus=0", "train.py", "../went", **where)
    jobs.wait_for_end(again, "finished")
    assert json.loads(jobs.log(again)) == ["new", "new", "new", "new"]
    assert (project.path / "app/run/code/app/result").read_text() == "++"
    assert not (project.path / "app/run/code/app/run").exists()


def test_pinning_needs_no_repository_and_refuses_what_it_cannot_copy(jobs, project, monkeypatch):
    write_project(project, "word")
    project.write("", "data/ignored.py")
    project.write("", "vendor/inner.py")
    git("init", "vendor")
    with open("weights.bin", "wb") as file:
        file.truncate(101 << 20)
    with pytest.raises(RuntimeError, match=r"at most 100.0 MiB.* weights.bin \(101.0 MiB\)"):
        relight.submit("app/helper.py", pin_code=True)
    project.write("data/\n*.bin", ".gitignore")
    with pytest.raises(RuntimeError, match=r"would not copy data/ignored\.py"):
        relight.submit("data/ignored.py", pin_code=True)
    with pytest.raises(RuntimeError, match=r"where \.\./corpus is not /"):
        relight.submit("app/helper.py", "--data=../corpus", pin_code=True)

    copy = Path(relight.submit("app/helper.py", pin_code=True, gpus=0).wait()["code"]["pinned"])
    assert {path.name for path in copy.iterdir() if path.is_symlink()} == {"data", "weights.bin"}
    assert [path.name for path in (copy / "vendor").iterdir()] == ["inner.py"]
    script = relight.submit("app/helper.py", f"--config={project.path}/a.yaml", pin_code=True, dry_run=True, dir="run")
    assert f"--config={project.path}/run/code/a.yaml" in script
    monkeypatch.setattr(pin, "_MAX_ENTRIES", 5)
    with pytest.raises(RuntimeError, match="at most 5 files"):
        relight.submit("app/helper.py", pin_code=True)
