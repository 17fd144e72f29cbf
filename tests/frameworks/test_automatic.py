"""Under `relight run`, the Trainer and Lightning get their callback without being asked, and without a trace."""

import signal

import pytest

from support.commands import WITH_SUPPORT
from support.frameworks import PRELOADED

pytestmark = [pytest.mark.slow, pytest.mark.preload(*PRELOADED)]

HEAD = """
import itertools, os, signal, sys, warnings
import torch
from support.frameworks import Net, fit_with_lightning, fit_with_trainer
warnings.simplefilter("ignore")
torch.manual_seed(0)

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 32
    def __getitem__(self, index):
        with open("loaded", "a") as file:
            file.write(".")
        return {"x": torch.randn(4), "labels": index % 3}

def tick(*_, calls=itertools.count()):
    if str(next(calls)) == os.environ.get("KILL_AT"):
        os.kill(os.getpid(), getattr(signal, os.environ.get("SIGNAL", "SIGKILL")))

def fit(net, **options):
    net.layers.register_forward_hook(tick)
    globals()[sys.argv[1]](net, Data(), "cpu", **options)
    print("weights", [each.tolist() for each in net.parameters()])
"""
either = pytest.mark.parametrize("fit", ["fit_with_trainer", "fit_with_lightning"])


def weights(result):
    return [line for line in result.stdout.splitlines() if line.startswith("weights")]


def run(project, *words, **variables):
    return project.relight("run", "--snapshot-every=4", *words, env=WITH_SUPPORT | variables)


def resume(project):
    (project.path / "loaded").write_text("")
    return project.relight("resume", env=WITH_SUPPORT)


@either
@pytest.mark.parametrize("workers", [0, 1])
def test_a_killed_run_is_resumed_on_request_and_loads_no_finished_sample(fit, workers, project):
    project.write(HEAD + f"fit(Net(), workers={workers})")
    expected = weights(project.python("train.py", fit, env=WITH_SUPPORT))
    first = run(project, "train.py", fit, KILL_AT="14")
    assert first.returncode == -signal.SIGKILL
    assert first.stderr.endswith("To resume from step 12: relight resume relight-runs/train-1\n")
    second = resume(project)
    assert weights(second) == expected, second.stderr
    assert project.report()["resumes"] == [{"step": 12, "check": "same"}]
    assert (project.path / "loaded").read_text() == "." * 4 * (16 - 12)


@either
@pytest.mark.parametrize("number", ["SIGTERM", "SIGINT"])
def test_a_signal_loses_no_step_and_keeps_the_exit_code(fit, number, project):
    project.write(HEAD + "fit(Net())")
    expected = weights(project.python("train.py", fit, env=WITH_SUPPORT))
    stopped = {"KILL_AT": "9", "SIGNAL": number}
    first = run(project, "train.py", fit, **stopped)
    assert first.returncode == project.python("train.py", fit, env=WITH_SUPPORT | stopped).returncode
    assert "To resume from step 10:" in first.stderr
    assert weights(resume(project)) == expected


@either
def test_the_second_training_goes_on_after_the_first_has_been_repeated(fit, project):
    project.write(HEAD + "fit(Net())\nfit(Net())")
    expected = weights(project.python("train.py", fit, env=WITH_SUPPORT))
    run(project, "train.py", fit, KILL_AT="26")
    result = resume(project)
    assert weights(result) == expected, result.stderr
    assert project.report()["resumes"] == [{"step": 24, "check": "same"}]


LIGHTNING = """
import lightning, torchmetrics

class Counter(lightning.Callback):
    seen = 0
    def on_train_batch_end(self, trainer, module, *_):
        self.seen += 1
        for mean, weight in zip(average.parameters(), module.parameters()):
            mean.data.lerp_(weight.data, 0.1)

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.losses, self.mean = Net(), [], torchmetrics.MeanMetric()
    def training_step(self, batch):
        tick()
        self.losses.append((loss := self.net(**batch)["loss"]).item())
        self.mean(loss.detach())
        self.log("mean", self.mean, on_epoch=True, batch_size=4)
        return loss
    def on_save_checkpoint(self, checkpoint):
        print("the script's own hook")
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

module, counter, average = Module(), Counter(), Net()
quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
trainer = lightning.Trainer(max_epochs=2, callbacks=[counter], **quiet)
trainer.fit(module, torch.utils.data.DataLoader(Data(), 4))
print(module.losses, counter.seen, average.layers[0].bias.tolist(), trainer.callback_metrics, len(trainer.callbacks))
"""


def test_a_healthy_run_is_the_same_and_leaves_nothing(project):
    plain = project.python(project.write(HEAD + LIGHTNING), env=WITH_SUPPORT)
    result = run(project, "train.py")
    assert (result.returncode, result.stdout, result.stderr) == (0, plain.stdout, plain.stderr)
    assert (project.report()["checkpoint"], project.report()["protection"]["not_covered"]) == (None, [])


def test_the_scripts_attributes_and_other_models_come_back(project):
    expected = project.python(project.write(HEAD + LIGHTNING), env=WITH_SUPPORT).stdout
    result = run(project, "--resume", "train.py", KILL_AT="11")
    assert (result.stdout, project.report()["restarts"]) == (expected, 1), result.stderr


def test_dir_alone_starts_anew_and_a_model_that_does_not_fit_is_refused(project):
    project.write(HEAD + "fit(Net())")
    run(project, "--dir=run", "train.py", "fit_with_lightning", KILL_AT="9")
    project.write(HEAD + "(net := Net()).extra = torch.nn.Linear(1, 1)\nfit(net)")
    refused = project.relight("resume", "run", env=WITH_SUPPORT)
    assert (refused.returncode, weights(refused)) == (2, []), refused.stderr
    assert "model does not fit" in refused.stderr
    assert "relight.restore(dir='run/checkpoints/8', model=model)" in refused.stderr
    anew = run(project, "--dir=run", "train.py", "fit_with_lightning")
    assert "starting anew. To go on from step 8 instead, add --resume." in anew.stderr
    assert (project.report("run")["steps"], project.report("run")["resumes"]) == (16, [])


def test_a_loop_that_the_callback_does_not_know_is_left_alone_and_named(project):
    script = LIGHTNING.replace(
        "batch):\n        tick()", "dataloader_iter):\n        tick(); batch = next(dataloader_iter)[0]"
    )
    first = run(project, project.write(HEAD + script), KILL_AT="7")
    assert "It cannot be resumed, since its training_step takes `dataloader_iter`." in first.stderr
    assert project.report()["checkpoint"]["step"] == 4


@either
def test_the_model_is_freed_after_its_training(fit, project):
    project.write(
        HEAD + "import gc, weakref\nfit(net := Net())\nleft, net = weakref.ref(net), None\ngc.collect()\nprint(left())"
    )
    plain = project.python("train.py", fit, env=WITH_SUPPORT).stdout.splitlines()[-1]
    assert run(project, "train.py", fit).stdout.splitlines()[-1] == plain == "None"
