"""`relight runs` and `relight clean`, on the folders of real runs."""

import json
import os
import random
import shutil
import subprocess
import time

import pytest

from relight.housekeeping.cleaning import carry_out, plan
from relight.record.checkpoint.manifest import Checkpoint, list_checkpoints
from relight.record.config import Program
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.start import start_run
from support.commands import CHECKOUT, RELIGHT, Project

SCRIPT = """
import os, time, torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
optimizer = torch.optim.Adam(model.parameters())
for step in range(20):
    model(torch.tensor([10 if str(step) == os.environ.get("BAD") else 1])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
print(model[1].bias.item())
"""
FIXTURES = [path.parent for path in sorted(CHECKOUT.glob("tests/fixtures/*/run.json"))]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """train-1 has finished. train-2 has failed, been resumed, and failed again."""
    project = Project(tmp_path_factory.mktemp("made"))
    output = project.relight("run", project.write(SCRIPT)).stdout
    project.relight("run", "--snapshot-every=2", "train.py", env={"BAD": "5"})
    project.relight("resume", env={"BAD": "15"})
    return project, output


@pytest.fixture
def runs(made, project):
    shutil.copytree(made[0].path, project.path, dirs_exist_ok=True)
    return project.path / "relight-runs"


def tree(path):
    return {each: each.is_file() and each.read_bytes() for each in path.rglob("*")}


def steps_in(run):
    return sorted({each.step for each in list_checkpoints(RunFolder(run))[0]})


@pytest.mark.slow
class TestOnRealRuns:
    def test_the_list_has_what_the_reports_have(self, project, runs):
        (runs / "broken").mkdir()
        (runs / "broken/run.json").write_text('{"format": 99}')
        os.utime(runs / "broken/run.json", (0, 0))
        listed = json.loads(project.relight("runs", "--json").stdout)
        assert [(each["status"], each["cause"]) for each in listed["runs"]] == [
            ("failed", "index-out-of-range"),
            ("finished", None),
            ("unreadable", None),
        ]
        for run in listed["runs"][:2]:
            report, fields = project.report(run["dir"]), ("dir", "status", "steps", "checkpoint")
            assert [run[name] for name in fields] == [report[name] for name in fields]
            assert run["bytes"] > 0
        heading, first, *_, problem = project.relight("runs").stdout.splitlines()
        assert heading.split() == ["Run", "Status", "Steps", "Cause", "Age", "Size"]
        assert first.split()[:4] == ["relight-runs/train-2", "failed", "15", "index-out-of-range"]
        assert "upgrade relight" in problem

    @pytest.mark.parametrize(
        ("options", "answer", "code"),
        [(["--dry-run", "--yes"], None, 0), ([], "n\n", 0), ([], None, 2), (["--yes", "--older-than=1h"], None, 0)],
    )
    def test_nothing_goes_unless_it_is_old_enough_and_agreed(self, project, runs, options, answer, code):
        before = tree(runs)
        assert project.relight("clean", "--all", *options, input=answer).returncode == code
        assert tree(runs) == before

    def test_an_unfinished_run_keeps_what_it_resumes_from(self, project, runs, made):
        assert min(steps_in(runs / "train-2")) <= 5
        result = project.relight("clean", input="y\n")
        assert "the whole run" in result.stdout
        assert sorted(each.name for each in runs.iterdir()) == [".gitignore", "train-2"]
        assert min(steps_in(runs / "train-2")) > 5
        resumed = project.relight("run", "--resume", "--dir", runs / "train-2", "train.py")
        assert (resumed.stdout, project.report()["resumes"][-1]["step"] > 5) == (made[1], True)

    def test_an_older_checkpoint_stays_if_the_newer_ones_are_damaged(self, project, runs):
        for checkpoint in list_checkpoints(RunFolder(runs / "train-2"))[0]:
            if checkpoint.step > 5:
                content = checkpoint.file("model").read_bytes()
                checkpoint.file("model").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
        project.relight("clean", "--yes")
        assert 0 < max(steps_in(runs / "train-2")) <= 5

    @pytest.mark.parametrize("seed", range(4))
    def test_the_users_files_stay_wherever_they_are(self, project, runs, seed):
        seeded, outside = random.Random(seed), project.path / "outside"
        shutil.copytree(runs / "train-1", outside)
        (runs / "linked").symlink_to(outside)
        folders = [runs, *(each for each in runs.rglob("*") if each.is_dir() and "linked" not in each.parts)]
        names = ("notes.txt", "best.safetensors", "7/checkpoint.json", "code/out.pt", "ranks/mine", "jobs/1/a")
        planted = [seeded.choice(folders) / name for name in names for _ in range(2)]
        for file in planted:
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text("mine")
        (link := runs / "train-2/checkpoints/99").symlink_to(outside)
        before = tree(outside)
        assert project.relight("clean", "--yes", *["--all"] * (seed % 2)).returncode == 0
        assert ({file.read_text() for file in planted}, tree(outside), link.is_symlink()) == ({"mine"}, before, True)
        left = {each for each in runs.glob("train-*/**/*") if each.is_file() and "99" not in each.parts}
        assert left <= set(planted) or not seed % 2

    def test_a_kept_checkpoint_is_read_only_once(self, runs, monkeypatch):
        agreed = plan(RunFolder(runs / "train-2"), everything=False)
        monkeypatch.setattr(Checkpoint, "verify", lambda *_: pytest.fail("it is read again"))
        size = agreed.size
        assert carry_out(agreed, everything=False) == size > 0

    def test_a_run_that_is_resumed_while_the_user_is_asked_is_left_alone(self, runs):
        agreed = plan(RunFolder(runs / "train-2"), everything=True)
        start_run(Program(name="train.py"), runs / "train-2")
        before = tree(runs)
        assert (carry_out(agreed, everything=True), tree(runs)) == (0, before)


