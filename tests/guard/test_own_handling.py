"""Scripts that deal with NaN themselves, and the policy `warn`."""

import copy
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from relight.guard.errors import BadBatchError
from relight.record.checkpoint.manifest import list_checkpoints
from support.protected import assert_same, state_of


def new_model(device):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 1)).to(device)


def backward(model, value=1.0):
    device = next(model.parameters()).device
    model(torch.tensor([[value, 2.0], [0.0, 1.0]], device=device)).square().sum().backward()


def train(model, optimizer, values):
    for value in values:
        optimizer.zero_grad()
        backward(model, value)
        optimizer.step()


def clean(optimizer, *_):
    for parameter in optimizer.param_groups[0]["params"]:
        parameter.grad.nan_to_num_(0, 0, 0)


class Careful(torch.optim.Adam):
    def step(self):
        if all(parameter.grad.isfinite().all() for parameter in self.param_groups[0]["params"]):
            super().step()


class Careless(torch.optim.Adam):
    def step(self):
        super().step()


def with_hook(parameters):
    (optimizer := torch.optim.Adam(parameters)).register_step_pre_hook(clean)
    return optimizer


@pytest.mark.parametrize("make", [Careful, with_hook])
def test_an_optimizer_or_a_hook_may_handle_nan(make, device, protect):
    def trained():
        train(model := new_model(device), make(model.parameters()), [1, math.nan, 1])
        return state_of(model)

    expected, protected = trained(), protect()
    assert_same(trained(), expected)
    assert (protected.incidents, protected.steps) == ([], 3)


def test_the_second_optimizers_hook_may_handle_nan(protect):
    protected, model = protect(), new_model("cpu")
    first, second = torch.optim.SGD(model[2].parameters()), with_hook(model[0].parameters())
    model[0].weight.register_hook(lambda gradient: gradient * math.nan)
    for _ in range(3):
        backward(model)
        first.step()
        second.step()
    assert protected.incidents == []


def test_an_optimizer_of_the_scripts_that_does_not_handle_nan_is_taken_back(device, protect):
    protect()
    train(model := new_model(device), optimizer := Careless(model.parameters()), [1, 2])
    before = state_of(model), copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(BadBatchError):
        train(model, optimizer, [math.nan])
    assert_same((state_of(model), optimizer.state_dict()["state"]), before)


def test_a_hook_that_spoils_the_gradients_is_caught(protect):
    protect()
    model = new_model("cpu")
    optimizer, before = torch.optim.SGD(model.parameters()), state_of(model)
    optimizer.register_step_pre_hook(lambda *_: model[0].weight.grad.fill_(math.nan) is None or None)
    with pytest.raises(BadBatchError):
        train(model, optimizer, [1])
    assert_same(state_of(model), before)


def test_a_batch_that_the_script_leaves_out_gets_no_warning(device, protect):
    protected, model = protect(), nn.Linear(2, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    for value in (1, math.nan, 1):
        optimizer.zero_grad(set_to_none=False)
        backward(model, value)
        if model.weight.grad.isfinite().all():
            optimizer.step()
    assert (protected.incidents, protected.steps) == ([], 2)


def test_an_overflow_is_not_blamed_on_an_unscaled_optimizer(protect):
    protected, first, second = protect(), nn.Linear(2, 1), nn.Linear(2, 1)
    scaled, plain = (torch.optim.SGD(model.parameters()) for model in (first, second))
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127)
    scaler.scale(first(torch.ones(2)).sum() + 10).backward()
    backward(second)
    plain.step()
    scaler.step(scaled)
    assert protected.incidents == []


def test_a_frozen_float8_parameter_does_not_switch_the_gate_off(protect):
    protect()
    model = nn.Linear(2, 1)
    model.frozen = nn.Parameter(torch.ones(4).to(torch.float8_e4m3fn), requires_grad=False)
    with pytest.raises(BadBatchError):
        train(model, torch.optim.SGD(model.parameters()), [1, math.nan])


def test_a_stopped_step_offers_warn(protect):
    protected, model = protect(), new_model("cpu")
    incident = protected.incident_of(lambda: train(model, torch.optim.SGD(model.parameters()), [math.nan]))
    assert incident.advice[-1].endswith("relight run --on-bad-batch warn test")


