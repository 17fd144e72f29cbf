"""A requested stop during which relight's own code fails."""

import signal

import torch

from relight.record.events.reader import read_run_state
from relight.runtime.shutdown import ExitReason


def trained_model():
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    return model, optimizer


def fail(*args, **kwargs):
    raise MemoryError("no room")


def test_it_saves_although_an_incident_cannot_be_reported(protect, monkeypatch):
    protected = protect()
    model, optimizer = trained_model()  # noqa: RUF059  The rescue finds them by these names.
    monkeypatch.setattr(protected.training, "explain", lambda causes: [object()])
    monkeypatch.setattr(protected.process.reporter, "report", fail)
    saved = protected.process.shut_down(ExitReason(signal=signal.SIGTERM)).saved.checkpoint
    assert (saved.step, set(saved.entries)) == (1, {"model", "optimizer"})


def test_a_save_that_fails_is_said_and_recorded(protect, monkeypatch):
    protected = protect()
    trained_model()
    monkeypatch.setattr(protected.training.last_save, "save_now", fail)
    message = protected.process.shut_down(ExitReason(signal=signal.SIGTERM)).message
    assert message == "relight: the rescue did not finish (no room)."
    assert read_run_state(protected.folder).not_saved == "the rescue did not finish (no room)."
