"""Running a failed step again in a sandbox: the sample, the in-place write, and the op that made a NaN."""

import json
import math
import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

from relight.attribution.advice import NAN_ADVICE, advice_for_nan
from relight.replay.nan_trace import NanTrace
from relight.replay.trials import search


class Positions(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.zeros(5, 1)[: x.shape[1]]


def padded():
    sequences = [torch.ones(9 if index == 21 else 2 + index % 3, 1) for index in range(32)]
    return DataLoader(sequences, 8, collate_fn=lambda samples: pad_sequence(samples, batch_first=True))


def in_a_loop(model, optimizer, loader):
    for _turn, x in enumerate(loader):
        x = x * 2
        model(x).sum().backward()
        optimizer.step()


def with_next(model, optimizer, loader):
    batches = iter(loader)
    while True:
        model(next(batches) * 2).sum().backward()
        optimizer.step()


def through_a_library(model, optimizer, loader):
    def step(x):
        model(x).sum().backward()
        optimizer.step()

    list(map(step, loader))


def trained(protect, train, model, *args):
    protected = protect()
    return protected.incident_of(lambda: train(model, torch.optim.SGD(model.parameters(), lr=0.01), *args))


@pytest.mark.parametrize("train", [in_a_loop, with_next, through_a_library])
def test_the_one_sequence_that_is_too_long(train, protect):
    incident = trained(protect, train, Positions(1, 1), padded())
    assert (incident.cause, incident.step, incident.samples, incident.samples_exact) == (
        "shape-mismatch",
        2,
        [21],
        True,
    )
    assert not any("The batch held" in detail for detail in incident.details)


def test_on_an_accelerator_that_is_left_to_replay(accelerator, protect):
    def train(model, optimizer):
        for x in padded():
            (model(x.to(accelerator)) + torch.zeros(4, 1, device=accelerator)).sum().backward()
            optimizer.step()

    incident = trained(protect, train, nn.Linear(1, 1).to(accelerator))
    assert (incident.samples, incident.samples_exact) == (list(range(16, 24)), False)
    assert "relight replay" in incident.advice[-1]


@pytest.mark.parametrize(("condition", "samples"), [("(x == 21).any()", [21]), ("turn == 2", None)])
def test_the_scripts_own_check_blames_a_sample_only_if_it_is_about_one(condition, samples, protect):
    def train(model, optimizer):
        for turn, (x,) in enumerate(DataLoader(TensorDataset(torch.arange(32.0)[:, None]), 8)):  # noqa: B007
            if eval(condition):
                raise ValueError
            model(x).sum().backward()
            optimizer.step()

    assert trained(protect, train, nn.Linear(1, 1)).samples == samples


class Residual(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x).relu()
        hidden.data.mul_(1)
        hidden += x
        return hidden


@pytest.mark.parametrize(
    ("model", "op", "source", "advice"),
    [
        (lambda: Residual(1, 1), "add_", "hidden += x", "clone()"),
        (lambda: nn.Sequential(nn.Linear(1, 1), nn.Tanh(), nn.ReLU(True)), "relu_", "model(x)", "inplace=False"),
    ],
)
def test_an_in_place_error_points_at_the_write(model, op, source, advice, protect):
    incident = trained(protect, in_a_loop, model(), padded())
    assert (incident.cause, incident.op, incident.samples) == ("in-place-autograd", op, None)
    assert incident.source.startswith(source)
    assert advice in incident.advice[0]


def test_an_update_between_two_backward_passes(protect):
    def train(model, optimizer):
        for _ in range(3):
            score = model(torch.ones(1))
            score.sum().backward(retain_graph=True)
            optimizer.step()  # too early
            (-score).sum().backward()

    protected = protect()
    model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
    incident = protected.incident_of(lambda: train(model, torch.optim.SGD(model.parameters(), lr=0.1)))
    assert incident.summary.startswith("optimizer.step() writes in place to 1.weight of the Sequential")
    assert incident.source == "optimizer.step()  # too early"


def test_a_write_in_a_closure_is_not_the_optimizers(protect):
    def train(model, optimizer):
        def closure():
            scores = model(torch.ones(1)).exp()
            scores += 1
            scores.backward()

        optimizer.step(closure)

    incident = trained(protect, train, nn.Linear(1, 1))
    assert (incident.summary.split()[0], incident.source) == ("add_", "scores += 1")


def recurrent(model, optimizer, retain_graph):
    state = torch.ones(2)
    for _ in range(3):
        state = model(state)
        state.sum().backward(retain_graph=retain_graph)
        optimizer.step()  # of the step before


@pytest.mark.skipif(torch.__version__ < "2.10", reason="it does not give out saved tensors")
def test_weights_that_a_graph_from_an_earlier_step_needs(protect):
    incident = trained(protect, recurrent, nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), True)
    assert "needs 1.weight of the Sequential" in incident.details[0]
    assert re.match("Probably .* of the step before", incident.details[1])


