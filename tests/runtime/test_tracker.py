"""The phases and events of the loop tracker, as real training drives them."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from relight.loop.listener import LoopListener
from relight.loop.tracker import StepPhase

EVENTS = [name for name in vars(LoopListener) if name.startswith("on_")]


def listen(loop):
    """Return a list that gains each event's name, with the phase and the count at that moment."""
    heard, listener = [], LoopListener()
    for name in EVENTS:
        setattr(listener, name, lambda *_, name=name, **__: heard.append((name, loop.phase.name, loop.step)))
    loop.add_listeners(listener)
    return heard


def model_and_optimizer():
    model = nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


def test_the_events_of_a_step(protect):
    heard = listen(protect().training.loop)
    model, optimizer = model_and_optimizer()
    for batch in DataLoader(torch.ones(1, 1)):
        model(batch).sum().backward()
        optimizer.step()
    assert heard == [
        ("on_optimizer", "IDLE", 0),
        ("on_batch_boundary", "IDLE", 0),
        ("on_batch", "IDLE", 0),
        ("on_any_backward", "IDLE", 0),
        ("on_backward", "IDLE", 0),
        ("on_before_update", "GRADS_PENDING", 0),
        ("on_verdict", "IDLE", 0),
        ("on_update", "IDLE", 1),
        ("on_step", "IDLE", 1),
        ("on_batch_boundary", "IDLE", 1),
        ("on_pass_end", "IDLE", 1),
    ]


def test_accumulation_has_no_boundary_between_its_batches(protect):
    heard = listen(protect().training.loop)
    model, optimizer = model_and_optimizer()
    for index, batch in enumerate(DataLoader(torch.ones(4, 1))):
        model(batch).sum().backward()
        if index % 2:
            optimizer.step()
            optimizer.zero_grad()
    assert [step for name, _, step in heard if name == "on_batch_boundary"] == [0, 1, 2]


def test_gradients_that_the_script_discards_are_no_longer_pending(protect):
    loop = protect().training.loop
    model, optimizer = model_and_optimizer()
    phases = []
    for batch in DataLoader(torch.ones(2, 1)):
        phases.append(loop.phase)
        model(batch).sum().backward()
        phases.append(loop.phase)
        optimizer.zero_grad()
    assert (phases, loop.step) == ([StepPhase.IDLE, StepPhase.GRADS_PENDING] * 2, 0)


def test_the_phase_is_updating_only_while_the_weights_change(protect):
    loop, phases = protect().training.loop, []

    class Noting(torch.optim.Optimizer):
        def step(self, closure):
            closure()
            phases.append(loop.phase)

    def closure():
        phases.append(loop.phase)
        model(torch.ones(1)).sum().backward()
        phases.append(loop.phase)

    model = nn.Linear(1, 1)
    Noting(model.parameters(), {}).step(closure)
    assert [*phases, loop.phase] == [StepPhase.IDLE, StepPhase.GRADS_PENDING, StepPhase.UPDATING, StepPhase.IDLE]
    assert loop.step == 1


def test_a_step_that_the_gate_stops_is_not_counted(protect):
    loop = protect().training.loop
    model, optimizer = model_and_optimizer()
    model(torch.tensor([torch.nan])).sum().backward()
    with pytest.raises(BadBatchError):
        optimizer.step()
    assert (loop.phase, loop.step) == (StepPhase.IDLE, 0)


def test_the_count_goes_on_from_a_set_step_and_is_recorded(protect):
    protected = protect()
    model, optimizer = model_and_optimizer()
    protected.training.loop.set_step(40)
    model(torch.ones(1)).sum().backward()
    optimizer.step()
    assert (protected.training.loop.step, protected.steps) == (41, 41)
