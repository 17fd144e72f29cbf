"""Naming the sample behind an error of a dataset or a collate function, with and without workers."""

import json
import os

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate

WORKERS = pytest.mark.parametrize("workers", [0, 1])


class Data:
    """Has `odd()` in the place of sample 21."""

    def __init__(self, odd, usual=lambda index: (torch.ones(3), index % 5)):
        self.odd, self.usual = odd, usual

    def __len__(self):
        return 32

    def __getitem__(self, index):
        return self.odd() if index == 21 else self.usual(index)


def incident_of(protect, dataset, workers, **options):
    def train():
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in batches:
            model(torch.ones(1)).backward()
            optimizer.step()

    protected, context = protect(), "fork" if workers else None
    batches = iter(DataLoader(dataset, 8, num_workers=workers, multiprocessing_context=context, **options))
    incident = protected.incident_of(train)
    if workers:
        batches._shutdown_workers()  # It takes the garbage collector five seconds.
    assert [each.samples for each in protected.incidents] == [incident.samples], "the record differs"
    return incident


def read(path):
    with open(path) as file:
        return json.load(file)


@WORKERS
def test_a_damaged_file_is_named_and_read_only_once(workers, protect, tmp_path):
    (tmp_path / "cut.json").write_text("[1, ")

    def odd():
        os.mkdir(tmp_path / "tried")  # A second try would fail in another way.
        return read(tmp_path / "cut.json")

    incident = incident_of(protect, Data(odd), workers)
    assert (incident.samples, incident.samples_exact, incident.phase) == ([21], True, "data")
    assert "cut.json (4 B)" in incident.details[-1]


@WORKERS
def test_the_sample_of_a_subset_of_a_subset(workers, protect):
    incident = incident_of(protect, Subset(Subset(Data(lambda: 1 / 0), range(10, 32)), range(21, 0, -1)), workers)
    assert incident.details == ["It comes from sample 10 of the dataset, a Subset; in the full dataset that is 21."]


class LoadsBatches(Data):
    def __getitems__(self, indices):
        return [Data.__getitem__(Data(self.odd), index) for index in indices]


class ChangesItsIndex(Data):
    def __getitem__(self, index):
        index = index + 1
        return self.odd() if index == 22 else self.usual(index)


@pytest.mark.parametrize("kind", [LoadsBatches, ChangesItsIndex])
def test_a_dataset_whose_frames_do_not_show_the_index(kind, protect):
    incident = incident_of(protect, kind(lambda: 1 / 0), 1)
    assert (incident.samples, incident.samples_exact) == ([21], True)


@WORKERS
@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (None, "Sample 21 is None, where the others are each a sequence of 2 items."),
        ((torch.ones(3), None), "Sample 21 has None at [1], where the others have a number."),
        (
            (torch.ones(2), 0),
            "Sample 21 has a tensor of shape (2,) at [0], where the others have a tensor of shape (3,).",
        ),
    ],
)
def test_a_sample_that_is_unlike_the_others(odd, words, workers, protect):
    incident = incident_of(protect, Data(lambda: odd), workers)
    assert (incident.samples, incident.samples_exact, incident.details[-1]) == ([21], True, words)


def test_samples_that_all_differ_blame_none(protect):
    incident = incident_of(protect, Data(None, lambda index: torch.ones(index + 1)), 0)
    assert (incident.samples, incident.samples_exact) == (list(range(8)), False)
    assert incident.details[-1].startswith("The samples differ: sample 0 is a tensor of shape (1,), sample 1 is")


def sorts_and_pads(samples):
    samples.sort(key=lambda sample: -len(sample["ids"]))
    return pad_sequence([sample.pop("ids") for sample in samples]), torch.stack([each["image"] for each in samples])


@WORKERS
def test_an_odd_shape_under_a_collate_function_that_sorts_and_pads(workers, protect):
    def sample(index, channels=3):
        return {"ids": torch.ones(9 if index == 22 else 4), "image": torch.ones(channels, 2)}

    incident = incident_of(protect, Data(lambda: sample(21, channels=1), sample), workers, collate_fn=sorts_and_pads)
    assert (incident.samples, incident.samples_exact) == ([21], True)
    assert incident.details[-1].startswith("Sample 21 has a tensor of shape (1, 2) at ['image']")
    assert not any("Probably" in detail for detail in incident.details)


