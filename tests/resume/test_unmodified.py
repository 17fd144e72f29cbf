"""`relight resume` leads a script that has no code for it back to where it was killed."""

import json
import random
import re
import shutil
import signal

import pytest

from support.commands import CHECKOUT
from support.shapes import HEAD, SHAPES, STEPS

pytestmark = pytest.mark.slow


def plain_output(project):
    result = project.python("train.py")
    assert result.returncode == 0, result.stderr
    log = (project.path / "log").read_text()
    (project.path / "log").unlink()
    return result.stdout, log


def killed(project, shape, at, *options, number="SIGKILL"):
    project.write(HEAD + SHAPES.get(shape, shape))
    variables = {"KILL_AT": str(at), "SIGNAL": number}
    return project.relight("run", *(options or ["--snapshot-every=4"]), "train.py", env=variables)


def edit(project, old, new):
    script = project.path / "train.py"
    assert old in script.read_text()
    script.write_text(script.read_text().replace(old, new))


@pytest.mark.parametrize("shape", SHAPES)
def test_killed_twice_it_ends_as_if_it_never_was(shape, project):
    project.write(HEAD + SHAPES[shape])
    expected, log = plain_output(project)
    moments = random.Random(shape)
    first = killed(project, shape, at := moments.choice([7, 8, 11, 12]))
    assert first.returncode == -signal.SIGKILL
    step = int(re.search(r"To resume from step (\d+): relight resume relight-runs/train-1\n$", first.stderr)[1])
    assert at - 4 <= step < at
    second = project.relight("resume", env={"KILL_AT": "8"})  # It is restarted, and has fewer steps left by then.
    assert (second.returncode, second.stdout) == (0, expected), second.stderr
    report = project.report()
    assert (report["status"], report["steps"]) == ("finished", STEPS)
    assert len(report["resumes"]) >= 2
    checks = {each["check"] for each in report["resumes"]}
    if shape == "word_language_model":  # The loss of a first update by hand is unknown.
        checks.discard(None)
    assert checks == {"same"}, second.stderr
    # Only what came after a snapshot is done again.
    lines = (project.path / "log").read_text().splitlines()
    assert list(dict.fromkeys(lines)) == log.splitlines()
    assert len(lines) <= len(log.splitlines()) + len(report["resumes"])


@pytest.mark.parametrize("shape", ["nanoGPT", "mnist", "word_language_model"])
@pytest.mark.parametrize("number", ["SIGTERM", "SIGINT"])
def test_a_signal_loses_no_step(shape, number, project):
    project.write(HEAD + SHAPES[shape])
    expected, log = plain_output(project)
    first = killed(project, shape, 9, "--snapshot-every=100", number=number)
    assert "To resume from step 9:" in first.stderr
    second = project.relight("run", "--resume", "train.py")
    assert (second.stdout, (project.path / "log").read_text()) == (expected, log), second.stderr
    assert project.report()["resumes"] == [{"step": 9, "check": None}]


def test_the_same_command_starts_restarts_and_after_its_end_starts_anew(project):
    project.write(HEAD + SHAPES["mnist"])
    expected, _ = plain_output(project)
    result = killed(project, "mnist", 11, "--resume", "--snapshot-every=4")
    assert (result.returncode, result.stdout, project.report()["restarts"]) == (0, expected, 1), result.stderr
    assert project.relight("run", "--resume", "train.py").stdout == expected
    assert (project.report()["dir"], project.report()["resumes"]) == ("relight-runs/train-2", [])


def test_after_an_error_the_mended_script_goes_on_with_its_new_constants(project):
    broken = SHAPES["nanoGPT"].replace("    tick()\n", "    assert iter_num != 10\n")
    first = killed(project, broken, 0)
    assert "as of step 10" in first.stderr
    assert "To resume from step 8:" in first.stderr
    edit(project, "    assert iter_num != 10\n", "")
    edit(project, "learning_rate, max_iters = 0.1, 17", "# Mended.\n\nlearning_rate, max_iters = 0.1, 22")
    (project.path / "log").unlink()
    second = project.relight("resume")
    assert "train.py has been edited since." in second.stderr
    assert "the resume is checked: 2 repeated steps had the same samples, learning rate and loss." in second.stderr
    assert second.stdout == project.python("train.py").stdout


