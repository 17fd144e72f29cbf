"""Mistakes that a first script makes, and whether the message leads to them."""

import copy
import inspect

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Subset

from relight.attribution.samples import comes_from
from relight.record.folder import RunFolder
from relight.report.text import saved_text
from relight.state.inventory import State
from relight.state.provider import DeclaredState
from relight.state.rescue import rescue
from relight.state.serialize.objects import NamedObject


def fit(model, loader, forward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for x in loader:
        forward(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize("fault", ["fixed size", "batch norm"])
def test_a_short_last_batch_is_blamed_and_not_its_sample(protect, fault):
    protected, model = protect(), nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    forward = model if fault == "batch norm" else lambda x: model(x.view(4, 3))
    incident = protected.incident_of(lambda: fit(model, DataLoader(torch.randn(9, 3), 4), forward))
    assert (incident.samples, incident.samples_exact) == ([8], False)
    assert "The batch held only sample 8; the one before had 4 samples." in incident.details
    assert "drop_last=True" in incident.advice[0]


class Unreadable(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index == 5:
            raise self.error("no label")
        return torch.ones(3)


@pytest.mark.parametrize("error", [KeyError, ValueError])  # torch wraps a KeyError's text in a way of its own.
def test_an_error_in_a_worker_has_the_datasets_line(protect, error):
    protected, model, data = protect(), nn.Linear(3, 1), Unreadable()
    data.error = error
    loader = DataLoader(data, 2, num_workers=1, multiprocessing_context="fork")
    incident = protected.incident_of(lambda: fit(model, loader, model))
    assert incident.line == inspect.getsourcelines(Unreadable.__getitem__)[1] + 2
    assert (incident.phase, incident.samples) == ("data", [5])


def test_a_sample_of_a_split_is_named_in_the_full_dataset_too():
    assert comes_from([1], Subset(Subset(range(9), [8, 7, 6]), [0, 2])).endswith("in the full dataset that is 6")


class Average:
    def __init__(self, module):
        self.module = module

    def state_dict(self):
        return self.module.state_dict()

    def load_state_dict(self, state):
        self.module.load_state_dict(state)


@pytest.mark.parametrize("left_out", [None, "ema", "optimizer"])
def test_what_training_changes_and_run_was_not_given_is_named_once(protect, capfd, left_out):
    protected, model = protect(), nn.Linear(3, 1)
    ema, teacher, optimizer = copy.deepcopy(model), copy.deepcopy(model), torch.optim.Adam(model.parameters())
    given = {"model": model, "optimizer": optimizer, "ema": Average(ema)}
    declared = [NamedObject(name, obj) for name, obj in given.items() if name != left_out]
    protected.training.checkpointer.declare(
        DeclaredState(declared, lambda: None, lambda: True, protected.training.loop, protected.training.history)
    )
    for step, x in enumerate(torch.randn(16, 3)):
        (model(x) - teacher(x).detach() + 1).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 3 == 2:
            ema.load_state_dict(model.state_dict())
    said = [line.partition(",")[0] for line in capfd.readouterr().err.splitlines()]
    assert said == ([f"relight: training changes {left_out}"] if left_out else [])


def test_among_several_models_the_message_says_whose_the_weights_are(tmp_path):
    state = [NamedObject("model", nn.Linear(1, 1), "critic"), NamedObject("generator", nn.Linear(1, 1), "generator")]
    for count, words in ((2, "Saved: weights (critic) and generator as of"), (1, "Saved: weights as of")):
        checkpoint = rescue(RunFolder.create(tmp_path / str(count)), State(state[:count]), 3)
        assert saved_text(checkpoint).startswith(words)