def test_an_error_outside_a_step_says_why_skip_did_not_apply(device, protect):
    protected, table = protect("skip"), nn.Embedding(3, 1).to(device)
    incident = protected.incident_of(torch.no_grad()(lambda: table(torch.tensor([7], device=device))))
    assert "skip drops only a training step's update" in incident.advice[-1]


@pytest.mark.parametrize("make", [torch.optim.Adam, Careless])
def test_warn_goes_on_as_python_does_and_keeps_the_last_good_state(make, device, protect):
    def trained(values):
        train(model := new_model(device), make(model.parameters()), values)
        return state_of(model)

    good, expected = trained([1, 2]), trained([1, 2, math.nan, 1, 1])
    protected = protect("warn", snapshot_every=1)
    assert_same(trained([1, 2, math.nan, 1, 1]), expected)
    assert [(incident.action, incident.step) for incident in protected.incidents] == [("warned", 2)]
    protected.training.finish()
    protected.process.shutdown.close(protected.training)
    (checkpoint,) = list_checkpoints(protected.folder)[0]
    assert_same(load_file(checkpoint.file("model")), good)


def test_warn_reports_each_trial_of_a_sweep_and_snapshots_go_on(protect):
    protected, models = protect("warn", snapshot_every=1), []
    for values in ([1, math.nan, 1], [1, 1, math.nan], [1, 1, 1]):
        models.append(model := new_model("cpu"))
        train(model, torch.optim.SGD(model.parameters()), values)
    assert [incident.step for incident in protected.incidents] == [1, 5]
    assert protected.training.checkpointer.snapshot_step() == 9


def test_after_a_warning_an_error_saves_the_last_good_state(protect):
    protected, model = protect("warn"), new_model("cpu")
    train(model, optimizer := torch.optim.SGD(model.parameters()), [1, 2, 3])
    good = state_of(model)
    train(model, optimizer, [math.nan, 1])
    ending = protected.shutdown(KeyError())
    assert [incident.cause for incident in ending.incidents] == ["exception"]
    assert_same(load_file(ending.saved.checkpoint.file("model")), good)


def test_under_warn_a_bad_index_still_raises(device, protect):
    protect("warn")
    table = nn.Embedding(3, 1).to(device)
    optimizer, before = torch.optim.SGD(table.parameters()), state_of(table)

    def step():
        table(torch.tensor([7], device=device)).backward()
        optimizer.step()

    with pytest.raises(IndexError):
        step()
    assert_same(state_of(table), before)


def test_a_closure_under_another_name_is_checked(protect):
    class ByFunction(torch.optim.SGD):
        def step(self, loss_fn):
            loss_fn()
            super().step()

    protected, model = protect("skip"), new_model("cpu")
    optimizer, before = ByFunction(model.parameters()), state_of(model)
    optimizer.step(lambda: backward(model, math.nan))
    assert_same(state_of(model), before)
    assert [incident.action for incident in protected.incidents] == ["skipped"]


def test_under_warn_a_model_that_has_diverged_does_not_cost_another_its_rescue(protect):
    protected, models = protect("warn"), [new_model("cpu"), new_model("cpu")]
    optimizers = [torch.optim.SGD(model.parameters()) for model in models]
    train(models[0], optimizers[0], [1, math.nan, 1])
    train(models[1], optimizers[1], [1] * 120)
    checkpoint = protected.shutdown(KeyError()).saved.checkpoint
    assert [incident.action for incident in protected.incidents] == ["warned", "stopped"]
    assert checkpoint.step == 123
    assert_same(load_file(checkpoint.file("model")), state_of(models[1]))


def test_under_warn_the_first_good_state_stays(protect):
    protected, model = protect("warn"), nn.Linear(2, 1)
    optimizer, good = torch.optim.SGD(model.parameters()), state_of(model)
    for _ in range(4):
        train(model, optimizer, [1, math.nan])
        model.load_state_dict(good)
    assert [checkpoint.step for checkpoint in list_checkpoints(protected.folder)[0]] == [7, 1]