def mixes_pairs(samples):
    assert len(samples) % 2 == 0
    x, labels = default_collate(samples)
    targets = torch.zeros(len(labels), 5).scatter_(1, labels[:, None], 1.0)
    return x, (targets + targets.flip(0)) / 2


@WORKERS
def test_a_bad_label_under_mixup(workers, protect):
    incident = incident_of(protect, Data(lambda: (torch.ones(3), 5)), workers, collate_fn=mixes_pairs)
    assert (incident.samples, incident.samples_exact, incident.value, incident.size) == ([21], True, 5, 5)
    assert "label 5; it takes 0 to 4" in incident.advice[0]
    assert "scatter_" in incident.source


class Stream(IterableDataset):
    def __iter__(self):
        return map(Data(lambda: None).__getitem__, range(32))


def test_an_iterable_dataset_has_only_places_in_the_batch(protect):
    incident = incident_of(protect, Stream(), 1)
    assert incident.samples is None
    assert incident.details[-1].startswith("Probably this is why: item 5 of the batch is None")


STUCK = """
    import ctypes, sys, threading, torch
    lock = threading.Lock()
    class Data:
        def __len__(self): return 32
        def __getitem__(self, index):
            if index == 21 and sys.argv[1] == "holds": ctypes.PyDLL(None).sleep(600)
            if index == 21: lock.acquire(), lock.acquire()
            return torch.ones(2)
    if __name__ == "__main__":
        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for x in torch.utils.data.DataLoader(Data(), 4, {options}):
            model(x).sum().backward()
            optimizer.step()
"""
FORKED = "num_workers=2, multiprocessing_context='fork'"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("how", "options", "line", "is_exact"),
    [
        ("waits", FORKED, "lock.acquire()", True),
        ("holds", FORKED, "PyDLL", False),
        ("waits", "", "lock.acquire()", True),
    ],
)
def test_a_stuck_loader_shows_the_line_and_the_sample(how, options, line, is_exact, project):
    result = project.relight(
        "run", "--hang-timeout", 2, "--dir", "run", project.write(STUCK.format(options=options)), how
    )
    (incident,) = project.report("run")["incidents"]
    assert (result.returncode, incident["cause"], incident["line"]) == (124, "hang", project.line_of(line))
    assert (21 in incident["samples"], incident["samples_exact"]) == (True, is_exact)
    assert f"line {project.line_of(line)}, in __getitem__" in (project.path / "run/ranks/0/stack.txt").read_text()


@pytest.mark.slow
def test_a_loaders_own_timeout_shows_the_workers_line(project):
    project.relight("run", project.write(STUCK.format(options=f"{FORKED}, timeout=3")), "waits")
    (incident,) = project.report()["incidents"]
    assert (incident["line"], incident["samples"]) == (project.line_of("lock.acquire()"), [21])
    assert "It waits for worker 1, which is at that line, loading sample 21." in incident["details"]


@pytest.mark.slow
def test_a_spawned_worker_names_its_sample(project):
    source = STUCK.format(options="num_workers=1, multiprocessing_context='spawn'")
    project.relight("run", project.write(source.replace("lock.acquire(), lock.acquire()", "1 / 0")), "fails")
    assert project.report()["incidents"][0]["details"] == ["It comes from sample 21 of the dataset."]


@pytest.mark.slow
def test_the_sample_that_crashes_a_worker(project):
    """The batches are lists. A worker that dies while it hands a tensor over gives only a ConnectionResetError."""
    source = STUCK.format(options=f"{FORKED}, collate_fn=list").replace("torch.ones(2)", "[1.0, 1.0]")
    source = source.replace("lock.acquire(), lock.acquire()", "ctypes.string_at(0)")
    project.relight("run", project.write(source.replace("model(x)", "model(torch.tensor(x))")), "crashes")
    (incident,) = project.report()["incidents"]
    assert (incident["samples"], incident["samples_exact"]) == ([21], True)
