"""The run folders and checkpoints in tests/fixtures open whole. Each script there says which of them it has made.

Their paths and host names were replaced by examples, and the files that describe a machine were left out. A fixture of
a whole project has `runs` for relight-runs, which git ignores, and its links, which are absolute, in links.json.
"""

import json
import runpy
import shutil
import tarfile

import numpy as np
import pytest
import torch
from torch import nn

import relight
from relight.jobs.backends.kubernetes.roster import PodFiles
from relight.jobs.index import find_job
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.events.reader import read_run_state
from relight.record.failed_batch import read_failed_batch
from relight.record.folder import RunFolder
from relight.record.metrics import read_steps
from relight.report.report import Report
from support import zero
from support.commands import CHECKOUT

FIXTURES = CHECKOUT / "tests/fixtures"


@pytest.fixture
def old(project, monkeypatch):
    """Copies a fixture to `run` in the working directory, with any scripts."""
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("XDG_STATE_HOME", str(project.path / ".state"))

    def copy(name, *scripts):
        for script in scripts:
            shutil.copy(FIXTURES / script, project.path)
        return RunFolder(shutil.copytree(FIXTURES / f"format-1-{name}", project.path / "run"))

    return copy


@pytest.fixture
def old_project(old, project):
    """Copies a fixture of a whole project to the working directory, with its paths and links."""

    def placed(text):
        return text.replace("/example/project", str(project.path))

    def copy(name):
        shutil.copytree(FIXTURES / f"format-1-{name}", project.path, dirs_exist_ok=True)
        (project.path / "runs").rename("relight-runs")
        for file in project.path.rglob("events.jsonl"):
            file.write_text(placed(file.read_text()))
        if (links := project.path / "links.json").exists():
            for link, target in json.loads(placed(links.read_text())).items():
                (project.path / link).parent.mkdir(exist_ok=True)
                (project.path / link).symlink_to(target)

    return copy


def found(report):
    return [(each["cause"], each["action"], each["step"]) for each in report["incidents"]]


@pytest.mark.parametrize(
    "header", sorted(FIXTURES.rglob("run.json")), ids=lambda path: str(path.parent.relative_to(FIXTURES))
)
def test_every_checkpoint_is_whole(header):
    checkpoints, damaged = list_checkpoints(RunFolder(header.parent))
    assert (len(checkpoints), damaged) == (len(list(header.parent.glob("checkpoints/*"))), [])
    for checkpoint in checkpoints:
        for name in checkpoint.entries:
            checkpoint.verify(name)


def test_a_command_with_several_trainings(old, project):
    run = old("trainings")
    report = Report.of(run).to_json()
    assert [(each["status"], each["steps"], each["checkpoint"]["step"]) for each in report["trainings"]] == [
        ("finished", 8, 8),
        ("failed", 7, 6),
        ("failed", 3, 3),
        ("finished", 8, 6),
    ]
    assert (report["steps"], report["resumes"]) == (7, [{"step": 4, "check": "same"}])  # those of the first to fail
    assert read_failed_batch(run.of_training("trainings/3")).keys == [3]
    assert [(row.step, row.learning_rate) for row in read_steps(run)] == [(step + 1, 1) for step in range(8)]
    assert relight.restore(model=(model := nn.Embedding(8, 1)), dir="run/trainings/4") == 6
    assert model.weight.flatten().tolist() == [1] * 6 + [0] * 2

    assert project.relight("bundle", "run", "-o", "all.tar.gz").returncode == 0
    with tarfile.open("all.tar.gz") as bundle:
        assert "all/trainings/3/events.jsonl" in bundle.getnames()


def test_a_run_that_has_moved_to_the_folder_that_its_script_names(old_project, project):
    old_project("moved")
    report = project.report()
    assert (report["dir"], found(report)) == ("named", [("index-out-of-range", "stopped", 2)])
    assert relight.restore(model=(model := nn.Embedding(1, 1))) == model.weight.item() == 2
    assert "nothing: it is kept in a folder of your own" in project.relight("clean", "--all", "--yes").stdout


def test_a_checkpoint_that_is_a_link_because_the_disk_was_full(old_project, project):
    old_project("full-disk")
    assert project.report()["checkpoint"]["step"] == 2
    assert relight.restore(model=(model := nn.Embedding(1, 1))) == model.weight.item() == 2


def test_a_released_place_and_a_gap(old_project, project):
    old_project("released")
    report = project.report()
    assert [(each["dir"], each["status"], each["steps"]) for each in report["trainings"]] == [("named", "failed", 2)]
    assert report["protection"]["not_covered"] == [
        {"what": "/example/bin/python3.8", "why": "it is Python 3.8, and relight needs 3.10 or newer"}
    ]


def test_the_stacks_and_the_output_of_ranks_that_hung(old, project):
    report = Report.of(old("hung")).to_json()
    assert (found(report), report["exit_code"]) == ([("hang", "stopped", 2)], 124)
    assert [(each["collective"], each["line"]) for each in report["incidents"][0]["ranks"]] == [
        ("all_reduce", 14),
        (None, 13),
    ]
    assert project.relight("bundle", "run", "-o", "all.tar.gz").returncode == 0
    with tarfile.open("all.tar.gz") as bundle:
        assert bundle.extractfile("all/ranks/1/output.log").read() == b"stuck\n"
        assert b"time.sleep(600)" in bundle.extractfile("all/ranks/1/stack.txt").read()


