"""Checkpoints that commit e7f9579 wrote. They hold the type tags of private classes, which are part of the format."""

import json
import shutil

import pytest

from support.commands import CHECKOUT
from support.frameworks import PRELOADED
from support.kernel import Kernel

pytestmark = pytest.mark.slow

FIXTURES = CHECKOUT / "tests/fixtures"


@pytest.mark.preload(*PRELOADED)
@pytest.mark.parametrize("framework", ["trainer", "lightning"])
def test_a_callbacks_checkpoint_resumes(framework, project):
    """Commit e7f9579 wrote it in the middle of the first epoch, at step 3 of 12."""
    shutil.copytree(FIXTURES / f"format-1-{framework}", project.path / "old")
    result = project.relight("run", "--dir", "old", FIXTURES / "with_callback.py", framework)
    assert result.stdout == "9 of 12 steps: [2.0, 2.0, 2.0, 2.0, 2.0, 2.0]\n", result.stderr
    assert "resuming from step 3" in result.stderr
    assert "not exact" not in result.stderr
    assert [project.report("old")[name] for name in ("status", "steps")] == ["finished", 12]


def test_weights_salvaged_from_a_variable_are_restored_and_still_saved_alike(tmp_path):
    """Commit e7f9579 wrote the checkpoint after these same cells, and printed that call of `relight.restore`."""
    checkpoint = "relight-runs/notebook-1/checkpoints/0"
    shutil.copytree(FIXTURES / "format-1-salvage", tmp_path / "relight-runs/notebook-1")
    kernel = Kernel(tmp_path, "sim")
    try:
        kernel.run("import relight, torch\nmodel = torch.nn.Linear(2, 1).to('sim')")
        kernel.run(f'relight.restore(model=model, dir="{checkpoint}")')
        assert kernel.value("[each.tolist() for each in model.parameters()]") == [[[1, 2]], [3]]

        kernel.run("best = {'weight': torch.tensor([[1.0, 2.0]]), 'bias': torch.tensor([3.0])}")
        kernel.attempt("from support import sim\nsim.inject(700)\ntorch.ones(1, device='sim').item()")
        said = kernel.run("%load_ext relight").stderr
    finally:
        kernel.close()
    again = checkpoint.replace("notebook-1", "notebook-2")
    assert f'relight.restore(model=model, dir="{again}")' in said
    old, new = (json.loads((tmp_path / each / "checkpoint.json").read_text()) for each in (checkpoint, again))
    assert old["objects"]["model"]["type"] == "state_dict"
    assert old["objects"]["model"].items() <= new["objects"]["model"].items()
