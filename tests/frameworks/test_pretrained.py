"""A checkpoint of a Transformers or PEFT model comes back through `from_pretrained`."""

import copy
import errno

import pytest
import torch
from torch import nn

from relight.record.checkpoint import exports
from relight.record.checkpoint.persist import persist
from relight.report.text import saved_text
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.inventory import State
from relight.state.rescue import rescue
from relight.state.serialize.objects import NamedObject

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

WORDS = torch.tensor([[1, 5, 9, 2]])


@pytest.fixture
def transformers(frameworks):
    import transformers

    return transformers


@pytest.fixture
def peft(monkeypatch):
    import peft

    monkeypatch.setattr(peft.peft_model, "infer_device", lambda: "cpu")  # safetensors does not know the simulated one.
    return peft


@pytest.fixture
def base(transformers, tmp_path):
    """The folder of a tiny GPT-2, whose output weights are tied to its embedding."""
    config = transformers.GPT2Config(vocab_size=30, n_positions=16, n_embd=8, n_layer=1, n_head=2, pad_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


@pytest.fixture(params=["rescue", "snapshot"])
def save(request, protect):
    """Changes the weights as training would, and returns their checkpoint."""
    protected = protect()

    def save(model):
        with torch.no_grad():
            for each in (each for each in model.parameters() if each.requires_grad):
                each += torch.randn_like(each)
        state = State([NamedObject("model", model)])
        if request.param == "rescue":
            return rescue(protected.folder, state, 1)
        protected.snapshotter.take(state, 1, exact=False, overlap=False)
        with protected.memory.newest() as slot:
            assert "model" in CheckpointReader.of_slot(slot).entries
        return persist(protected.memory, protected.folder)

    return save


def assert_alike(loaded, model):
    assert torch.equal(loaded.eval()(WORDS).logits, model.eval()(WORDS).logits)


def test_a_whole_model(transformers, base, save):
    model = transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    model.resize_token_embeddings(33)
    model.generation_config.max_new_tokens = 7
    config = copy.deepcopy(model.config.to_dict())
    checkpoint = save(torch.compile(model, backend="eager"))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path)
    assert_alike(loaded, model)
    assert (loaded.dtype, loaded.generation_config.max_new_tokens) == (torch.bfloat16, 7)
    assert model.config.to_dict() == config
    assert f"from_pretrained({str(checkpoint.path)!r})" in saved_text(checkpoint)


def test_a_model_inside_another_and_not_its_frozen_teacher(transformers, base, save):
    student, teacher = (transformers.AutoModelForCausalLM.from_pretrained(base) for _ in range(2))
    checkpoint = save(nn.ModuleDict({"student": student, "teacher": teacher.requires_grad_(False)}))
    assert exports.pretrained_folders(checkpoint.path) == [checkpoint.path / "model.student"]
    assert_alike(transformers.AutoModelForCausalLM.from_pretrained(checkpoint.path / "model.student"), student)


def test_lora_with_a_new_head(transformers, peft, base, save):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", r=2))
    path = save(model).path
    assert_alike(peft.AutoPeftModelForSequenceClassification.from_pretrained(path), model)
    assert_alike(transformers.AutoModelForSequenceClassification.from_pretrained(path), model)


def test_two_adapters_on_a_resized_vocabulary(transformers, peft, base, save):
    def resized():
        model = transformers.AutoModelForCausalLM.from_pretrained(base)
        model.resize_token_embeddings(33, mean_resizing=False)
        return model

    model = peft.get_peft_model(resized(), peft.LoraConfig(r=2))
    model.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
    path = save(model).path
    assert_alike(peft.PeftModel.from_pretrained(resized(), path), model)
    model.set_adapter("other")
    assert_alike(peft.PeftModel.from_pretrained(resized(), path / "other"), model)


def test_an_adapter_added_through_transformers(transformers, peft, base, save):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model.add_adapter(peft.LoraConfig(r=2))
    assert_alike(transformers.AutoModelForCausalLM.from_pretrained(save(model).path), model)


@pytest.mark.parametrize(("method", "loads"), [("PromptTuning", 1), ("PrefixTuning", 1), ("PromptEncoder", 0)])
def test_learned_prompts(transformers, peft, base, save, method, loads, capsys):
    config = getattr(peft, f"{method}Config")(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config)
    folders = exports.pretrained_folders(save(model).path)
    assert len(folders) == loads
    assert "relight:" not in capsys.readouterr().err
    for folder in folders:
        assert_alike(peft.AutoPeftModelForCausalLM.from_pretrained(folder), model)


def test_a_disk_that_fills_up_costs_only_the_extra_files(transformers, base, save, monkeypatch):
    def full(path, chunks):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(exports, "write_chunks", full)
    checkpoint = save(nn.Sequential(transformers.AutoModelForCausalLM.from_pretrained(base)))
    checkpoint.verify("model")
    assert sorted(each.name for each in checkpoint.path.rglob("*.*") if each.is_file()) == [
        "checkpoint.json",
        "model.safetensors",
    ]
