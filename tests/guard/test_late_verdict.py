"""With a fused optimizer the device drops a bad update, and the gate hears of it a step later."""

import gc
import math
import sys
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError, incident_in
from relight.record.metrics import read_steps
from relight.torch_utils.finite import Transfer
from support import devices
from support.protected import assert_same, state_of

BAD = 8  # The gate waits for the first steps.
OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, fused=True),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9, fused=True),
}


@pytest.fixture(autouse=True)
def slow_device(monkeypatch):
    """The verdict never comes early, as on a GPU that lags behind the host."""
    monkeypatch.setattr(Transfer, "is_done", False)


class Training:
    def __init__(self, device, optimizer="AdamW", *, norm=True, scaled=False):
        torch.manual_seed(0)
        layers = nn.Embedding(9, 4), nn.BatchNorm1d(4) if norm else nn.Identity(), nn.Linear(4, 1)
        self.device, self.model = device, nn.Sequential(*layers).to(device)
        self.optimizer = OPTIMIZERS[optimizer](self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)
        self.scaler, self.losses = torch.amp.GradScaler(device, enabled=scaled), []

    def run(self, data):
        for ids, weights in DataLoader(data, 2):
            loss = (self.model(ids.to(self.device)).squeeze() * weights.to(self.device)).square().sum()
            self.scaler.scale(loss).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.losses.append(loss.detach())
        return self

    def state(self):
        moments = [value.cpu() for state in self.optimizer.state.values() for value in state.values()]
        return state_of(self.model), moments, self.optimizer.param_groups[0]["lr"], self.scheduler.last_epoch


def samples(steps=12, fault=None):
    data = [(number % 9, torch.tensor(1.0)) for number in range(2 * steps)]
    if fault:
        data[2 * BAD + 1] = (9, torch.tensor(1.0)) if fault == "index" else (0, torch.tensor(math.nan))
    return data


@pytest.mark.parametrize("options", [{}, {"optimizer": "SGD"}, {"scaled": True}], ids=str)
def test_a_healthy_run_keeps_its_bits_and_its_losses_are_recorded(options, accelerator, protect):
    expected, protected = Training(accelerator, **options).run(samples()).state(), protect()
    training = Training(accelerator, **options).run(samples())
    assert_same(training.state(), expected)
    assert not hasattr(training.optimizer, "found_inf")
    assert [row.loss for row in read_steps(protected.folder, 0)] == [loss.item() for loss in training.losses]


@pytest.mark.parametrize("steps", [12, BAD + 1], ids=["in the middle", "last"])
@pytest.mark.parametrize(
    ("fault", "options"),
    [("index", {}), ("NaN", {}), ("NaN", {"optimizer": "SGD"}), ("index", {"scaled": True})],
    ids=str,
)
def test_a_stop_leaves_everything_as_it_was_before_the_bad_step(fault, options, steps, accelerator, protect):
    expected = Training(accelerator, **options).run(samples(BAD)).state()
    protected, training = protect(snapshot_every=1), Training(accelerator, **options)
    with pytest.raises(BadBatchError) as caught:
        training.run(samples(steps, fault))
    assert len(training.losses) == BAD + 1
    assert_same(training.state(), expected)
    assert protected.training.checkpointer.snapshot_step() == BAD
    report = protected.shutdown(caught.value)
    assert [(each.step, each.samples, each.samples_exact) for each in report.incidents] == [(BAD, [2 * BAD + 1], True)]
    assert report.saved.checkpoint.step == BAD
    assert_same(load_file(report.saved.checkpoint.file("model")), expected[0])


@pytest.mark.parametrize("norm", [False, True], ids=["late", "at once, since buffers change"])
@pytest.mark.parametrize("fault", ["index", "NaN"])
def test_a_skip_ends_as_with_a_gate_that_waits(fault, norm, accelerator, protect, monkeypatch):
    def outcome():
        protected = protect("skip")
        state = Training(accelerator, norm=norm).run(samples(fault=fault)).state()
        return state, [(each.action, each.step, each.summary, each.samples) for each in protected.incidents]

    late_state, late_incidents = outcome()
    monkeypatch.setattr("relight.guard.gate.open_verdict.can_judge_on_device", lambda _: False)
    state, incidents = outcome()
    assert_same(late_state, state)
    assert (late_incidents, len(incidents)) == (incidents, 1)


def test_another_error_or_a_save_brings_the_verdict_first(accelerator, protect, tmp_path):
    class Interrupted(list):
        def __getitem__(self, index):
            if index == 2 * BAD + 2:
                self.action()
            return super().__getitem__(index)

    for action in (lambda: {}["key"], lambda: torch.save({}, tmp_path / "file")):
        protected, data = protect(), Interrupted(samples(fault="NaN"))
        data.action = action
        incident = protected.incident_of(lambda data=data: Training(accelerator).run(data))
        assert (incident.cause, incident.step, protected.steps) == ("non-finite", BAD, BAD)
        assert not (tmp_path / "file").exists()


@pytest.mark.parametrize(("fault", "cause"), [("index", "index-out-of-range"), ("NaN", "non-finite")])
def test_an_open_verdict_keeps_no_model_alive_and_is_still_told(fault, cause, accelerator, protect):
    protected, training = protect(snapshot_every=1000), Training(accelerator)
    for ids, weights in samples(BAD + 1, fault)[1::2]:
        training.optimizer.zero_grad()
        (training.model(torch.tensor([ids, 1], device=accelerator)) * weights.to(accelerator)).sum().backward()
        training.optimizer.step()
    layers = [weakref.ref(each) for each in (*training.model, training.optimizer)]
    del training
    gc.collect()
    assert [layer() for layer in layers] == [None] * 4
    with pytest.raises(BadBatchError) as caught:
        protected.training.gate.settle()
    assert (incident_in(caught.value).cause, incident_in(caught.value).step) == (cause, BAD)


def test_huge_finite_gradients_pass(accelerator, protect):
    protected, training = protect(), Training(accelerator, "SGD", norm=False).run(samples(BAD))
    before = state_of(training.model)
    training.model[2].weight.backward(torch.full((1, 4), 3e38, device=accelerator))
    training.optimizer.step()
    protected.training.loop.settle()
    assert (protected.incidents, torch.equal(state_of(training.model)["2.weight"], before["2.weight"])) == ([], False)


class Lookups(nn.Module):
    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(5, 2) for _ in range(6))

    def forward(self, ids):
        return sum(table(ids + number // 5) for number, table in enumerate(self.tables))


def test_evaluation_waits_once_and_returns_nothing_that_is_wrong(accelerator, protect):
    protect("skip")
    model, ids = Lookups().to(accelerator), torch.arange(4, device=accelerator)
    with torch.no_grad():
        assert devices.count_syncs(lambda: model(ids)) == 1
        with pytest.raises(IndexError, match=r"tables\.5, an Embedding\(5, 2\), got index 5"):
            model(ids + 1)
        assert devices.count_syncs(lambda: model(ids)) == 1
    assert sys.gettrace() is None


def test_an_index_that_a_custom_kernel_rewrites_is_not_taken_for_the_old_one(accelerator, protect):
    protect()
    table, ids = torch.arange(4.0, device=accelerator, requires_grad=True), torch.zeros(1, device=accelerator).long()
    optimizer = torch.optim.SGD([table])
    first = table[ids]
    ids.data += 2
    assert table[ids].item() == 2
    ids.data += 2
    (first + table[ids]).backward()
    with pytest.raises(IndexError, match="got index 4"):
        optimizer.step()
