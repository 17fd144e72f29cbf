"""Naming the module, the line and the sample, with advice that fits."""

import math
import random
import sys
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, RandomSampler, Subset, TensorDataset

from support.protected import assert_same

GUILTY = [21]


def sequences(same_length=True):
    generator = torch.Generator().manual_seed(0)
    made = [torch.randint(1, 50, (6 if same_length else 3 + n * 7 % 5,), generator=generator) for n in range(40)]
    made[21][1] = 53
    return made


def fit(data, loss_of, model, device):
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def look_up(data, device, ids_of=lambda batch: batch):
    model = nn.ModuleDict({"words": nn.Embedding(50, 2)})
    fit(data, lambda model, batch: model["words"](ids_of(batch).to(device)).sum(), model, device)


def longest_first(samples):
    return pad_sequence(sorted(samples, key=len, reverse=True), batch_first=True)


@dataclass
class Packed:
    ids: torch.Tensor


LOADERS = {
    "in order": lambda: (DataLoader(sequences(), 8), lambda batch: batch),
    "shuffled": lambda: (DataLoader(sequences(), 8, shuffle=True), lambda batch: batch),
    "workers": lambda: (DataLoader(sequences(), 4, shuffle=True, num_workers=2), lambda batch: batch),
    "workers out of order": lambda: (DataLoader(sequences(), 4, num_workers=2, in_order=False), lambda batch: batch),
    "dict": lambda: (
        DataLoader([{"name": "a", "length": 53, "ids": ids} for ids in sequences()], 8, shuffle=True),
        lambda batch: batch.pop("ids"),
    ),
    "sorting collate": lambda: (DataLoader(sequences(False), 8, True, collate_fn=longest_first), lambda batch: batch),
    "sorting collate in workers": lambda: (
        DataLoader(sequences(False), 8, True, collate_fn=longest_first, num_workers=1, multiprocessing_context="fork"),
        lambda batch: batch,
    ),
    "time first": lambda: (DataLoader(sequences(), 6, collate_fn=pad_sequence), lambda batch: batch),
    "joined": lambda: (DataLoader(sequences(False), 8, collate_fn=lambda b: Packed(torch.cat(b))), lambda b: b.ids),
    "tokenised in collate": lambda: (
        DataLoader([ids.tolist() for ids in sequences()], 8, collate_fn=torch.tensor),
        lambda batch: batch,
    ),
    "sliced and transposed": lambda: (DataLoader(sequences(), 5), lambda batch: batch[:, :-1].T),
    "batches from the sampler": lambda: (
        DataLoader(torch.stack(sequences()), None, sampler=BatchSampler(RandomSampler(range(40)), 8, False)),
        lambda batch: batch,
    ),
    "no batching": lambda: (DataLoader(sequences(), None), lambda batch: batch),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_sample_is_named(kind, device, protect):
    protected = protect()
    data, ids_of = LOADERS[kind]()
    incident = protected.incident_of(lambda: look_up(data, device, ids_of))
    assert (incident.samples, incident.samples_exact) == (GUILTY, True)
    assert (incident.module, incident.op, incident.value, incident.size) == ("words", "embedding", 53, 50)
    assert (incident.phase, incident.file.endswith("test_culprit.py")) == ("forward", True)
    assert 'model["words"](ids_of(batch)' in incident.source


def test_persistent_workers_after_an_abandoned_epoch(protect):
    protected = protect("skip")
    data = DataLoader(sequences(), 4, shuffle=True, num_workers=2, persistent_workers=True)
    next(iter(data))
    look_up((batch for _ in range(2) for batch in data), "cpu")
    assert [each.samples for each in protected.incidents] == [GUILTY, GUILTY]


def test_every_guilty_sample_is_named_and_a_subset_is_resolved(device, protect):
    protected, data = protect(), sequences()
    data[23][0] = 51
    incident = protected.incident_of(lambda: look_up(DataLoader(Subset(data, range(20, 40)), 8), device))
    assert (incident.samples, incident.value) == ([1, 3], 53)
    assert incident.details == [
        "It comes from samples 1 and 3 of the dataset, a Subset; in the full dataset that is 21 and 23."
    ]


class Stream(IterableDataset):
    def __iter__(self):
        return iter(sequences())


@pytest.mark.parametrize("data", [sequences, lambda: DataLoader(Stream(), 8), lambda: list(DataLoader(sequences(), 8))])
def test_samples_are_null_without_an_indexed_loader(data, device, protect):
    incident = protect().incident_of(lambda: look_up(data(), device))
    assert (incident.value, incident.samples, incident.samples_exact) == (53, None, None)


def test_an_index_that_the_model_computed_blames_no_single_sample(device, protect):
    data = torch.zeros(16, 60, dtype=torch.long)
    data[3, 0] = 59  # The same as the largest position, by chance.
    protected = protect()
    incident = protected.incident_of(lambda: look_up(DataLoader(data, 8), device, lambda b: torch.arange(b.shape[1])))
    assert (incident.samples, incident.samples_exact) == (list(range(8)), False)
    assert incident.advice[0] == (
        "The indices count 0, 1, 2, ... so they are positions: cut sequences to 50, or enlarge the table to 60."
    )


def test_looking_for_the_sample_leaves_the_random_numbers_alone(protect):
    def noisy(samples):
        return torch.stack(samples) + 0 * int(random.random() + torch.rand(()))

    def random_state_after(data):
        random.seed(0)
        look_up(DataLoader(data, 8, collate_fn=noisy), "cpu")
        return random.random(), torch.rand(())

    expected = random_state_after([ids.clamp(max=49) for ids in sequences()])
    protected = protect("skip")
    assert_same(random_state_after(sequences()), expected)
    assert protected.incidents[0].samples == GUILTY


def classify(labels, device, batch_size=8, features=None):
    features = torch.ones(len(labels), 2) if features is None else features
    data, criterion = DataLoader(TensorDataset(features, torch.tensor(labels)), batch_size), nn.CrossEntropyLoss()
    fit(data, lambda model, b: criterion(model(b[0].to(device)), b[1].to(device)), nn.Linear(2, 3), device)


@pytest.mark.parametrize(
    ("labels", "advice"),
    [
        ([1, 2, 3, 1], "The labels seem to count from 1, and must count from 0: subtract 1, to get 0 to 2."),
        ([0, 2, 3, 1], "If 3 is a real label, there are more than 3 classes: give the model at least 4 outputs."),
        ([0, 1, 255, 1], "255 is a common ignore value, but this loss ignores -100: pass ignore_index=255."),
        ([0, -100, -1, 1], "-1 is a common ignore value, but this loss ignores -100: pass ignore_index=-1."),
    ],
)
def test_advice_for_labels(labels, advice, device, protect):
    incident = protect().incident_of(lambda: classify(labels, device))
    assert incident.summary == f"CrossEntropyLoss got label {labels[2]}; it takes 0 to 2, or -100 to ignore."
    assert (incident.cause, incident.op, incident.module) == ("label-out-of-range", "cross_entropy_loss", None)
    assert (incident.samples, incident.size) == ([2], 3)
    assert incident.advice[0].startswith(advice)


def test_advice_for_a_token(device, protect):
    incident = protect().incident_of(lambda: look_up(DataLoader(sequences(), 8), device))
    assert "past the vocabulary" in incident.advice[0]
    assert "at least 54 rows" in incident.advice[0]


def test_advice_for_logits_given_as_probabilities(device, protect):
    def loss_of(model, x):
        return F.binary_cross_entropy(model(x.to(device)) + 9, torch.ones(1, device=device))

    incident = protect().incident_of(lambda: fit([torch.zeros(2)], loss_of, nn.Linear(2, 1), device))
    assert (incident.cause, incident.value > 8) == ("probability-out-of-range", True)
    assert "BCEWithLogitsLoss" in incident.advice[0]


def test_nan_in_the_data_names_its_sample(device, protect):
    features = torch.ones(16, 2)
    features[11, 1] = math.nan
    incident = protect().incident_of(lambda: classify([0] * 16, device, features=features))
    assert (incident.cause, incident.phase, incident.step) == ("non-finite", "forward", 1)
    assert (incident.samples, incident.samples_exact) == ([11], True)


def test_an_op_in_a_module_names_the_module_through_wrappers(device, protect):
    class Router(nn.Linear):
        def forward(self, ids):
            return self.weight.gather(0, ids)

    model = nn.DataParallel(nn.Sequential(nn.Sequential(Router(1, 4))))
    ids = torch.tensor([[4]], device=device)
    incident = protect().incident_of(lambda: fit([ids], lambda model, ids: model.module(ids).sum(), model, device))
    assert incident.summary == "gather in module 0.0, a Router(1, 4), got index 4; it takes 0 to 3 along dimension 0."


def test_on_the_cpu_torchs_own_exception_is_raised(protect):
    protect()
    with pytest.raises(IndexError) as caught:
        look_up(DataLoader(sequences(), 8), "cpu")
    assert (type(caught.value), str(caught.value)) == (IndexError, "index out of range in self")
    if sys.version_info >= (3, 11):  # Older exceptions take no notes.
        (note,) = caught.value.__notes__
        assert "sample 21" in note


def test_an_error_in_a_dataset_has_phase_data(protect):
    class Lookup:
        def __len__(self):
            return 8

        def __getitem__(self, sample):
            return torch.arange(7)[torch.tensor([sample])]

    for loader in DataLoader(Lookup(), 4), DataLoader(Lookup(), 4, num_workers=1, multiprocessing_context="fork"):
        protected = protect("skip")
        incident = protected.incident_of(lambda loader=loader: look_up(loader, "cpu"))
        assert (incident.cause, incident.phase, incident.samples) == ("index-out-of-range", "data", [7])
        protected.close()


@pytest.mark.parametrize(
    ("layer", "shape", "summary"),
    [
        (nn.Linear(6, 2), (4, 5), "a Linear(6, 2), got shape (4, 5); it takes (..., 6)."),
        (nn.Conv2d(3, 2, 1), (1, 8, 8, 3), "got shape (1, 8, 8, 3); it takes (batch, 3, height, width)."),
        (nn.BatchNorm1d(3), (2, 5), "got shape (2, 5); it takes (batch, 3, ...)."),
        (nn.LayerNorm(3), (2, 5), "got shape (2, 5); it takes (..., 3)."),
        (nn.GRU(3, 2, batch_first=True), (1, 2, 5), "got shape (1, 2, 5); it takes (batch, length, 3)."),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_shape_error_names_the_module_and_the_shapes(layer, shape, summary, device, protect):
    model = nn.ModuleDict({"encoder": nn.Sequential(nn.Identity(), layer)})
    data = [torch.ones(shape, device=device)]
    incident = protect().incident_of(lambda: fit(data, lambda model, x: model["encoder"](x), model, device))
    assert (incident.cause, incident.module, incident.phase) == ("shape-mismatch", "encoder.1", "forward")
    assert incident.summary.endswith(summary)