def test_a_second_backward_pass_names_what_was_carried_over(protect):
    incident = trained(protect, recurrent, nn.Linear(2, 2), False)
    assert incident.cause == "backward-twice"
    assert incident.details[-1].startswith("Probably it is the graph behind state, which")


def test_a_second_backward_pass_in_one_step_names_the_first(protect):
    def train(model, optimizer):
        for x in padded():
            hidden = model(x).exp()
            hidden.sum().backward()  # the first
            hidden.mean().backward()

    assert trained(protect, train, nn.Linear(1, 1)).details[-1].endswith("# the first")


ROOT = """
    import torch
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    for x in torch.utils.data.DataLoader((torch.arange(32.0)[:, None] - 21).abs(), 8):
        length = model(x).square().sqrt()
        length.sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_a_nan_is_traced_to_its_op_and_its_sample(project):
    result = project.relight("run", project.write(ROOT))
    (incident,) = project.report()["incidents"]
    assert (incident["op"], incident["samples"], incident["samples_exact"]) == ("sqrt", [21], True)
    assert f"the backward pass of sqrt made the first infinity.\n  train.py:{project.line_of('sqrt')} " in result.stderr
    assert "root's slope" in incident["advice"][0]


def test_a_nan_that_is_refused_as_a_probability(protect):
    def train(model, optimizer):
        for x in DataLoader((torch.arange(32.0)[:, None] - 21).abs(), 8):
            F.binary_cross_entropy(model(x / x).sigmoid(), torch.ones(8, 1)).backward()
            optimizer.step()

    incident = trained(protect, train, nn.Linear(1, 1))
    assert (incident.op, incident.samples) == ("binary_cross_entropy", [21])
    assert "division by 0" in incident.advice[0]


def gradient(function, *values):
    x = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0]


def adam_in_half():
    weight = nn.Parameter(torch.ones(1, dtype=torch.float16))
    weight.grad = torch.zeros_like(weight)
    torch.optim.Adam([weight]).step()
    return weight


def masked():
    return torch.ones(2).masked_fill(torch.tensor(True), -math.inf)


NANS = [
    ("Look at eps", adam_in_half),
    ("as in a mask", lambda: masked().sum()),
    ("logsumexp or softplus", lambda: torch.tensor(200.0).exp()),
    ("65504", lambda: torch.tensor(300.0).half().square()),
    ("lower the learning rate", lambda: torch.tensor(1e30) ** 2),
    ("lower the learning rate", lambda: torch.full((2, 2), 1e30) @ torch.tensor([[1e30], [-1e30]])),
    ("of one element", lambda: torch.ones(1).std()),
    ("input is empty", lambda: torch.ones(0).mean()),
    ("every label is ignored", lambda: F.cross_entropy(torch.ones(1, 2), torch.tensor([-100]))),
    ("every place is masked", lambda: masked().log_softmax(0)),
    ("negative number has no root", lambda: torch.tensor(-1.0) ** 0.5),
    ("root's slope", lambda: gradient(lambda x: x**0.5, 0.0)),
    ("input above 0", lambda: torch.zeros(1).log() * 0),
    ("input above -1", lambda: torch.tensor(-2.0).log1p()),
    ("inside 0 and 1", lambda: torch.ones(1).logit()),
    ("division by 0", lambda: torch.zeros(1) / torch.zeros(1)),
    ("inside -1 and 1", lambda: gradient(torch.acos, 1.0)),
    ("just above 1", lambda: torch.zeros(1).acosh()),
    ("no slope at the origin", lambda: gradient(lambda x: torch.atan2(x[0], x[1]), 1e-23, 3e-23)),
    ("eigenvalues", lambda: gradient(lambda x: torch.linalg.eigh(x.diag())[1], 1.0, 1.0)),
    ("0 times infinity", lambda: masked() * 0),
    ("range of that op's inputs", lambda: torch.tensor(-1.0).lgamma()),
]


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.parametrize(("words", "make"), NANS)
def test_the_advice_fits_the_op(words, make):
    with NanTrace() as trace:
        origin = trace.origin_of(make())
    assert words in advice_for_nan(origin)


def test_every_row_of_that_advice_has_a_case():
    assert [row.advice for row in NAN_ADVICE if not any(words in row.advice for words, _ in NANS)] == []


SIDE_EFFECTS = """
    import multiprocessing, os, subprocess, sys, torch, numpy as np
    log, count = open("held.log", "w", buffering=1), multiprocessing.Value("i", 0)
    mapped = np.memmap("mapped", mode="w+", shape=1)
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    def quietly(action):
        try: action()
        except Exception: pass
    def train():
        for x in torch.utils.data.DataLoader(torch.arange(16.0)[:, None], 4):
            print("turn", flush=True), print("turn", file=log), print("turn", file=open("opened.log", "a"))
            count.value += 1
            mapped[0] += 1
            torch.save(count.value, "saved.pt")
            quietly(lambda: torch._C.PyTorchFileWriter(f"native-{count.value}") if sys.argv[1:] else None)
            quietly(lambda: os.mkdir(f"folder-{count.value}"))
            quietly(lambda: subprocess.run("echo turn >> program.log", shell=True))
            assert not (x == 9).any()
            model(x).sum().backward()
            optimizer.step()
    import atexit
    atexit.register(lambda: print(count.value, mapped[0], torch.load("saved.pt")))
    train()