def test_mended_settings_of_the_optimizer_and_the_scheduler_take_effect(project):
    killed(project, SHAPES["mnist"].replace("show(model, history)", "print(optimizer.param_groups[0]['lr'])"), 11)
    edit(project, "Adadelta(model.parameters())", "Adadelta(model.parameters(), lr=2.0, rho=0.5)")
    edit(project, "StepLR(optimizer, 1, 0.7)", "StepLR(optimizer, 1, 0.5)")
    result = project.relight("resume")
    assert "optimizer now has rho=0.5, and had 0.9." in result.stderr
    assert "optimizer now has lr=2.0, and had 1.0." in result.stderr
    assert "scheduler now has gamma=0.5, and had 0.7." in result.stderr
    assert "not exact: in step 9, the learning rate is 1.4, and was 0.7" in result.stderr
    assert float(result.stdout) == pytest.approx(2.0 * 0.7 * 0.5 * 0.5)


def test_what_cannot_be_saved_is_named_when_a_step_differs(project):
    script = SHAPES["endless"].replace("x, y = next(batches)", "x, y = next(batches); x = x.abs() ** next(noise)")
    killed(project, "noise = (number / 9 for number in range(99))\n" + script, 8)
    result = project.relight("resume")
    assert result.returncode == 0
    assert "this resume is not exact: in step 5, the loss is" in result.stderr
    assert "noise" in result.stderr.partition("what was not saved:")[2]
    assert project.report()["resumes"] == [{"step": 4, "check": "different"}]


REFUSED = {
    "another loop": ("for index, (x, y) in enumerate(loader):", "for x, y in loader:", "has no loop like `for index"),
    "another model": ("nn.Linear(8, 3)", "nn.Linear(8, 5)", "model does not fit"),
    "fewer epochs": ("range(1, 4)", "range(1, 2)", "does not come to epoch = 2"),
    "never called": ("\nmain()", "", "has ended without coming to the loop"),
    "trained elsewhere": (
        "    for epoch in",
        "    for _ in 1, 2: train(model, loader, optimizer, 0)\n    for epoch in",
        "trains without",
    ),
}


def test_a_script_that_no_longer_fits_is_refused_and_nothing_is_lost(project):
    killed(project, "mnist", 11)
    checkpoints = sorted(project.path.glob("relight-runs/*/checkpoints/*"))
    for old, new, why in REFUSED.values():
        project.write(HEAD + SHAPES["mnist"])
        edit(project, old, new)
        result = project.relight("resume")
        assert (result.returncode > 0, result.stdout) == (True, ""), result.stderr
        assert why in result.stderr
        assert "uncaught exception" not in result.stderr
        assert "relight.restore(dir='relight-runs/train-1/checkpoints/8', model=model)" in result.stderr
        assert sorted(project.path.glob("relight-runs/*/checkpoints/*")) == checkpoints
    project.write(HEAD + SHAPES["mnist"])
    assert project.relight("resume").stdout == project.python("train.py").stdout