def test_a_live_a_queued_and_a_starting_run_are_left_alone(project):
    running = project.start([*RELIGHT, "run", "sh", "-c", "echo begun; cat"], stdin=subprocess.PIPE)
    assert running.stdout.readline() == "begun\n"
    EventWriter(RunFolder.create(project.path / "relight-runs/waiting")).queued()
    RunFolder.create(project.path / "relight-runs/starting")
    before = tree(project.path)
    assert project.relight("clean", "--all", "--yes").stdout.count("it is in use") == 3
    assert tree(project.path) == before


def test_every_released_format_goes_whole_and_age_counts_from_the_last_activity(project):
    runs = project.path / "relight-runs"
    for fixture in FIXTURES:
        shutil.copytree(fixture, runs / fixture.name)
    for file in runs.rglob("*"):
        os.utime(file, (time.time() - 8 * 86400,) * 2)
    (runs / FIXTURES[0].name / "events.jsonl").touch()
    statuses = {each["dir"]: each["status"] for each in json.loads(project.relight("runs", "--json").stdout)["runs"]}
    result = project.relight("clean", "--all", "--yes", "--older-than", "1w")
    assert result.returncode == 0, result.stderr
    waiting = {name for name, status in statuses.items() if status in ("queued", "running")}
    left = {f"relight-runs/{each.name}" for each in runs.iterdir() if not (each / "code").exists()}
    assert left == {*waiting, f"relight-runs/{FIXTURES[0].name}"}, result.stdout
    assert len(left) < len(FIXTURES) / 2


@pytest.mark.parametrize("age", ["7", "", "-1d", "soon", "1y", "3 months"])
def test_an_age_needs_a_known_unit(project, age):
    result = project.relight("clean", f"--older-than={age}")
    assert (result.returncode, "as in 30m, 12h, 7d or 2w" in result.stderr) == (2, True)


def test_a_folder_without_runs(project):
    assert json.loads(project.relight("runs", "--json").stdout) == {"format": 1, "runs": []}
    assert project.relight("clean").stdout == "There is nothing to delete.\n"
    assert list(project.path.iterdir()) == []