"""


@pytest.mark.slow
def test_the_trials_leave_no_trace(project):
    has_landlock = project.python("-c", "import relight.util.linux as l; l.forbid_writing_files()").returncode == 0
    result = project.relight("run", project.write(SIDE_EFFECTS), *["native"] * has_landlock)
    assert project.report()["incidents"][0]["samples"] == [9], result.stderr
    assert result.stdout == "turn\n" * 3 + "3 3 3\n"
    assert {(project.path / f"{name}.log").read_text() for name in ("held", "opened", "program")} == {"turn\n" * 3}
    assert not list(project.path.glob("*-4"))


@pytest.mark.parametrize(("blocking", "limit"), [(True, "_IDLE_LIMIT_S"), (False, "_TIME_LIMIT_S")])
def test_a_trial_that_never_ends_is_given_up(blocking, limit, protect, monkeypatch):
    def train(model, optimizer):
        lock = threading.Lock()
        for x in padded():
            while not lock.acquire(blocking):
                pass
            model(x * 2).sum().backward()
            lock.release()
            optimizer.step()

    monkeypatch.setattr(search, "_TIME_LIMIT_S", math.inf)
    monkeypatch.setattr(search, limit, 0.2)
    assert trained(protect, train, Positions(1, 1)).samples == list(range(16, 24))


IN_PLACE = """
    import os, torch
    model = torch.nn.Linear(2, 2).to(os.environ["DEVICE"])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.utils.data.DataLoader(torch.ones(8, 2), 2):
        scores = model(x.to(os.environ["DEVICE"])).exp()
        scores /= 2
        scores.sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
def test_after_a_run_on_an_accelerator_replay_names_the_write(accelerator, project):
    assert (
        "`relight replay` names the line" in project.relight("run", project.write(IN_PLACE), device=accelerator).stderr
    )
    incident = json.loads(project.relight("replay", "--json", device=accelerator).stdout)
    assert (incident["cause"], incident["op"], incident["line"]) == (
        "in-place-autograd",
        "div_",
        project.line_of("/= 2"),
    )


UNUSED = """
    import torch, torch.distributed as dist
    from torch import nn
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen = nn.Linear(2, 2).requires_grad_(False)
            self.body, self.pooler = nn.Linear(2, 2), nn.Linear(2, 2)
            self.extra = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)))
        def forward(self, x):
            hidden = self.body(self.frozen(x))
            {more}
            return hidden
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x in torch.utils.data.DataLoader(torch.arange(32.0).view(16, 2) + 100 * dist.get_rank(), 4):
        model(x).sum().backward()
        optimizer.step()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("", "no gradient reached pooler.* and extra.*."),
        ("hidden = self.extra(hidden if x[0, 0] == 116 else self.pooler(hidden))", "pooler.weight and pooler.bias."),
        ("hidden = self.extra(self.pooler(hidden)); assert not (x == 112).any()", "It comes from sample 6 of"),
    ],
)
def test_under_ddp(more, words, project):
    result = project.relight("run", "--nproc", 2, project.write(UNUSED.format(more=more)))
    assert words in result.stderr
    assert words in project.relight("report").stdout
