"""What "Saved" promises: all that the optimizers train is in the files, or is named."""

import copy
import dataclasses
import gc
import json
import threading

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import lr_scheduler
from torch.testing._internal.two_tensor import TwoTensor

import relight
from relight.record.checkpoint.manifest import list_checkpoints
from relight.report.text import save_result_text
from relight.state.inventory import Inventory, State
from relight.state.serialize.objects import NamedObject
from relight.torch_utils import deepspeed_compat
from relight.util.errors import RecordError
from relight.util.process import ProcessId
from support.protected import assert_same, state_of


def step(optimizer, count=1):
    for _ in range(count):
        optimizer.zero_grad()
        sum(weight.square().sum() for weight in optimizer.param_groups[0]["params"]).backward()
        optimizer.step()


@pytest.fixture(params=["rescue", "snapshot"])
def save(request, protect, monkeypatch):
    """Saves what the test has trained, returns the checkpoint and the message, and becomes another process."""
    protected = protect(snapshot_every=1)

    def save():
        training = protected.training
        result = training.last_save.save_now() if request.param == "rescue" else training.checkpointer.persist()
        other = dataclasses.replace(ProcessId.current(), pid=1)
        monkeypatch.setattr(ProcessId, "current", lambda: other)
        return result.checkpoint, save_result_text(result)

    return save


def test_a_tensor_in_no_module_is_saved_and_comes_back_with_its_optimizer(save, capfd):
    model, prompt = nn.Linear(1, 1), nn.Parameter(torch.ones(2))
    step(optimizer := torch.optim.Adam([*model.parameters(), prompt]), 2)
    checkpoint, message = save()
    assert message.startswith("Saved: weights, optimizer and tensors (prompt) as of step 2")
    assert_same(load_file(checkpoint.file("tensors")), {"prompt": prompt.detach()})
    fresh = nn.Parameter(torch.ones(2))
    relight.restore(model=model, dir=checkpoint.path)
    assert "Not restored: prompt" in capfd.readouterr().err
    relight.restore(optimizer=torch.optim.Adam([*model.parameters(), fresh]), dir=checkpoint.path)
    assert_same(fresh, prompt)
    del optimizer


def test_a_trained_tensor_that_cannot_be_saved_is_named(save):
    model = nn.Linear(1, 1)
    pair = nn.Parameter(TwoTensor(torch.ones(1), torch.ones(1)))  # Only in a model is it saved in parts.
    optimizer = torch.optim.SGD(weights := [*model.parameters(), pair])
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.step()
    _, message = save()
    assert message.startswith("Saved: part of the weights and optimizer as of")
    assert "optimizer.2 could not be saved: a TwoTensor." in message


def test_a_model_that_cannot_be_read_does_not_stop_the_others(save):
    class Unreadable(nn.Linear):
        def get_extra_state(self):
            raise ValueError("no")

    model = Unreadable(1, 1)
    step(optimizer := torch.optim.Adam(model.parameters()), 2)
    checkpoint, message = save()
    assert (list(checkpoint.entries), "model could not be saved: no." in message) == (["optimizer", "tensors"], True)
    assert_same(load_file(checkpoint.file("tensors"))["model.weight"], model.weight.detach())
    del optimizer


def test_what_zero_has_sharded_without_an_engine_is_refused(protect, capfd, monkeypatch):
    monkeypatch.setattr(deepspeed_compat, "engine_class", lambda: type("Engine", (), {}))  # as once it is imported
    protected, model, partition = protect(), nn.Linear(2, 2), nn.Parameter(torch.ones(3))
    for weight in model.parameters():
        weight._hp_mapping = None
    step(optimizer := torch.optim.Adam([partition]), 2)
    assert "sharded by DeepSpeed ZeRO" in capfd.readouterr().err
    result = protected.training.last_save.save_now()
    assert list(result.checkpoint.entries) == ["model"]
    assert "sharded by DeepSpeed ZeRO" in save_result_text(result)
    del optimizer