def test_a_checkpoint_that_lacks_the_model_is_refused(project):
    killed(project, "mnist", 11)
    for path in project.path.glob("relight-runs/*/checkpoints/*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        del manifest["objects"]["model"], manifest["crc32"]
        path.write_text(json.dumps(manifest))
    result = project.relight("resume")
    assert (result.returncode > 0, result.stdout) == (True, "")
    assert "the checkpoint has no model" in result.stderr


def test_a_dict_that_another_thread_fills_does_not_spoil_a_snapshot(project):
    script = project.write("""
        import itertools, sys, threading, torch
        sys.setswitchinterval(1e-5)
        seen = {}
        def fill():
            for count in itertools.count():
                seen[str(count)] = count
                seen.pop(str(count - 40 - count % 2 * 2), None)
        threading.Thread(target=fill, daemon=True).start()
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters())
        for step in range(300):
            model(torch.ones(2)).backward()
            optimizer.step()
    """)
    result = project.relight("run", "--snapshot-every=1", script)
    assert (result.returncode, project.report()["steps"]) == (0, 300)
    assert "failed" not in result.stderr


def test_a_checkpoint_of_format_1_has_no_place(project):
    shutil.copytree(CHECKOUT / "tests/fixtures/format-1", project.path / "old")
    result = project.relight("run", "--resume", "--dir=old", project.write("print('from the start')"))
    assert (result.returncode, result.stdout) == (2, "")
    assert "lack the place in the script's loops" in result.stderr


@pytest.mark.parametrize("workers", [0, 2])
def test_loops_in_another_module_and_no_finished_sample_is_loaded(workers, project):
    shape = SHAPES["mnist"].replace("\nmain()", "").replace("shuffle=True", f"shuffle=True, num_workers={workers}")
    project.write(HEAD + shape, "library.py")
    project.write("import library\nlibrary.main()")
    expected, _ = plain_output(project)
    project.relight("run", "--snapshot-every=4", "train.py", env={"KILL_AT": "18"})
    library = project.path / "library.py"
    library.write_text(
        library.read_text().replace(
            "        return self.x[index]", "        print(file=sys.stderr, end='#')\n        return self.x[index]"
        )
    )
    result = project.relight("resume")
    assert result.stdout == expected, result.stderr
    assert result.stderr.count("#") == 2 * 4 + 24  # the two batches that are left, and the test


def test_dir_alone_starts_anew_and_mentions_resume(project):
    killed(project, "endless", 8, "--dir=run", "--snapshot-every=4")
    assert (
        "starting anew. To go on from step 4 instead, add --resume."
        in project.relight("run", "--dir=run", "train.py").stderr
    )
    assert "holds a finished run" in project.relight("resume", "run").stderr


def test_a_counter_that_the_body_assigns_is_not_trusted(project):
    killed(project, SHAPES["endless"].replace("    if step % 6", "    step = 1\n    if step % 6"), 11)
    result = project.relight("resume")
    assert (result.returncode, "`for step in range(18)` cannot be told apart" in result.stderr) == (2, True)


def test_an_earlier_stage_in_the_same_function_is_told_from_the_open_one(project):
    stages = SHAPES["folds"].partition("scores = {}")[0] + "first = fit(0.1)\nsecond = fit(0.5)\nshow(first, second)"
    killed(project, stages, 11)
    result = project.relight("resume")
    assert "resuming from step 8" in result.stderr
    assert result.stdout == project.python("train.py").stdout


def test_a_snapshot_at_the_top_of_the_loop_keeps_no_variable_alive(project):
    project.write("""
        import sys, torch, weakref
        def train():
            model = torch.nn.Linear(1, 1)
            optimizer, output = torch.optim.SGD(model.parameters()), torch.ones(1)
            for step in range(6):
                old, output = weakref.ref(output), model(torch.ones(1))
                assert old() is None or sys.version_info < (3, 11)
                output.sum().backward()
                optimizer.step()
            sys.exit(3)
        train()
    """)
    result = project.relight("run", "--snapshot-every=1", "train.py")
    assert (result.returncode, "To resume from step 6" in result.stderr) == (3, True), result.stderr


def test_ctrl_c_is_not_put_off_past_the_handler_that_would_catch_it(project):
    script = SHAPES["endless"].replace(
        "    tick()\n", "    try: tick(); tick()\n    except KeyboardInterrupt: print(step); break\n"
    )
    assert killed(project, script, 13, number="SIGINT").stdout.startswith("6\n")


@pytest.mark.parametrize("where", ["    tick()\n", "show(model)\n"], ids=["in the loop", "after it"])
def test_ctrl_c_ends_a_script_that_takes_no_more_steps(where, project):
    stall = "if step >= 6: os.kill(os.getpid(), signal.SIGINT); __import__('time').sleep(600)\n"
    result = killed(project, SHAPES["endless"].replace(where, " " * where.count(" ") + stall), 0)
    assert result.returncode == -signal.SIGINT
    assert ("Press Ctrl-C again" in result.stderr) == ("tick" in where)


def test_ctrl_c_at_a_terminal_lets_the_workers_finish_the_step(project):
    project.write(HEAD + SHAPES["timm"])
    expected, _ = plain_output(project)
    project.write(HEAD.replace("os.kill(os.getpid(),", "os.killpg(0,") + SHAPES["timm"])
    first = project.relight("run", "--snapshot-every=100", "train.py", env={"KILL_AT": "7", "SIGNAL": "SIGINT"})
    assert (first.returncode, project.report()["status"]) == (-signal.SIGINT, "interrupted"), first.stderr
    assert f"To resume from step {project.report()['steps']}:" in first.stderr
    assert project.relight("resume").stdout == expected


LOOPS_OVER_LOADERS = {
    "map": "for x, y in map(lambda batch: [batch[0] * 2, batch[1]], loader):",
    "counted on": "for number, (x, y) in zip(range(done, 99), loader):",
    "outer loop": "for x, y in loader:\n      for again in range(2):",
    "two alike": "for (x, _), (_, y) in zip(loader, other):",
    "opened before": "for number in range(6):\n        x, y = next(batches)",
    "held back": "for x, y in ahead(loader):",
    "own sampler": "for x, y in DataLoader(loader.dataset, 4, sampler=Backwards(), num_workers=loader.num_workers):",
}


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("loop", LOOPS_OVER_LOADERS)
def test_whatever_stands_between_the_loader_and_the_loop(loop, workers, project):
    script = f"""
def ahead(loader):
    batches = iter(loader)
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
class Backwards:
    def __iter__(self):
        return iter(range(23, -1, -1))
model, done = net(), 0
optimizer = torch.optim.Adam(model.parameters())
loader, other = (DataLoader(Augmented(), 4, True, num_workers={workers}) for _ in range(2))
longer = torch.utils.data.ConcatDataset([loader.dataset] * 3)
batches = iter(DataLoader(longer, 4, True, generator=torch.Generator().manual_seed(1)))
for epoch in range(3):
    {LOOPS_OVER_LOADERS[loop]}
        tick()
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        done += 1
show(model, done)
"""
    result = killed(project, script, 12, "--resume", "--snapshot-every=3")
    assert result.stdout == project.python("train.py").stdout, result.stderr
    assert project.report()["resumes"][0]["check"] == "same"


def test_a_counter_inside_a_layer_comes_back(project):
    layer = """
class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0
    def forward(self, x):
        self.calls += 1
        return x / self.calls
"""
    script = layer + SHAPES["endless"].replace("= net(),", "= nn.Sequential(net(), nn.Sequential(Annealed())),")
    result = killed(project, script, 11, "--resume", "--snapshot-every=4")
    assert result.stdout == project.python("train.py").stdout, result.stderr


def test_a_script_without_a_position_is_told_so_early_and_not_restarted(project):
    script = "import threading\n" + SHAPES["mnist"].replace("\nmain()", "\nthreading.Thread(target=main).start()")
    script = "import relight.runtime.unsaved_warning as early\nearly._PATIENCE_S = 0\n" + script
    result = killed(project, script, 11, "--resume", "--snapshot-every=4")
    assert result.stderr.count("could not go on from them: it trains in a thread of its own.") == 1
    assert "not restarting: it could only start from the beginning" in result.stderr
    assert {"what": "Resuming", "why": "it trains in a thread of its own"} in project.report()["protection"][
        "not_covered"
    ]


@pytest.mark.parametrize("shape", ["nanoGPT", "mnist"])
def test_on_an_accelerator(shape, accelerator, project):
    on_device = 'device = os.environ["DEVICE"]\n' + SHAPES[shape].replace("net()", "net().to(device)")
    on_device = on_device.replace("model(x), y", "model(x.to(device)), y.to(device)")
    project.write(HEAD + on_device.replace("data[rows], rows % 3", "data[rows].to(device), (rows % 3).to(device)"))
    expected = project.python("train.py", device=accelerator).stdout
    options = ["--resume", "--snapshot-every=4"]
    result = project.relight("run", *options, "train.py", device=accelerator, env={"KILL_AT": "12"})
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    assert project.report()["resumes"] == [{"step": 8, "check": "same"}]


def test_the_loops_of_format_1_are_entered_in_a_project_that_has_moved(project):
    shutil.copytree(CHECKOUT / "tests/fixtures/format-1-loops", project.path / "old")
    shutil.copy(CHECKOUT / "tests/fixtures/unmodified.py", project.path)
    result = project.relight("run", "--resume", "--dir=old", "unmodified.py")
    assert (result.stdout, "resuming from step 8" in result.stderr) == (f"{[2.0] * 6} True\n", True), result.stderr
