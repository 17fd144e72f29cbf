"""Loops that update their weights without torch.optim."""

import gc
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from relight.guard.errors import BadBatchError
from relight.record.events.reader import read_run_state
from relight.runtime import unsaved_warning
from support.protected import assert_same, state_of


def in_place(model, loss):
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.1 * weight.grad


def through_data(model, loss):
    loss.backward()
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-0.1)


def replacing_data(model, loss):
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.data - 0.1 * weight.grad


def with_grad(model, loss):
    for weight, gradient in zip(model.parameters(), torch.autograd.grad(loss, model.parameters()), strict=True):
        weight.data -= 0.1 * gradient


class Training:
    def __init__(self, device, update, *, loader, fault=None):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2)).to(device)
        x, y = torch.randn(32, 3), torch.randint(2, (32,))
        if fault == "nan":
            x[21] = torch.nan
        if fault == "label":
            y[21] = 9
        self.batches = DataLoader(TensorDataset(x, y), 4) if loader else list(zip(x.split(4), y.split(4), strict=True))
        self.device, self.update = device, update

    def run(self, steps=range(8)):
        for step, (x, y) in enumerate(self.batches):
            if step in steps:
                self.model.zero_grad()
                self.update(self.model, nn.functional.cross_entropy(self.model(x.to(self.device)), y.to(self.device)))
        return self

    @property
    def weights(self):
        return {name: weight.detach().cpu() for name, weight in self.model.named_parameters()}


every_style = pytest.mark.parametrize("update", [in_place, through_data, replacing_data, with_grad])
either_loop = pytest.mark.parametrize("loader", [True, False], ids=["loader", "no loader"])


@every_style
@either_loop
def test_a_healthy_loop_is_counted_and_unchanged(update, loader, device, protect):
    expected = state_of(Training(device, update, loader=loader).run().model)
    protected = protect()
    training = Training(device, update, loader=loader).run()
    protected.training.finish()
    assert (protected.steps, protected.incidents) == (8, [])
    assert_same(state_of(training.model), expected)


@every_style
@either_loop
@pytest.mark.parametrize(("fault", "cause"), [("nan", "non-finite"), ("label", "label-out-of-range")])
def test_a_bad_batch_stops_it_and_the_weights_before_it_are_saved(fault, cause, update, loader, device, protect):
    expected = Training(device, update, loader=loader).run(range(5)).weights
    protected = protect()
    training = Training(device, update, loader=loader, fault=fault)
    with pytest.raises((BadBatchError, IndexError)) as caught:
        training.run()
    report = protected.shutdown(caught.value)
    assert [(incident.cause, incident.step) for incident in report.incidents] == [(cause, 5)]
    assert (report.saved.checkpoint.step, list(report.saved.checkpoint.entries)) == (5, ["model"])
    saved = load_file(report.saved.checkpoint.file("model"))
    assert_same({name: saved[name] for name in expected}, expected)
    assert all(tensor.isfinite().all() for tensor in saved.values())


@every_style
@either_loop
@pytest.mark.parametrize("fault", ["nan", "label"])
def test_a_bad_batch_is_skipped(fault, update, loader, device, protect):
    expected = Training(device, update, loader=loader).run([0, 1, 2, 3, 4, 6, 7]).weights
    protected = protect("skip")
    training = Training(device, update, loader=loader, fault=fault).run()
    protected.training.finish()
    assert (protected.steps, [(each.action, each.step) for each in protected.incidents]) == (8, [("skipped", 5)])
    assert_same(training.weights, expected)
    assert all(buffer.isfinite().all() for buffer in training.model.buffers())


def test_a_script_that_leaves_out_a_bad_update_itself_goes_on(protect):
    def carefully(model, loss):
        (through_data if loss.isfinite() else lambda _, loss: loss.backward())(model, loss)

    protected = protect()
    Training("cpu", carefully, loader=True, fault="nan").run()
    assert (protected.steps, protected.incidents) == (7, [])


def test_an_accumulation_is_one_step(protect):
    protected, model = protect(), nn.Linear(2, 1)
    for number in range(1, 13):
        model(torch.ones(2)).backward()
        if number % 3 == 0:
            model.weight.data -= model.weight.grad
            model.zero_grad()
    protected.training.finish()
    assert protected.steps == 4


def test_an_optimizer_that_never_steps_does_not_hide_the_updates(protect):
    protected, model = protect(), nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(6):
        optimizer.zero_grad()
        through_data(model, model(torch.ones(2)).sum())
    protected.training.finish()
    assert protected.steps >= 5


def test_tensors_in_no_module_are_saved(protect):
    protected, slope = protect(), torch.zeros(3, requires_grad=True)
    for _ in range(5):
        (slope - 1).square().sum().backward()
        with torch.no_grad():
            slope -= 0.1 * slope.grad
            slope.grad = None
    checkpoint = protected.shutdown(KeyboardInterrupt()).saved.checkpoint
    assert checkpoint.step == 5
    assert_same(list(load_file(checkpoint.file("tensors")).values()), [slope.detach()])


def test_the_model_is_not_kept_alive(protect):
    protect()
    weight = weakref.ref(Training("cpu", in_place, loader=False).run().model[0].weight)
    gc.collect()
    assert weight() is None


def test_gradients_that_change_no_weights_are_no_training_and_that_is_said(protect, monkeypatch, capsys):
    monkeypatch.setattr(unsaved_warning, "_PATIENCE_S", 0)
    protected, model = protect(), nn.Linear(2, 1)
    for _ in range(6):
        model(torch.full((2,), torch.nan, requires_grad=True)).backward()
    assert (protected.steps, protected.incidents) == (0, [])
    (gap,) = read_run_state(protected.folder).trainings.gaps
    assert capsys.readouterr().err == f"relight: nothing is being saved: {gap.why}.\n"
    assert "no optimizer steps" in gap.why


def test_a_long_accumulation_gets_no_warning(protect, monkeypatch, capsys):
    monkeypatch.setattr(unsaved_warning, "_PATIENCE_S", 0)
    protect()
    optimizer = torch.optim.SGD((model := nn.Linear(2, 1)).parameters())
    for _ in range(20):
        model(torch.ones(2)).backward()
    optimizer.step()
    model(torch.ones(2)).backward()
    assert capsys.readouterr().err == ""


def test_a_weight_whose_memory_is_freed_as_by_fsdp_is_not_read(protect):
    protected, gathered = protect(), nn.Parameter(torch.ones(1000))
    for _ in range(2):
        gathered.untyped_storage().resize_(gathered.nbytes)
        gathered.sum().backward()
        gathered.untyped_storage().resize_(0)
        next(iter(DataLoader([0])))
    assert protected.steps == 0
