"""Finding the state, writing it, and loading it again."""

import collections
import copy
import dataclasses
import json
import math
import pathlib
import pickle
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import relight
from relight.record.checkpoint.manifest import list_checkpoints
from relight.state.serialize.encoding import decode, encode
from relight.state.serialize.tensors import SAFETENSORS_DTYPES
from relight.util.errors import RecordError
from relight.util.process import ProcessId
from support.protected import assert_same, state_of


def rescued(protected, script):
    """Runs a script that ends in an exception; returns the checkpoint and the variables that it had."""
    try:
        script()
    except LookupError as error:
        protected.shutdown(error)
        return list_checkpoints(protected.folder)[0][0], error.__traceback__.tb_next.tb_frame.f_locals
    raise AssertionError("the script did not fail")


def step(model, *optimizers):
    sum(each.square().sum() for each in model.parameters()).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture
def another_process(monkeypatch):
    def become():
        other = dataclasses.replace(ProcessId.current(), pid=1)
        monkeypatch.setattr(ProcessId, "current", lambda: other)

    return become


def tied():
    model = nn.ModuleDict({"table": nn.Embedding(5, 3), "module": nn.BatchNorm1d(3), "head": nn.Linear(3, 5)})
    model["head"].weight = model["table"].weight
    return model


