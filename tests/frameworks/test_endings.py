"""Scripts that a framework drives, and that are not left to finish."""

import json

import pytest

from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from support.commands import WITH_SUPPORT
from support.frameworks import PRELOADED

pytestmark = [pytest.mark.slow, pytest.mark.preload(*PRELOADED)]

SCRIPT = """
import os, signal, sys, warnings
import torch
from lightning import Callback
from support.frameworks import Net, fit_with_lightning

warnings.simplefilter("ignore")
fault, device = sys.argv[1], os.environ["DEVICE"]

class Fault(Callback):
    def on_train_epoch_end(self, trainer, _):
        print(trainer.is_last_batch)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 4 and fault == "sigterm":
            os.kill(os.getpid(), signal.SIGTERM)
        elif trainer.global_step == 4 and fault == "illegal access":
            from support.devices import fail_access
            fail_access()

def fit():
    callbacks = [Fault()]
    if "--resumable" in sys.argv:
        from relight.integrations.lightning import RelightCallback
        callbacks.append(RelightCallback())
    data = [{"x": torch.randn(4), "labels": index % 3} for index in range(32)]
    fit_with_lightning(Net(), data, device, callbacks=callbacks)

for _ in range(3 if fault == "none" else 1):
    fit()
"""


@pytest.fixture
def run(project):
    script = project.write(SCRIPT)
    options = ["--dir", "run", "--snapshot-every", "2"]
    return lambda *arguments, **more: project.relight("run", *options, script, *arguments, env=WITH_SUPPORT, **more)


def test_sigterm_is_no_finish_though_lightning_exits_with_0(project, run):
    assert run("sigterm").returncode == 0
    report = project.report("run")
    assert (report["status"], report["checkpoint"]["step"]) == ("interrupted", 5)


def test_with_the_callback_sigterm_loses_no_step_and_later_fits_stay_protected(project, run):
    assert run("sigterm", "--resumable").returncode == 143
    EventWriter(RunFolder(project.path / "run")).restarted(dropping=6)  # As after that batch had crashed twice.
    resumed = run("none", "--resumable")
    assert resumed.returncode == 0, resumed.stderr
    assert "resuming from step 5" in resumed.stderr
    assert resumed.stderr.count("only a script's first training resumes") == 1
    assert project.report("run")["steps"] == 3 * 16
    assert resumed.stdout == "True\n" * 6  # Each epoch has ended in order, the one without that batch too.


def test_an_illegal_access_is_named_though_the_teardown_fails_too(accelerator, project, run):
    assert run("illegal access", device=accelerator).returncode != 0
    report = project.report("run")
    assert (report["incidents"][0]["cause"], report["checkpoint"]["step"]) == ("illegal-memory-access", 4)


def test_a_replay_gets_its_batch_through_accelerates_loader(project):
    script = """
    import torch
    from support.frameworks import Net, fit_with_accelerate

    class Rooted(Net):
        def forward(self, x, labels):
            return super().forward(x + (x * self.layers[0].weight[0]).square().sqrt(), labels)

    fit_with_accelerate(Rooted(), [{"x": torch.randn(4) * (n != 13), "labels": 0} for n in range(32)], "cpu")
    """
    assert project.relight("run", project.write(script), env=WITH_SUPPORT).returncode == 1
    found = json.loads(project.relight("replay", "--json", env=WITH_SUPPORT).stdout)
    assert (found["op"], found["samples"]) == ("sqrt", [13])


def test_lightning_keeps_its_best_checkpoint_in_a_folder_that_is_named_anew(project):
    project.write("""
        import os, lightning, torch
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)
            def training_step(self, batch):
                if self.global_step == 6 and not os.path.exists("killed"):
                    open("killed", "w"), os.kill(os.getpid(), 9)
                self.log("score", float(self.current_epoch))
                return self.layer(batch).sum()
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters())
        best = lightning.pytorch.callbacks.ModelCheckpoint(f"out-{os.getpid()}", monitor="score")
        trainer = lightning.Trainer(max_epochs=3, callbacks=[best], logger=False, enable_progress_bar=False)
        trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(4, 1)))
        print(best.best_model_score.item(), os.path.exists(best.best_model_path))
    """)
    result = project.relight("run", "--resume", "--snapshot-every=1", "train.py")
    assert result.stdout.endswith("0.0 True\n"), result.stderr
