"""The frameworks' DeepSpeed and FSDP2 modes, on two ranks of an unmodified script."""

from pathlib import Path

import pytest
import torch

import relight
from support import zero
from support.frameworks import PRELOADED
from support.protected import assert_same
from support.zero import ends, variables

pytestmark = pytest.mark.slow
preloaded = pytest.mark.preload(*PRELOADED)  # Not for DeepSpeed: Transformers would remember that it is missing.


@pytest.fixture
def gpt(frameworks, project, monkeypatch):
    """The functions with which the Trainer's script makes its model."""
    monkeypatch.chdir(project.path)
    exec(zero.GPT, scope := {"torch": torch})
    return scope["build"], scope["with_lora"]


def undisturbed(project, script, *arguments, **settings):
    project.write(script)
    plain = project.python("train.py", *arguments, env=variables(**settings))
    assert plain.returncode == 0, plain.stderr
    return ends(project)


def assert_ends_as_if_none_was_killed(project, script, *arguments):
    expected = undisturbed(project, script, *arguments)
    result = project.relight("run", "--resume", "--snapshot-every=4", "train.py", *arguments, env=variables(KILL_AT=9))
    assert (result.returncode, ends(project)) == (0, expected), result.stderr
    assert "resuming from step 8" in result.stderr
    report = project.report()
    assert ([each["cause"] for each in report["incidents"]], report["notes"]) == (["killed"], [])
    assert report["resumes"] == [{"step": 8, "check": "same"}]
    assert "could not be saved" not in result.stderr


@preloaded
def test_lightning_with_fsdp2(project):
    assert_ends_as_if_none_was_killed(project, zero.LIGHTNING)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", [pytest.param("3", id="ZeRO 3"), pytest.param("FSDP2", marks=preloaded)])
def test_the_trainer_with_sharded_weights_leaves_an_adapter_that_peft_loads(mode, project, gpt):
    import peft

    assert_ends_as_if_none_was_killed(project, zero.TRAINER, mode, "LoRA")
    (build, with_lora), words = gpt, torch.tensor([[1, 5, 9, 2]])
    path = Path(project.report()["checkpoint"]["weights"]).parent
    relight.restore(dir=path, model=(restored := with_lora(build())))
    loaded = peft.PeftModel.from_pretrained(build(), path, torch_device="cpu")
    logits, expected, untrained = (model.eval()(words).logits for model in (loaded, restored, build()))
    assert (torch.equal(logits, expected), torch.equal(logits, untrained)) == (True, False)
    assert loaded.peft_config["default"].auto_mapping["base_model_class"] == "GPT2LMHeadModel"


@pytest.mark.parametrize(("stage", "dtype"), [("1", torch.float32), ("2", torch.bfloat16)])
def test_the_trainer_with_a_sharded_optimizer_is_rescued_and_resumed(stage, dtype, project, gpt):
    expected = undisturbed(project, zero.TRAINER, stage, RECORD_AT=6)
    assert expected[0][1] == "DeepSpeedEngine"
    first = project.relight("run", "--snapshot-every=4", "train.py", stage, env=variables(BAD_INDEX_AT=6))
    assert "index out of range on rank 1 at step 6\n  transformer.wte, an Embedding(31, 8)" in first.stderr
    model = gpt[0]().to(dtype)
    assert relight.restore(model=model) == 6
    assert_same(model.state_dict(), torch.load("weights.pt"))
    second = project.relight("resume", env=variables(KILL_AT=9))
    assert (second.returncode, ends(project)) == (0, expected), second.stderr
    assert project.report()["resumes"] == [{"step": 4, "check": "same"}, {"step": 8, "check": "same"}]