def test_a_restart_and_a_diagnosis(old):
    report = Report.of(old("restarted")).to_json()
    assert (report["restarts"], found(report)) == (1, [("killed", "restarted", 2), ("non-finite", "stopped", 3)])
    assert report["incidents"][1]["op"] == "sqrt"


def test_ranks_whose_writers_handed_their_snapshots_over(old):
    run = old("handed-over")
    report, run_state = Report.of(run).to_json(), read_run_state(run)
    assert (report["status"], found(report)) == ("finished", [("killed", "restarted", 2), ("killed", "restarted", 4)])
    assert ([each.rank for each in run_state.handovers], run_state.open_handovers) == ([1, 0, 1, 0], [])
    assert run_state.unwritten == (2, "the snapshot of step 2 could not be written: File exists.")
    assert relight.restore(model=(model := nn.Linear(1, 1, bias=False)), dir="run") == 4
    assert model.weight.item() == 4


def test_a_diverged_run(old):
    report = Report.of(old("diverged")).to_json()
    assert found(report) == [("divergence", "warned", 20), ("divergence", "warned", 62), ("exception", "stopped", 76)]
    assert (report["steps"], report["checkpoint"]["step"]) == (76, 60)
    assert relight.restore(model=(model := nn.Linear(1, 1, bias=False)), dir="run") == 60
    assert abs(model.weight.item()) < 1


def test_every_kind_of_value_and_a_tensor_that_no_model_has(old):
    old("values")
    expected, values = runpy.run_path(str(FIXTURES / "values.py"))["VALUES"], {"missing": print}
    optimizer = torch.optim.SGD([scale := torch.zeros(1, requires_grad=True)])
    assert relight.restore(optimizer=optimizer, values=values, dir="run") == 2
    assert (scale.item(), values.pop("missing"), values["deque"].maxlen) == (2, print, 4)
    assert {name: type(value) for name, value in values.items()} == {name: type(expected[name]) for name in expected}
    for name, value in expected.items():
        if isinstance(value, torch.Tensor | np.ndarray):
            torch.testing.assert_close(values[name], value, rtol=0, atol=0)
        else:
            assert values[name] == value


def after_momentum_steps(count):
    """The weights of partitioned.py. DeepSpeed clips its gradient, (1, 2, 3), to a norm of 1."""
    return [sum(2 - 0.5**step for step in range(count)) * each / 14**0.5 for each in (1, 2, 3)]


def test_zero_weights_are_restored_without_deepspeed(old):
    old("zero")
    assert relight.restore(model=(model := nn.Linear(3, 1, bias=False)), dir="run") == 2
    assert model.weight[0].tolist() == pytest.approx(after_momentum_steps(2))


@pytest.mark.slow
def test_a_zero_checkpoint_resumes(old, project):
    old("zero", "partitioned.py")
    result = project.relight("run", "--resume", "--dir=run", "partitioned.py", env=zero.variables())
    assert "resuming from step 2" in result.stderr, result.stderr
    assert json.loads(result.stdout.splitlines()[-1])[0] == pytest.approx(after_momentum_steps(4))


def test_a_kubernetes_job(old, project):
    old("kubernetes")
    status, job = relight.Job("run").status(), find_job("run")
    assert (status["status"], status["on"], status["job"][:12]) == ("finished", "kubernetes", "relight-run-")
    assert (status["code"]["pinned"], status["code"]["changed"][0]) == (None, "/example/project/train.py")
    assert relight.Job("run").logs() == "trained\n"
    assert (job.spec.request.pods.labels, job.read_handle().namespace) == ({"team": "vision"}, "team")
    files = PodFiles(job)
    assert [(pod.token, pod.task, pod.exit_code) for pod in files.pods()] == [
        (*files.roster().members, files.task().id, 0)
    ]


def test_a_job_with_a_link_to_its_environment_goes_without_that(old_project, project):
    old_project("requirements")
    job = find_job("relight-runs/train-1")
    (shared := job.environment.readlink()).mkdir(parents=True)
    (shared / "pyvenv.cfg").touch()
    assert job.spec.runtime.overlay == f"/example/project/{job.environment.relative_to(project.path)}"
    assert relight.Job("relight-runs/train-1").status()["status"] == "finished"
    assert project.relight("clean", "--yes").returncode == 0
    assert (job.run.path.exists(), (shared / "pyvenv.cfg").exists()) == (False, True)


def test_a_pinned_job_and_another_in_its_folder(old, project):
    run = old("pinned")
    status = relight.Job("run").status()
    assert (status["status"], status["code"]) == ("failed", {"pinned": "run/code", "changed": []})
    job = relight.submit(project.write("print('new')", "other.py"), pin_code=True, gpus=0, dir="run")
    assert (job.wait()["status"], job.logs()) == ("finished", "new\n")
    assert sorted(path.name for path in run.code.glob("*.py")) == ["other.py"]