class Criterion(nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network


def compile_a_part(model):
    model["head"] = torch.compile(model["head"], backend="eager")
    return model


@pytest.mark.parametrize("wrap", [lambda m: m, nn.DataParallel, torch.compile, compile_a_part, Criterion])
def test_the_weights_load_strictly_into_the_bare_model(wrap, device, protect):
    def script():
        model = tied().to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        step(model, optimizer)
        expected = state_of(model)
        wrapped = wrap(model)
        raise KeyError(expected, wrapped)

    checkpoint, variables = rescued(protect(), script)
    fresh = tied()
    fresh.load_state_dict(load_file(checkpoint.file("model")), strict=True)
    assert_same(state_of(fresh), variables["expected"])
    assert sorted(path.name for path in checkpoint.path.iterdir()) == [
        "checkpoint.json",
        "model.safetensors",
        "optimizer.safetensors",
    ]


def test_several_models_are_saved_and_restored_by_name(protect, another_process):
    class Trainer:
        def __init__(self):
            self.generator, self.critic = nn.Linear(2, 2), nn.Linear(2, 2)
            self.average = copy.deepcopy(self.generator)
            self.generator_adam = torch.optim.Adam(self.generator.parameters())
            self.critic_adam = torch.optim.Adam(self.critic.parameters())

    def script():
        trainer = Trainer()
        step(trainer.critic, trainer.critic_adam)
        step(trainer.generator, trainer.generator_adam)
        raise KeyError

    protected = protect()
    checkpoint, variables = rescued(protected, script)
    assert {name: entry.variable for name, entry in checkpoint.entries.items()} == {
        "model": "critic",
        "optimizer": "critic_adam",
        "generator_adam": "generator_adam",
        "generator": "generator",
        "average": "average",
    }
    another_process()
    fresh = Trainer()
    assert relight.restore(dir=protected.folder.path, **vars(fresh)) == 1
    for name, original in vars(variables["trainer"]).items():
        restored, expected = getattr(fresh, name).state_dict(), original.state_dict()
        assert_same(restored.get("state", restored), expected.get("state", expected))
    with pytest.raises(RecordError, match=r"net could be model, .*: pass it under one of those names"):
        relight.restore(dir=protected.folder.path, net=nn.Linear(2, 2))


OPTIMIZERS = [name for name in torch.optim.__all__ if name[0].isupper() and name not in ("Optimizer", "SparseAdam")]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_training_continues_exactly_from_a_rescue(name, protect, another_process, monkeypatch):
    def build():
        model = nn.Linear(3, 3, bias=False)
        return model, getattr(torch.optim, name)(model.parameters(), lr=0.01)

    def train(model, optimizer):
        def closure():
            optimizer.zero_grad()
            (loss := (model.weight - 1).pow(4).sum()).backward()
            return loss

        for _ in range(2):
            optimizer.step(closure)

    def script():
        model, optimizer = build()
        train(model, optimizer)
        raise KeyError

    protected = protect()
    _, variables = rescued(protected, script)
    another_process()
    for loader in ((pickle, "loads"), (pickle, "load"), (pickle, "Unpickler"), (torch, "load")):
        monkeypatch.setattr(*loader, None)
    model, optimizer = build()
    assert relight.restore(model=model, optimizer=optimizer, dir=protected.folder.path) == 2
    train(model, optimizer)
    train(variables["model"], variables["optimizer"])
    assert_same(model.weight, variables["model"].weight)


def test_every_dtype_and_layout_is_read_back_by_safetensors(protect):
    def script():
        model = nn.Linear(1, 1)
        for number, dtype in enumerate(SAFETENSORS_DTYPES):
            model.register_buffer(f"b{number}", torch.arange(3).to(dtype))
        model.register_buffer("empty", torch.ones(0, 2))
        model.register_buffer("scalar", torch.tensor(2.5))
        model.register_buffer("transposed", torch.arange(6.0).view(2, 3).T)
        model.register_buffer("view", torch.arange(9.0)[4:6])
        raise KeyError

    checkpoint, variables = rescued(protect(), script)
    loaded = load_file(checkpoint.file("model"))
    for name, tensor in variables["model"].state_dict().items():
        assert (loaded[name].dtype, loaded[name].tolist()) == (tensor.dtype, tensor.tolist())


def test_what_cannot_be_saved_is_said_and_the_rest_is_saved(protect):
    class Broken(torch.optim.SGD):
        def state_dict(self):
            raise ValueError("not consolidated")

        def load_state_dict(self, state):
            raise NotImplementedError

    def script():
        model = nn.Linear(1, 1)
        optimizer, other = torch.optim.SGD([{"params": [model.weight], "schedule": print}]), Broken([model.bias])
        model.bias.data.fill_(math.nan)
        raise KeyError(optimizer, other)

    checkpoint, _ = rescued(protect(), script)
    assert list(checkpoint.entries) == ["model", "optimizer"]
    assert checkpoint.notes == [
        "Left out of optimizer: param_groups.0.schedule (a builtin_function_or_method).",
        "other could not be saved: not consolidated.",
        "Beware: model has NaN in 1 of its tensors.",
    ]


def test_plain_values_survive_json():
    state = {
        "numbers": [1, 2**70, 0.1, math.inf, None, True],
        "$tensor": ("a", {1, 2}, b"\xff", pathlib.Path("a b")),
        3: collections.Counter({30: 1}),
        (1, 2): collections.deque([torch.float16, torch.device("cpu")], 5),
        "numpy": np.float32(0.1),
    }
    encoded = encode({**state, "array": np.arange(4).reshape(2, 2), "function": print})
    decoded = decode(json.loads(json.dumps(encoded.tree, allow_nan=False)), None, present={"function": len})
    assert (decoded.pop("array").tolist(), decoded.pop("function")) == ([[0, 1], [2, 3]], len)
    assert decoded == state
    assert [type(each) for each in decoded.values()] == [type(each) for each in state.values()]


def test_restore_takes_the_newest_that_is_whole_fits_and_is_not_its_own(protect, another_process, capfd, tmp_path):
    def script(width):
        model = nn.Linear(width, 1)
        raise KeyError(model)

    rescued(protect(), lambda: script(2))
    wanted, _ = rescued(protect(), lambda: script(2))
    damaged, _ = rescued(protect(), lambda: script(2))
    rescued(protect(), lambda: script(3))
    content = damaged.file("model").read_bytes()
    damaged.file("model").write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
    model = nn.Linear(2, 1)
    with pytest.raises(RecordError, match="No earlier process has saved one"):
        relight.restore(model=model, dir=tmp_path)
    another_process()
    relight.restore(model=model, dir=tmp_path)
    assert_same(state_of(model), load_file(wanted.file("model")))
    message = capfd.readouterr().err
    assert "checksum does not match" in message
    assert "weight has shape (1, 2), and the saved one (1, 3)" in message

    before = state_of(model := nn.Linear(2, 1))
    with pytest.raises(RecordError, match="optimizer does not fit"):
        relight.restore(model=model, optimizer=torch.optim.SGD(model.parameters()), dir=tmp_path)
    assert_same(state_of(model), before)
    with pytest.raises(TypeError, match="model is of type str, which has no state_dict"):
        relight.restore(model="model")


FIXTURE = pathlib.Path(__file__).parents[1] / "fixtures" / "format-1"


def test_format_1_opens(project):
    shutil.copytree(FIXTURE, project.path / "old")
    with (project.path / "old/events.jsonl").open("a") as events:
        events.write('{"event": "from a later release"}\n{"event": "incident", "inci')
    report = project.report("old")
    assert (report["status"], report["steps"], report["checkpoint"]["step"]) == ("failed", 2, 2)
    assert [(each["module"], each["value"], each["samples"]) for each in report["incidents"]] == [("table", 9, [2])]
    model = nn.ModuleDict({"table": nn.Embedding(3, 2)})
    optimizer = torch.optim.SGD(model.parameters())
    assert relight.restore(model=model, optimizer=optimizer, dir=project.path / "old") == 2
    assert model["table"].weight.tolist() == [[-1.5, -1.5], [-1, -1], [0, 0]]
    assert optimizer.state[model["table"].weight]["momentum_buffer"].tolist() == [[0.5, 0.5], [1, 1], [0, 0]]


def test_a_truncated_checkpoint_is_reported_as_unusable(project):
    shutil.copytree(FIXTURE, project.path / "old")
    (project.path / "old/checkpoints/2/model.safetensors").write_bytes(b"cut")
    assert project.report("old")["checkpoint"] is None
    assert "Not usable: old/checkpoints/2/model.safetensors is damaged" in project.relight("report", "old").stdout


def test_the_main_model_is_that_of_the_last_fold_that_has_trained(protect):
    def script():
        folds = []
        for width in (1, 2, 3):
            net = nn.Linear(width, 1)
            folds.append((net, optimizer := torch.optim.SGD(net.parameters())))
            if width == 3:
                raise KeyError
            step(net, optimizer)

    checkpoint, _ = rescued(protect(), script)
    assert load_file(checkpoint.file("model"))["weight"].shape == (1, 2)
