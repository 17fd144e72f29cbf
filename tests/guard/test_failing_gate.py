"""A gate that is short of memory still judges. One that cannot judge leaves no swapped value unreported."""

import math

import pytest
import torch
from torch import nn

from relight.attribution.incidents import IncidentBuilder
from relight.guard.errors import BadBatchError
from relight.guard.gate.optimizers import SharedGradients
from relight.torch_utils import finite
from support.devices import limit_memory
from support.protected import assert_same, state_of


class Training:
    def __init__(self, device, rows=5, width=2):
        self.table, self.device = nn.Embedding(rows, width).to(device), device
        self.optimizer = torch.optim.SGD(self.table.parameters(), 0.1, foreach=False)

    def backward(self, index=1, factor=1.0):
        self.optimizer.zero_grad()
        (self.table(torch.tensor([index], device=self.device)).sum() * factor).backward()

    def step(self, **batch):
        self.backward(**batch)
        self.optimizer.step()


@pytest.fixture
def fill_device(accelerator):
    """Takes all the memory that is left, down to the allocator's smallest blocks."""
    held = []

    def fill():
        limit_memory(0)
        for size in (1 << 20, 1 << 14, 1):
            try:
                while True:
                    held.append(torch.empty(size, dtype=torch.uint8, device=accelerator))
            except torch.OutOfMemoryError:
                pass

    yield fill
    held.clear()
    limit_memory(None)


def test_naming_a_nan_gradient_takes_no_large_temporary(accelerator, protect):
    protect()
    training = Training(accelerator, rows=4096, width=256)
    training.backward(factor=math.nan)
    torch.accelerator.reset_peak_memory_stats()
    before = torch.accelerator.memory_allocated()
    with pytest.raises(BadBatchError, match="the gradient of weight is not finite"):
        training.optimizer.step()
    assert torch.accelerator.max_memory_allocated() - before < 0.02 * training.table.weight.nbytes


@pytest.mark.parametrize(
    ("batch", "cause"), [({"factor": math.nan}, "non-finite"), ({"index": 9}, "index-out-of-range")]
)
def test_on_a_full_device_the_gate_judges_on_the_host(batch, cause, accelerator, protect, fill_device):
    protected, training = protect(), Training(accelerator)
    before = state_of(training.table)
    training.backward(**batch)
    fill_device()
    with pytest.raises(BadBatchError):
        training.optimizer.step()
    assert [incident.cause for incident in protected.incidents] == [cause]
    assert_same(state_of(training.table), before)


def test_on_a_full_device_a_good_step_passes_and_the_last_check_sees_nan(accelerator, protect, fill_device, capfd):
    protected, training = protect(), Training(accelerator)
    training.backward()
    fill_device()
    training.optimizer.step()
    assert (protected.training.loop.step, capfd.readouterr().err) == (1, "")
    training.table.weight.detach().fill_(math.nan)
    with pytest.raises(BadBatchError, match="there is NaN"):
        protected.training.finish()


def broken(*_args, **_kwargs):
    raise ZeroDivisionError


def test_a_failing_check_still_answers_for_the_values_that_were_swapped(device, protect, monkeypatch):
    protected, training = protect("skip"), Training(device)
    before = state_of(training.table)
    monkeypatch.setattr(finite, "norms", broken)
    training.step(index=9)
    assert [(incident.value, incident.action) for incident in protected.incidents] == [(9, "skipped")]
    assert_same(state_of(training.table), before)


@pytest.mark.parametrize("part", [(finite, "norms"), (SharedGradients, "take_for_check")], ids=lambda part: part[1])
def test_while_the_gate_fails_no_value_is_swapped(part, device, protect, monkeypatch, capfd):
    monkeypatch.setenv("RELIGHT_CHECKS_OFF", "all")  # They take norms too, and would each say so.
    protected, training = protect("skip"), Training(device)
    with monkeypatch.context() as patch:
        patch.setattr(*part, broken)
        training.step()
        training.step()
        assert capfd.readouterr().err.count("failed (ZeroDivisionError") == 1
        with pytest.raises(IndexError):
            training.backward(index=9)
    training.step()
    training.step(index=9)
    assert protected.incidents[-1].action == "skipped"


@pytest.mark.parametrize("part", [(finite, "finiteness"), (IncidentBuilder, "of_non_finite")], ids=lambda part: part[1])
def test_a_bad_update_is_refused_though_it_cannot_be_described(part, device, protect, monkeypatch):
    protected, training = protect("skip"), Training(device)
    before = state_of(training.table)
    monkeypatch.setattr(*part, broken)
    training.step(factor=math.nan)
    assert [(incident.cause, incident.action) for incident in protected.incidents] == [("non-finite", "skipped")]
    assert_same(state_of(training.table), before)


def test_a_guard_without_memory_lets_a_good_op_run(accelerator, protect, fill_device):
    protect()
    target, index, source = (torch.zeros(4, dtype=torch.long, device=accelerator) for _ in range(3))
    source += 1
    fill_device()
    assert target.scatter_add_(0, index, source).tolist() == [4, 0, 0, 0]
