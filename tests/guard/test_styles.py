"""Scripts in less common styles: healthy ones are left alone, and nothing false is said of the others."""

import itertools
import math

import psutil
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from support.protected import assert_same, state_of

WITH_TORCHSCRIPT = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def test_an_abandoned_trials_gradients_do_not_stop_the_next(device, protect):
    protected, trials = protect(), []
    for factor in (math.nan, 1.0):
        model = nn.Linear(2, 1).to(device)
        trials.append(optimizer := torch.optim.SGD(model.parameters()))
        (model.weight.sum() * factor).backward()
        if factor == 1:
            optimizer.step()
    assert (protected.incidents, protected.steps) == ([], 1)


def test_an_overflow_in_one_optimizer_does_not_stop_another_without_a_scaler(device, protect):
    protected = protect()
    scaled, plain = nn.Linear(2, 1).to(device), nn.Linear(2, 1).to(device)
    optimizers = [torch.optim.SGD(each.parameters()) for each in (scaled, plain)]
    scaler = torch.amp.GradScaler(device)
    for _ in range(3):
        optimizers[0].zero_grad()
        scaler.scale(scaled.weight.sum() * 1e38).backward()
        scaler.step(optimizers[0])
        scaler.update()
        update(optimizers[1], plain.weight.sum())
    assert (protected.incidents, protected.steps) == ([], 3)


def test_old_batches_hold_no_file_descriptors(protect):
    def most_descriptors():
        options = {"num_workers": 1, "multiprocessing_context": "fork"}
        data = DataLoader(range(24), 2, collate_fn=lambda _: [torch.ones(2) for _ in range(30)], **options)
        return max(psutil.Process().num_fds() for _ in data)

    before = most_descriptors()
    protect()
    assert most_descriptors() < before + 60


def fetching_ahead(loader, count):
    iterator = iter(loader)
    while group := list(itertools.islice(iterator, count)):
        yield from group


def one_ahead(loader):
    return (batch for batch, _ in itertools.pairwise(itertools.chain(loader, [None])))


def in_groups(loader):
    return fetching_ahead(loader, 4)


@pytest.mark.parametrize(
    ("wrap", "guilty", "suspects"),
    [
        (one_ahead, 9, [9, 10]),
        (one_ahead, 15, None),  # By then the loader's iterator is gone, and its batches are no longer in hand.
        (in_groups, 9, [8, 9, 10, 11]),
        (in_groups, 15, [12, 13, 14, 15]),
    ],
)
def test_a_wrapper_that_fetches_ahead(wrap, guilty, suspects, device, protect):
    protected, table = protect(), nn.Embedding(20, 2).to(device)
    optimizer = torch.optim.SGD(table.parameters())

    def train(ids_of):
        for ids in wrap(DataLoader([77 if n == guilty else n for n in range(16)])):
            update(optimizer, table(ids_of(ids).to(device)).sum())

    incident = protected.incident_of(lambda: train(lambda ids: ids))
    assert (incident.samples, incident.samples_exact) == ([guilty], True)
    incident = protected.incident_of(lambda: train(lambda ids: ids + 1))  # Now no batch holds the value.
    assert not incident.samples_exact
    assert incident.samples == suspects


def test_a_buffer_set_after_a_good_step_survives_the_next_bad_one(device, protect):
    protect("skip")
    model = nn.Linear(1, 1).to(device)
    model.register_buffer("mask", torch.ones(2, device=device))
    optimizer = torch.optim.SGD(model.parameters())
    for step, x in enumerate(DataLoader(torch.tensor([[1.0], [1.0], [math.nan]]))):
        update(optimizer, model(x.to(device)).square().sum())
        if step == 1:
            model.mask[0] = 0
    assert model.mask.tolist() == [0, 1]