def test_a_model_with_a_format_of_its_own_is_restored(save):
    class Renamed(nn.Linear):
        def state_dict(self):
            return {"w": self.weight.detach(), "b": self.bias.detach()}

        def load_state_dict(self, state):
            super().load_state_dict({"weight": state["w"], "bias": state["b"]})

    step(optimizer := torch.optim.SGD((model := Renamed(2, 2)).parameters()), 2)
    relight.restore(model=(fresh := Renamed(2, 2)), dir=save()[0].path)
    assert_same(state_of(fresh), state_of(model))
    del optimizer


def test_the_variable_model_is_the_main_one_inside_a_wrapper(save):
    def build():
        model = nn.Sequential(nn.Linear(2, 1))
        return model, nn.ModuleDict({"net": model, "average": nn.Sequential(nn.Linear(2, 1))})

    model, task = build()
    step(optimizer := torch.optim.SGD(model.parameters()), 2)
    checkpoint, _ = save()
    assert_same(load_file(checkpoint.file("model")), state_of(model))
    relight.restore(model=(fresh := build()[1]), dir=checkpoint.path)  # as the first release had it
    assert_same(state_of(fresh), state_of(task))
    del optimizer


def test_schedulers_and_scalers_are_saved_and_one_left_behind_is_named(save, capfd):
    def build():
        optimizer = torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 1.0)
        parts = [lr_scheduler.ConstantLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]
        scheduler = lr_scheduler.SequentialLR(optimizer, parts, [2])
        return model, optimizer, scheduler, torch.amp.GradScaler("cpu", growth_interval=1)

    model, optimizer, scheduler, scaler = build()
    for number in range(4):
        scaler.scale(model(torch.ones(1)).sum()).backward()
        scaler.step(optimizer)
        if number < 3:
            scaler.update()
            scheduler.step()
    checkpoint, _ = save()
    assert sorted(checkpoint.entries) == ["model", "optimizer", "scaler", "scheduler"]
    fresh = dict(zip(("model", "optimizer", "scheduler", "scaler"), build(), strict=True))
    relight.restore(optimizer=fresh["optimizer"], scaler=fresh["scaler"], dir=checkpoint.path)
    assert "Not restored, and so starting afresh: scheduler. Pass scheduler=... too." in capfd.readouterr().err
    relight.restore(**fresh, dir=checkpoint.path)
    assert (fresh["scheduler"].state_dict(), fresh["scaler"].state_dict()) == (
        scheduler.state_dict(),
        scaler.state_dict(),
    )


def test_a_large_sparse_buffer_is_not_made_dense(save):
    def build(value):
        model = nn.Linear(1, 1)
        model.register_buffer(
            "graph", torch.sparse_coo_tensor([[5], [7]], [value], (10**6, 10**6), check_invariants=True)
        )
        return model

    step(optimizer := torch.optim.SGD((model := build(3.0)).parameters()), 2)
    relight.restore(model=(fresh := build(0.0)), dir=save()[0].path)
    assert_same(fresh.graph.coalesce(), model.graph.coalesce())
    del optimizer


def fit(steps=3, keep=lambda model, prompt: None):
    model, prompt = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1)), nn.Parameter(torch.ones(2))
    step(torch.optim.SGD([*model.parameters(), prompt], 0.1), steps)
    return keep(model, prompt), state_of(model)


def test_a_fresh_model_is_not_saved_for_one_that_is_gone(protect):
    protected = protect(snapshot_every=1)
    _, trained = fit()
    gc.collect()
    optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters())
    next(iter(torch.utils.data.DataLoader([0])))
    saved = protected.shutdown(KeyError(model, optimizer)).saved
    assert_same(load_file(saved.checkpoint.file("model")), trained)
    assert "the script no longer has the model that it trained" in save_result_text(saved)


