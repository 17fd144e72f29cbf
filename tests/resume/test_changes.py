"""Which checkpoint is taken, and what is said when the script is no longer the one that saved it."""

import fcntl

import pytest

from support.commands import RELIGHT

pytestmark = pytest.mark.slow

RUN = """
import os, signal, sys, torch, relight
from torch import nn
torch.manual_seed(0)
rate, samples = float(os.environ.get("RATE", 0.1)), int(os.environ.get("SAMPLES", 16))
model, prompt = nn.Linear(2, 1), nn.Parameter(torch.ones(2))
optimizer = torch.optim.Adam([*model.parameters(), prompt], rate)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
{setup}
run = relight.Run(model=model, optimizer=optimizer)
for epoch in run.epochs(3):
    for x in run.batches(torch.utils.data.DataLoader(torch.randn(samples, 2), 2)):
        if run.step == 12 and "STOP" in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
        optimizer.zero_grad()
        (model(x * prompt).square().mean() + {extra}).backward()
        optimizer.step()
        scheduler.step()
        {in_loop}
print(prompt.tolist(), model.weight.tolist(), optimizer.param_groups[0]["lr"])
"""


def stopped_run(project, setup="", extra="0", in_loop="pass"):
    project.write(RUN.format(setup=setup, extra=extra, in_loop=in_loop))
    return project.relight("run", "--dir", "run", "train.py", "--epochs", "3", env={"STOP": ""})


def test_a_run_brings_back_a_loose_tensor_and_a_scheduler_that_it_was_not_given(project):
    stopped_run(project)
    assert project.report("run")["checkpoint"]["exact"]
    resumed = project.relight("run", "--dir", "run", "train.py", "--epochs", "3")
    assert resumed.stdout == project.python("train.py").stdout != ""
    assert len(resumed.stderr.splitlines()) == 1, resumed.stderr


def test_an_optimizer_that_a_run_was_not_given_makes_it_inexact(project):
    setup = "alpha = torch.ones((), requires_grad=True); tuner = torch.optim.Adam([alpha])"
    assert "tuner is not saved" in stopped_run(project, setup, "alpha", "tuner.step()").stderr
    assert not project.report("run")["checkpoint"]["exact"]
    assert "this resume is not exact" in project.relight("run", "--dir", "run", "train.py").stderr


def test_a_resume_says_what_has_changed(project):
    stopped_run(project)
    project.write((project.path / "train.py").read_text() + "# edited")
    said = project.relight("run", "--dir", "run", "train.py", "--epochs", "4", env={"RATE": "0.001", "SAMPLES": "32"})
    assert [line.strip() for line in said.stderr.splitlines()[1:5]] == [
        "train.py has been edited since.",
        "The arguments are --epochs 4, and were --epochs 3.",
        "The checkpoint overrides the learning rate of optimizer: the script has lr=0.001, and it had lr=0.1.",
        "relight: the data's length is 32 samples in 16 batches, and was 16 samples in 8 batches before the resume.",
    ]


def test_a_resume_names_another_script(project):
    stopped_run(project)
    project.write((project.path / "train.py").read_text(), "other.py")
    assert "The script is other.py, and was train.py." in project.relight("run", "--dir", "run", "other.py").stderr


RESTORING = """
import sys, torch, relight
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
if sys.argv[1] == "restore":
    sys.exit(print(relight.restore(model=model, optimizer=optimizer)))
for _ in range(int(sys.argv[1])):
    model(torch.ones(4)).backward()
    optimizer.step()
raise ValueError
"""


def test_restore_prefers_this_script_and_names_the_other_choices(project):
    for name, steps in (("main.py", 50), ("main.py", 7), ("debug.py", 2)):
        project.relight("run", project.write(RESTORING, name), steps)
    for result in (project.relight("run", "./main.py", "restore"), project.python("main.py", "restore")):
        assert result.stdout == "7\n"
        assert "main-1/checkpoints/50: it is older, and main.py saved it at step 50" in result.stderr
        assert "debug-1/checkpoints/2: it is newer, and debug.py saved it at step 2" in result.stderr
    result = project.python(project.write(RESTORING, "evaluate.py"), "restore")
    assert (result.stdout, "It was saved by debug.py, not by this script." in result.stderr) == ("2\n", True)


def test_of_several_starts_in_one_folder_only_one_runs(project):
    project.write("import sys; print('ran', flush=True); sys.stdin.read(); sys.exit(1)")
    project.relight("run", "--dir", "run", "train.py")
    with open(project.path / "run/.starting", "w") as gun:  # All wait for the lock, and so start at the same moment.
        fcntl.flock(gun, fcntl.LOCK_EX)
        starts = [project.start([*RELIGHT, "run", "--dir", "run", "train.py"], stdin=-1) for _ in range(4)]
    assert sorted(start.stdout.readline() for start in starts) == ["", "", "", "ran\n"]
    assert sum("is in use" in project.finish(start).stderr for start in starts) == 3
