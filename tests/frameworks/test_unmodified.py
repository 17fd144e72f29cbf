"""The guard, the gate and the sample's name where a framework fetches the batches, with no callback."""

import math

import pytest
import torch

import relight
from relight.util.process import ProcessId
from support.frameworks import FITS, Net
from support.protected import assert_same, state_of

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

SIZE = 56


@pytest.fixture(params=FITS)
def fit(request, choose_device, device):
    choose_device(device)
    return lambda model, data, **options: FITS[request.param](model, data, device, **options)


def samples():
    torch.manual_seed(0)
    return [{"x": torch.randn(4), "labels": index % 3} for index in range(SIZE)]


@pytest.mark.parametrize(("accumulate", "bad"), [(1, 2), (1, SIZE - 1), (3, 17), (3, SIZE - 1), (12, 5)])
def test_a_bad_label_names_its_sample(fit, protect, accumulate, bad):
    data = samples()
    data[bad]["labels"] = data[min(bad + 4, SIZE - 1)]["labels"] = 3  # The next batch, already fetched, is innocent.
    incident = protect().incident_of(lambda: fit(Net(), data, accumulate=accumulate))
    assert (incident.cause, incident.samples, incident.samples_exact) == ("label-out-of-range", [bad], True)
    assert incident.step == bad // (4 * accumulate)


@pytest.mark.parametrize(("accumulate", "workers"), [(1, 1), (3, 0), (12, 0)])
def test_nan_names_its_sample_in_every_epoch(fit, protect, accumulate, workers):
    data, model, protected = samples(), Net(), protect("skip")
    data[5]["x"][0] = data[SIZE - 1]["x"][0] = math.nan
    fit(model, data, accumulate=accumulate, workers=workers)
    assert [(each.cause, each.samples) for each in protected.incidents] == 2 * [
        ("non-finite", [5]),
        ("non-finite", [SIZE - 1]),
    ]
    assert all(each.isfinite().all() for each in state_of(model).values())


def test_an_index_that_the_model_computes_names_just_its_batch(fit, device, protect):
    class Computing(Net):
        def forward(self, x, labels):
            return super().forward(x.clamp(max=1), labels + 7 * (x[:, 0] > 50))

    data = samples()
    data[18]["x"][0] = 100
    incident = protect().incident_of(lambda: fit(Computing(), data, accumulate=3, evaluation=samples()[:40]))
    # On the CPU the step is tried again, sample by sample.
    assert (incident.samples, incident.samples_exact) == (
        ([18], True) if device == "cpu" else ([16, 17, 18, 19], False)
    )


def test_a_bad_label_in_the_evaluation_names_its_sample(fit, protect):
    evaluation = samples()
    evaluation[45]["labels"] = 3
    incident = protect().incident_of(lambda: fit(Net(), samples(), evaluation=evaluation))
    assert (incident.samples, incident.samples_exact) == ([45], True)


def test_a_healthy_run_has_the_same_numbers(fit, protect):
    def trained():
        data, model = samples(), Net()
        fit(model, data, accumulate=3)
        return state_of(model)

    plain, protected = trained(), protect(snapshot_every=1)
    assert_same(trained(), plain)
    assert (protected.steps, protected.incidents) == (10, [])


def test_a_rescued_optimizer_is_restored_into_accelerates_wrapper(choose_device, protect, monkeypatch):
    from accelerate import Accelerator

    choose_device("cpu")
    data, protected, trained = samples(), protect(), Net()
    data[30]["labels"] = 3
    with pytest.raises(IndexError) as failure:
        FITS["accelerate"](trained, data, "cpu")
    protected.shutdown(failure.value)
    model = Net()
    model, optimizer = Accelerator().prepare(model, torch.optim.Adam(model.parameters()))
    monkeypatch.setattr(ProcessId, "is_same", lambda *_: False)
    assert relight.restore(model=model, optimizer=optimizer, dir=protected.folder.path) == 7
    assert {state["step"].item() for state in optimizer.state.values()} == {7}
