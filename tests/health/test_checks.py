"""Each check warns of its bug, leaves a note for what may be meant, and is silent on a healthy training."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler, get_worker_info

from relight.health.checks.table import CHECKS
from relight.incidents.causes.catalogue import CAUSES
from relight.record import switches
from relight.record.events.reader import read_run_state
from support.ranks import ON_LOOPBACK


class Net(nn.Module):
    def __init__(self, between=lambda hidden: hidden):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 16))
        self.head, self.between = nn.Linear(16, 4), between

    def forward(self, x):
        return self.head(self.between(self.body(x)))


def train(model=None, parameters=None, *, steps=40, rate=1e-3, clear=None, before=None, loss_of=None, batches=None):
    model = model or Net()
    optimizer = torch.optim.AdamW(parameters(model) if parameters else model.parameters(), lr=rate)
    like = next(model.parameters())
    for step, x in enumerate(batches or (torch.randn(16, 8) for _ in range(steps))):
        if before:
            before(step, model, optimizer)
        x = x.to(like)
        loss = (loss_of or F.cross_entropy)(model(x), x[:, :4].argmax(1))
        clear(model) if clear else optimizer.zero_grad()
        loss.backward()
        optimizer.step()


class OwnDropout(nn.Linear):
    def forward(self, x):
        return F.dropout(super().forward(x), training=self.training)


def evaluates_once(step, model, _):
    model.train(step < 20)


def with_unused_head():
    model = Net()
    model.pooler = nn.Linear(4, 4)
    return model


def with_frozen_body():
    model = Net()
    model.body.requires_grad_(False).eval()
    return model


def rate_of(schedule):
    return lambda step, _, optimizer: optimizer.param_groups[0].update(lr=schedule(step))


def zero_through_data(model):
    for weight in model.parameters():
        if weight.grad is not None:
            weight.grad.data.zero_()


def master_weights():
    model = Net().bfloat16()
    masters = [weight.detach().float().requires_grad_() for weight in model.parameters()]
    optimizer = torch.optim.AdamW(masters)
    for _ in range(40):
        model.zero_grad()
        model(torch.randn(16, 8).bfloat16()).square().mean().backward()
        for master, weight in zip(masters, model.parameters(), strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for master, weight in zip(masters, model.parameters(), strict=True):
            weight.data.copy_(master)


def gradients_copied_in():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight)
    for _ in range(40):
        gradients = torch.autograd.grad(model(torch.randn(16, 8)).square().mean(), list(model.parameters()))
        for weight, gradient in zip(model.parameters(), gradients, strict=True):
            weight.grad.copy_(gradient)
        optimizer.step()


def accumulating():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(120):
        model(torch.randn(16, 8)).square().mean().backward()
        if step % 3 == 2:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)


class Noisy(Dataset):
    def __init__(self, draw, generator=None):
        self.draw, self.augment = draw, SimpleNamespace(generator=generator)

    def __len__(self):
        return 64

    def __getitem__(self, index):
        return torch.full((8,), float(self.draw(self.augment.generator, index)))


def from_workers(dataset, start=None):
    loader = DataLoader(dataset, 8, shuffle=True, num_workers=2, worker_init_fn=start, multiprocessing_context="fork")
    train(batches=(batch for _ in range(3) for batch in loader))


def own(generator, index):
    return sum(generator.random() for _ in range(1 + index % 3))


def reseeded(generator, index):
    generator.seed(index)
    return generator.random()


def seed_own(_):
    get_worker_info().dataset.augment.generator.seed(get_worker_info().seed)


def distributed_sampler(*, sets_epoch):
    data = torch.randn(128, 8)
    loader = DataLoader(data, 16, sampler=(sampler := DistributedSampler(data, 1, 0)))
    train(batches=(batch for epoch in range(3) if not sampler.set_epoch(epoch * sets_epoch) for batch in loader))


BUGS = {
    "a head is left out": ("not-in-optimizer", "of head get", lambda: train(parameters=lambda m: m.body.parameters())),
    "the optimizer has another copy": (
        "not-in-optimizer",
        "body and head",
        lambda: train(parameters=lambda _: Net().parameters()),
    ),
    "a detach": ("no-gradient", "of body are", lambda: train(Net(torch.detach))),
    "no zero_grad": ("gradients-never-cleared", "AdamW", lambda: train(clear=id)),
    "zero_grad of a part": (
        "gradients-never-cleared",
        "of head are",
        lambda: train(clear=lambda m: m.body.zero_grad()),
    ),
    "the schedule runs out": (
        "learning-rate-zero",
        "since step 9,",
        lambda: train(steps=70, before=rate_of(lambda step: 0.01 * (step < 9))),
    ),
    "the schedule never starts": ("learning-rate-zero", "since step 0,", lambda: train(rate=0)),
    "nothing is supervised": (
        "no-learning-signal",
        "The loss and all",
        lambda: train(loss_of=lambda out, _: (out * 0).sum()),
    ),
    "a rounded output": (
        "no-learning-signal",
        "All gradients",
        lambda: train(loss_of=lambda out, _: out.round().sum() + 1),
    ),
    "bfloat16 at a low rate": ("updates-round-away", "bfloat16", lambda: train(Net().bfloat16(), rate=1e-6)),
    "eval() stays": (
        "left-in-eval-mode",
        "Dropout",
        lambda: train(before=evaluates_once),
    ),
    "eval() stays, without a Dropout": (
        "left-in-eval-mode",
        "OwnDropout",
        lambda: train(nn.Sequential(OwnDropout(8, 4)), before=evaluates_once),
    ),
    "a Generator": (
        "same-randomness-in-workers",
        "dataset.augment.generator",
        lambda: from_workers(Noisy(own, np.random.default_rng(1))),
    ),
    "a Random": ("same-randomness-in-workers", "every worker", lambda: from_workers(Noisy(own, random.Random(1)))),
    "a torch.Generator": (
        "same-randomness-in-workers",
        "every worker",
        lambda: from_workers(Noisy(lambda each, _: torch.rand((), generator=each), torch.Generator())),
    ),
    "a seed for each worker": (
        "same-randomness-in-workers",
        "np.random are the same in every epoch",
        lambda: from_workers(Noisy(lambda *_: np.random.rand()), np.random.seed),
    ),
    "no set_epoch": ("same-order-each-epoch", "DistributedSampler", lambda: distributed_sampler(sets_epoch=False)),
}
MAY_BE_MEANT = {
    "a linear probe": ("of body get gradients", lambda: train(parameters=lambda model: model.head.parameters())),
    "an unused head": ("of pooler are trainable", lambda: train(with_unused_head())),
    "eval mode throughout": ("in eval mode", lambda: train(Net().eval())),
    "a trial of a few steps": ("not cleared", lambda: train(steps=8, clear=id)),
}
HEALTHY = {
    "plain": train,
    "a frozen body": lambda: train(with_frozen_body()),
    "zeroed through .data": lambda: train(clear=zero_through_data),
    "gradients are copied in": gradients_copied_in,
    "accumulation": accumulating,
    "master weights": master_weights,
    "bfloat16 with a warm-up": lambda: train(Net().bfloat16(), before=rate_of(lambda step: min(1e-2, 1e-8 * 3**step))),
    "a schedule that ends at 0": lambda: train(before=rate_of(lambda step: max(0, 36 - step) / 1e4)),
    "a loss that becomes 0": lambda: train(rate=0.05, loss_of=lambda out, _: (1 - out).relu().mean()),
    "workers with global generators": lambda: from_workers(
        Noisy(lambda *_: np.random.rand() + random.random() + torch.rand(()))
    ),
    "workers that are seeded": lambda: from_workers(Noisy(own, random.Random(1)), seed_own),
    "a seed for each sample": lambda: from_workers(Noisy(reseeded, random.Random(1))),
    "an unused generator": lambda: from_workers(Noisy(lambda _, index: index, random.Random(1))),
    "set_epoch": lambda: distributed_sampler(sets_epoch=True),
}


def findings_of(training, protect):
    protected = protect()
    torch.manual_seed(0)
    training()
    protected.training.finish()
    state = read_run_state(protected.folder)
    assert state.trainings.gaps == []
    return state.incidents, state.notes


@pytest.mark.parametrize("name", BUGS)
def test_a_bug_is_one_warning(name, protect):
    cause, words, training = BUGS[name]
    incidents, _ = findings_of(training, protect)
    (warning,) = [incident for incident in incidents if incident.cause == cause]
    assert (warning.action, words in warning.summary) == ("warned", True), warning.summary
    assert len(incidents) == (2 if "another copy" in name else 1)


@pytest.mark.parametrize("name", MAY_BE_MEANT)
def test_what_may_be_meant_is_only_a_note(name, protect, capfd):
    words, training = MAY_BE_MEANT[name]
    incidents, (note,) = findings_of(training, protect)
    assert (incidents, words in note, capfd.readouterr().err) == ([], True, "")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_training_gets_no_word(name, protect):
    assert findings_of(HEALTHY[name], protect) == ([], [])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_on_an_accelerator(dtype, protect, accelerator):
    incidents, _ = findings_of(lambda: train(Net().to(accelerator, dtype), rate=1e-6, clear=id), protect)
    expected = {"gradients-never-cleared", *["updates-round-away"] * (dtype is torch.bfloat16)}
    assert {incident.cause for incident in incidents} == expected


@pytest.mark.parametrize("value", ["gradients-never-cleared", "divergence, gradients-never-cleared", "all"])
def test_a_check_can_be_switched_off(value, protect, monkeypatch):
    monkeypatch.setenv("RELIGHT_CHECKS_OFF", value)
    assert findings_of(BUGS["no zero_grad"][2], protect) == ([], [])


def test_every_check_has_a_cause_and_a_switch():
    assert {check.name for check in CHECKS} | {"divergence", "memory-leak"} == set(switches.CHECKS) <= set(CAUSES)


def test_an_unknown_check_is_refused(project):
    result = project.relight("run", project.write("print(1)"), env={"RELIGHT_CHECKS_OFF": "leaks"})
    assert (result.returncode > 0, result.stdout) == (True, "")
    assert "RELIGHT_CHECKS_OFF names leaks. It takes all, or some of: divergence, memory-leak" in result.stderr


REPLICAS = {
    "healthy": ("DDP(model)", "", "trained(x)", None),
    "past the wrapper": ("DDP(model)", "", "model(x)", "model.module"),
    "beside the wrapper": ("DDP(model)", "scale", "trained(x) * scale", "wrap them"),
    "no wrapper": ("model", "", "model(x)", "wrap them"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", REPLICAS)
def test_replicas(name, project):
    trained, extra, output, words = REPLICAS[name]
    script = project.write(f"""
        import torch, torch.distributed as dist
        from torch.nn.parallel import DistributedDataParallel as DDP
        dist.init_process_group("gloo")
        torch.manual_seed(0)
        model, scale = torch.nn.Sequential(torch.nn.Linear(4, 4)), torch.ones((), requires_grad=True)
        trained, data = {trained}, torch.randn(640, 4)
        optimizer = torch.optim.SGD([*model.parameters(), {extra}], lr=0.01)
        for x in torch.utils.data.DataLoader(data, 8, sampler=torch.utils.data.DistributedSampler(data)):
            optimizer.zero_grad()
            ({output}).square().mean().backward()
            optimizer.step()
            dist.barrier()
        dist.destroy_process_group()
    """)
    result = project.relight("run", "--nproc=2", script, env=ON_LOOPBACK)
    report, causes = project.report(), ["replicas-drifted"] * bool(words)
    assert ([each["cause"] for each in report["incidents"]], report["notes"]) == (causes, []), result.stderr
    assert result.stderr.count(words or "relight:") == len(causes)