class Centering(nn.Module):
    def __init__(self, persistent):
        super().__init__()
        self.register_buffer("center", torch.zeros(2), persistent=persistent)

    def forward(self, x):
        self.center = 0.9 * self.center + 0.1 * x.detach().mean(0)
        return x - self.center


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.BatchNorm1d(2).requires_grad_(False),
        lambda: nn.LazyBatchNorm1d(affine=False),
        pytest.param(lambda: torch.jit.script(nn.BatchNorm1d(2)), marks=WITH_TORCHSCRIPT),
        lambda: Centering(persistent=True),
        lambda: Centering(persistent=False),
    ],
    ids=["frozen", "lazy", "scripted", "no parameters", "not persistent"],
)
def test_buffers_outside_the_trained_model_are_rolled_back(make, protect, capfd):
    def train(data):
        torch.manual_seed(0)
        front, head = make(), nn.LazyLinear(1)
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        for x in DataLoader(data, None):
            update(optimizer, head(front(x)).square().sum())
        return [*front.buffers(), state_of(head)]

    good = list(torch.randn(4, 3, 2))
    expected = train(good)
    protect("skip")
    assert_same(train([*good[:2], good[0] * math.nan, *good[2:]]), expected)
    assert "failed" not in capfd.readouterr().err


@pytest.mark.parametrize("earlier", ["a look at the data", "an earlier fold"])
def test_under_skip_preparing_data_is_never_swapped(earlier, device, protect):
    protect("skip")
    model = nn.Linear(1, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    if earlier == "an earlier fold":
        update(optimizer, model.weight.sum())
    else:
        next(iter(DataLoader(range(4))))
    with pytest.raises(RuntimeError):
        F.one_hot(torch.tensor([7], device=device), 3)


def test_under_skip_an_op_ahead_of_the_model_is_part_of_the_step(device, protect):
    protected, model = protect("skip"), nn.Linear(3, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    for label in (0, 1, 7, 2):
        update(optimizer, model(F.one_hot(torch.tensor([label], device=device), 3).float()).sum())
    assert [(each.action, each.step) for each in protected.incidents] == [("skipped", 2)]


def test_gradients_accumulated_by_hand_are_dropped(device, protect):
    protect("skip")
    table = nn.Embedding(5, 2).to(device)
    optimizer, before = torch.optim.SGD(table.parameters(), lr=1), state_of(table)
    table.weight.grad = sum(
        torch.autograd.grad(table(ids.to(device)).sum(), table.weight)[0] for ids in DataLoader([9, 1])
    )
    optimizer.step()
    assert_same(state_of(table), before)


def test_gradients_can_be_logged_after_a_skipped_step(device, protect):
    protect("skip")
    model = nn.Linear(1, 1).to(device)
    update(torch.optim.SGD(model.parameters()), model.weight.sum() * math.nan)
    assert model.weight.grad.norm() == 0


def test_a_nan_step_that_the_script_drops_itself_is_no_incident(device, protect):
    protected, model = protect(), nn.Linear(1, 1).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    for factor in (1.0, math.nan, 1.0):
        optimizer.zero_grad()
        (model.weight.sum() * factor).backward()
        if factor == 1:
            optimizer.step()
    assert protected.incidents == []


def test_the_scripts_own_nan_check_leaves_clean_buffers_to_rescue(protect):
    protected, model = protect(), nn.BatchNorm1d(2)
    optimizer = torch.optim.SGD(model.parameters())

    def train():
        for x in DataLoader([torch.randn(3, 2), torch.full((3, 2), math.nan)], None):
            loss = model(x).sum()
            assert loss.isfinite()
            update(optimizer, loss)

    protected.incident_of(train)
    assert model.running_mean.isfinite().all()


@pytest.mark.filterwarnings("ignore:`torch.jit")
@WITH_TORCHSCRIPT
def test_a_scripted_model_keeps_the_facts(protect):
    protected, table = protect(), torch.jit.script(nn.Embedding(5, 2))
    incident = protected.incident_of(lambda: [table(ids) for ids in DataLoader([1, 2, 9], 3)])
    assert (incident.op, incident.value, incident.samples) == ("embedding", 9, [2])


def test_a_batch_that_was_only_looked_at_is_not_blamed(protect):
    protected, table = protect(), nn.Embedding(5, 2)
    optimizer, iterator = torch.optim.SGD(table.parameters()), iter(DataLoader([0, 1]))
    next(iterator)
    incident = protected.incident_of(lambda: [update(optimizer, table(torch.tensor(n)).sum()) for n in (1, 2, 9)])
    assert (incident.value, incident.samples) == (9, None)