def test_weights_that_have_outlived_their_optimizer_are_saved(protect):
    protected = protect(snapshot_every=100)
    (net, prompt), trained = fit(keep=lambda *kept: kept)
    gc.collect()
    saved = protected.shutdown(KeyError(net, model := copy.deepcopy(net).apply(lambda _: None))).saved
    assert_same(load_file(saved.checkpoint.file("model")), trained)
    assert_same(load_file(saved.checkpoint.file("tensors")), {"prompt": prompt.detach()})
    assert "The optimizer, SGD, could not be saved" in save_result_text(saved)
    del model


def test_if_a_part_of_the_model_is_gone_the_message_says_so(protect):
    protected = protect(snapshot_every=100)
    encoder, _ = fit(keep=lambda model, _: model[0])
    gc.collect()
    saved = protected.shutdown(KeyError()).saved
    assert_same(load_file(saved.checkpoint.file("model")), state_of(encoder))
    assert save_result_text(saved).startswith("Saved: part of the weights as of step 3")


def test_an_earlier_model_that_the_script_has_dropped_is_mentioned(protect):
    protected = protect()
    fit()
    gc.collect()
    step(optimizer := torch.optim.SGD((model := nn.Linear(1, 1)).parameters()))
    assert "trained up to step 3 is not in it" in save_result_text(protected.shutdown(KeyError(model, optimizer)).saved)


def test_a_changed_manifest_is_refused(protect):
    protected = protect()
    step(optimizer := torch.optim.SGD((model := nn.Linear(1, 1)).parameters(), 0.01))
    manifest = protected.shutdown(KeyError(optimizer)).saved.checkpoint.path / "checkpoint.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), indent=2))
    assert len(list_checkpoints(protected.folder)[0]) == 1
    manifest.write_text(manifest.read_text().replace('"lr": 0.01', '"lr": 0.91'))
    with pytest.raises(RecordError, match=r"checkpoint\.json is damaged: its checksum does not match"):
        relight.restore(model=model, dir=protected.folder.path)


def test_a_model_that_was_loaded_from_one_that_is_gone_is_saved_beside_the_snapshot(protect):
    protected, model = protect(snapshot_every=2), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 1))
    model.load_state_dict(fit()[1])
    gc.collect()
    message = save_result_text(protected.shutdown(KeyError()).saved)
    snapshot, live = list_checkpoints(protected.folder)[0]
    assert (snapshot.step, message.endswith(str(live.path))) == (2, True)
    assert_same(load_file(live.file("other_model")), state_of(model))


def test_an_untrained_model_is_not_called_the_weights_after_other_training(protect):
    protected = protect()
    fit()
    gc.collect()
    model = nn.Linear(1, 1)
    step(optimizer := torch.optim.SGD([nn.Parameter(torch.ones(1))]))
    assert "Saved: weights" not in save_result_text(protected.shutdown(KeyError(model, optimizer)).saved)


def test_a_tensor_that_joins_its_optimizer_late_outlives_it_too(protect):
    protected, model, late = protect(), nn.Linear(1, 1), nn.Parameter(torch.ones(1))
    step(optimizer := torch.optim.SGD(model.parameters()))
    optimizer.add_param_group({"params": [late]})
    step(optimizer)
    del optimizer
    gc.collect()
    assert list(load_file(protected.shutdown(KeyError()).saved.checkpoint.file("tensors"))) == ["late"]


def test_an_optimizer_is_read_again_if_another_thread_adds_to_its_state_meanwhile():
    model, other_thread = nn.Linear(2, 2), threading.Timer(60, print)
    optimizer, errors = torch.optim.SGD(model.parameters()), [RuntimeError("dictionary changed size during iteration")]

    def fail_once(_optimizer):
        if errors:
            raise errors.pop()

    optimizer.register_state_dict_pre_hook(fail_once)
    other_thread.start()
    inventory = Inventory(State([NamedObject("model", model), NamedObject("optimizer", optimizer)]))
    other_thread.cancel()
    assert ([entry.named.name for entry in inventory.entries], inventory.notes) == (["model", "optimizer"], [])
