import copy
import dataclasses
from collections import UserDict, namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from relight.record.metrics import read_steps
from support.devices import count_syncs

ROWS = 23


class Trainer:
    """A model whose forward pass, or backward pass half-way, fails for more than `most` rows."""

    def __init__(self, protected, device="cpu", between=nn.Tanh):
        torch.manual_seed(0)
        self.protected, self.most, self.fails_in, self.sizes = protected, ROWS, "forward", []
        self.layers = nn.Sequential(nn.Linear(4, 8), between(), nn.Linear(8, 5)).to(device)
        self.optimizer = torch.optim.SGD(self.layers.parameters(), lr=0.1)
        self._splitter = protected.microbatcher([self.layers])
        self.x, self.y = torch.randn(ROWS, 6, 4).to(device), torch.randint(5, (ROWS, 6)).to(device)
        self.masked = self.y.clone()
        self.masked[:7], self.masked[7:15, 1:], self.masked[-4:] = -100, -100, -100

    def __call__(self, x):
        self.sizes.append(len(x))
        hidden = self.layers[:2](x)
        if len(x) > self.most and self.fails_in == "forward":
            self._fail()
        if len(x) > self.most:
            hidden.register_hook(self._fail)
        return self.layers[2](hidden)

    def _fail(self, _=None):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    def backward(self, compute_loss, *batch, weight=None, scaler=None):
        return self._splitter.backward(compute_loss, batch, weight, scaler)

    def gradients(self):
        found = [each.grad.clone() for each in self.layers.parameters()]
        self.optimizer.zero_grad()
        return found

    def check(self, compute_loss, *batch, most=4, **options):
        self.most, expected = ROWS, compute_loss(*copy.deepcopy(batch))
        expected.backward()
        gradients, self.most = self.gradients(), most
        for _ in range(2):  # as it fails, and from memory
            loss = self.backward(compute_loss, *batch, **options)
            assert not loss.requires_grad
            assert self.sizes[-1] <= most
            torch.testing.assert_close(loss, expected, rtol=1e-5, atol=1e-5)
            torch.testing.assert_close(self.gradients(), gradients, rtol=1e-4, atol=1e-5)


@pytest.fixture
def model(protect):
    return Trainer(protect())


def entropy(scores, y, **options):
    return F.cross_entropy(scores.flatten(0, 1), y.flatten(), **options)


def each_token(scores, y):
    return F.cross_entropy(scores.transpose(1, 2), y, reduction="none")


def penalty(model):
    return sum(each.square().sum() for each in model.layers.parameters())


RIGHT = {
    "mean": lambda m, x, y: entropy(m(x), y.abs() % 5),
    "masked": lambda m, x, y: entropy(m(x), y),
    "masked, 2d": lambda m, x, y: F.cross_entropy(m(x).transpose(1, 2), y),
    "ignore_index": lambda m, x, y: entropy(m(x), y.clamp(min=0), ignore_index=0),
    "class weights": lambda m, x, y: entropy(m(x), y, weight=torch.arange(1.0, 6)),
    "smoothed": lambda m, x, y: entropy(m(x), y, label_smoothing=0.1),
    "accumulated": lambda m, x, y: entropy(m(x), y) / 4,
    "sum": lambda m, x, y: entropy(m(x), y, reduction="sum"),
    "sum over a constant": lambda m, x, y: entropy(m(x), y, reduction="sum") / 100,
    "sum over the rows": lambda m, x, y: entropy(m(x), y, reduction="sum") / len(x),
    "mean times the rows": lambda m, x, y: m(x).square().mean() * len(x),
    "own mask": lambda m, x, y: each_token(m(x), y).sum() / (y >= 0).sum(),
    "own mask, clamped": lambda m, x, y: each_token(m(x), y).sum() / (y >= 0).sum().clamp(min=1),
    "own mask, as a number": lambda m, x, y: each_token(m(x), y).sum() / ((y >= 0).sum().item() + 1e-9),
    "own mask, inside": lambda m, x, y: (each_token(m(x), y) / (y >= 0).sum().clamp(min=1)).sum(),
    "selected": lambda m, x, y: m(x)[y >= 0].abs().mean(),
    "mean of means": lambda m, x, y: (each_token(m(x), y).sum(1) / (y >= 0).sum(1).clamp(min=1)).mean(),
    "rows first": lambda m, x, y: m(x).square().mean(0).sum(),
    "two terms": lambda m, x, y: F.mse_loss(m(x), x[..., :1].expand(-1, -1, 5)) - 0.1 * m(x).sigmoid().mean(),
    "stacked": lambda m, x, y: torch.stack([m(x).abs().mean(), m(x).square().mean()]).mean(),
    "penalty": lambda m, x, y: entropy(m(x), y) + 0.01 * penalty(m),
    "learned weight": lambda m, x, y: entropy(m(x), y) * m.layers[0].bias.mean().exp(),
    "batchmean": lambda m, x, y: F.kl_div(m(x).log_softmax(-1), torch.full((len(x), 6, 5), 0.2), reduction="batchmean"),
    "loop": lambda m, x, y: sum(row.square().mean() for row in m(x)) / len(x),
    "hinge": lambda m, x, y: (m(x)[:, 0, 0] - 0.2).relu().sum() / len(x),
    "checkpointed": lambda m, x, y: entropy(checkpoint(m, x, use_reentrant=False), y),
}
REFUSED = {
    "root": lambda m, x, y: m(x).square().mean().sqrt(),
    "ratio": lambda m, x, y: (m(x).sigmoid() * (y > 1)[..., None]).sum() / m(x).sigmoid().sum(),
    "largest": lambda m, x, y: m(x).max(),
    "two counts": lambda m, x, y: entropy(m(x), y) + m(x).square().mean(),
    "mean and sum": lambda m, x, y: m(x).square().mean() + 1e-4 * m(x).abs().sum(),
    "sum and penalty": lambda m, x, y: m(x).square().sum() + 1e-4 * penalty(m),
    "centred": lambda m, x, y: (m(x) - m(x).mean(0)).square().mean(),
    "normalised weights": lambda m, x, y: (F.dropout(m(x).square(), 0.1).sum((1, 2)) * x[:, 0, 0].softmax(0)).sum(),
    "contrastive": lambda m, x, y: F.cross_entropy(F.dropout(m(x)[:, 0] @ m(x)[:, 1].T), torch.arange(len(x))),
}


LIMITS = pytest.mark.parametrize(("most", "fails_in"), [(11, "forward"), (1, "backward")])


@LIMITS
@pytest.mark.parametrize("kind", RIGHT)
def test_every_kind_of_loss_comes_out_as_if_unsplit(model, kind, most, fails_in):
    model.fails_in = fails_in
    model.check(lambda x, y: RIGHT[kind](model, x, y), model.x, model.masked, most=most)


@LIMITS
@pytest.mark.parametrize("kind", REFUSED)
def test_a_loss_that_pieces_cannot_give_is_refused(model, kind, most, fails_in):
    model.most, model.fails_in = most, fails_in
    with pytest.raises(torch.OutOfMemoryError, match=r"cannot split it.*weight="):
        model.backward(lambda x, y: REFUSED[kind](model, x, y), model.x, model.masked)
    assert all(each.grad is None for each in model.layers.parameters())


class Opaque(torch.autograd.Function):
    forward = staticmethod(lambda ctx, loss: loss.clone())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize("as_tensor", [False, True])
def test_a_given_weight_is_trusted(model, as_tensor):
    weight = (model.masked >= 0) if as_tensor else lambda x, y: (y >= 0).sum()
    model.check(lambda x, y: Opaque.apply(entropy(model(x), y)), model.x, model.masked, weight=weight)


def test_a_compiled_loss_is_read_uncompiled(model):
    compiled = torch.compile(entropy, backend="aot_eager", dynamic=True)
    model.check(lambda x, y: compiled(model(x), y), model.x, model.masked)


Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass(frozen=True)
class Sample:
    x: torch.Tensor
    y: torch.Tensor


@pytest.mark.parametrize(
    ("pack", "unpack"),
    [
        (lambda x, y: [x, y], lambda batch: batch),
        (Pair, lambda batch: (batch.x, batch.y)),
        (Sample, lambda batch: (batch.x, batch.y)),
        (lambda x, y: {"in": (x, 3, torch.ones(())), "y": y}, lambda batch: (batch["in"][0], batch.pop("y"))),
        (lambda x, y: UserDict(x=x, y=y.numpy()), lambda batch: (batch["x"], torch.from_numpy(batch["y"]))),
        (lambda x, y: (list(x), y), lambda batch: (torch.stack(batch[0]), batch[1])),
        (lambda x, y: (x, [str(row) for row in y.tolist()]), lambda b: (b[0], torch.tensor([*map(eval, b[1])]))),
    ],
)
def test_batches_of_any_form(model, pack, unpack):
    def compute_loss(batch):
        x, y = unpack(batch)
        return entropy(model(x), y)

    model.check(compute_loss, pack(model.x, model.masked))


def test_a_batch_that_cannot_be_cut_is_refused_only_when_it_has_to_be(model):
    class Graph:
        def __init__(self):
            self.x = model.x

    (sequence_first,) = next(iter(DataLoader(range(6), 6, collate_fn=lambda _: [model.x])))
    for why, compute_loss, *batch in [
        ("differ in their first dimension", lambda x, _: model(x).mean(), model.x, torch.ones(5)),
        ("has a Graph", lambda graph: model(graph.x).mean(), Graph()),
        ("second dimension", lambda x: model(x).mean(), sequence_first),
        ("in place", lambda x: model(x.mul_(2)).mean(), model.x[:, 0].clone()),
    ]:
        model.most = ROWS
        model.backward(compute_loss, *batch)
        model.most = 4
        with pytest.raises(torch.OutOfMemoryError, match=why):
            model.backward(compute_loss, *batch)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.backward(m(m.x).sum()), "takes a function"),
        (lambda m: m.backward(m, m.x), r"returned one of shape \(23, 6, 5\)"),
        (lambda m: m.backward(lambda x: (m(x).sum(), 1), m.x), "returned a tuple"),
        (lambda m: m.backward(m, m.x, weight=3), "weight must be"),
    ],
)
def test_a_wrong_call_is_explained(model, call, message):
    with pytest.raises(TypeError, match=message):
        call(model)


def test_earlier_gradients_are_kept_and_partial_ones_are_not(model):
    def compute_loss(x, y):
        return entropy(model(x), y)

    for y in (model.y, model.masked):
        compute_loss(model.x, y).backward()
    expected = model.gradients()
    model.backward(compute_loss, model.x, model.y)
    storages = [each.grad for each in model.layers.parameters()]
    model.most, model.fails_in = 0, "backward"
    with pytest.raises(torch.OutOfMemoryError):
        model.backward(compute_loss, model.x, model.y)
    model.most = 5
    model.backward(compute_loss, model.x, model.masked)
    assert all(each.grad is kept for each, kept in zip(model.layers.parameters(), storages, strict=True))
    torch.testing.assert_close(model.gradients(), expected)


def test_an_input_with_a_graph_gets_its_gradient_once(model):
    scale = torch.ones(4, requires_grad=True)
    entropy(model((model.x * scale).tanh()), model.masked).backward()
    expected, scale.grad = scale.grad, None
    model.most, model.fails_in = 5, "backward"
    model.backward(lambda x, y: entropy(model(x), y), (model.x * scale).tanh(), model.masked)
    torch.testing.assert_close(scale.grad, expected)


@pytest.mark.parametrize("scaled_inside", [False, True])
def test_autocast_and_a_scaler(protect, device, scaled_inside):
    def train(most):
        model, scaler = Trainer(protect(), device), torch.amp.GradScaler(device, init_scale=1024)
        model.most = most

        def compute_loss(x, y):
            return (scaler.scale if scaled_inside else lambda loss: loss)(entropy(model(x), y))

        for _ in range(3):
            with torch.autocast(device, torch.float16):
                model.backward(compute_loss, model.x, model.masked, scaler=None if scaled_inside else scaler)
            scaler.step(model.optimizer)
            scaler.update()
            model.optimizer.zero_grad()
        assert [each.action for each in model.protected.incidents] == ["split"] * (most < ROWS)
        return model.layers.state_dict(), read_steps(model.protected.folder)[-1].loss

    torch.testing.assert_close(train(5), train(ROWS), rtol=0, atol=2e-3)


def test_it_remembers_what_fits_and_now_and_then_tries_more(model):
    def step(x):
        model.sizes.clear()
        model.backward(lambda x: model(x).square().mean(), x)
        return max(model.sizes)

    model.most = 6
    step(model.x)
    largest = [step(model.x) for _ in range(100)]
    assert (largest.count(6), largest.count(12)) == (98, 2)
    assert [each.action for each in model.protected.incidents] == ["split"]
    assert "23 did not fit, so it was taken in 4 pieces of at most 6 rows" in model.protected.incidents[0].summary
    model.most = ROWS
    assert step(model.x[:, :1]) == ROWS  # Short sequences fit whole.
    assert [step(model.x) for _ in range(170)][-1] == ROWS


def test_batch_norm_is_warned_of_once_and_counts_only_the_pieces(protect, capfd):
    model = Trainer(protect(), between=lambda: nn.BatchNorm1d(6))
    model.most = 8
    for _ in range(2):
        model.backward(lambda x: model(x).square().mean(), model.x)
    assert model.layers[1].num_batches_tracked == 2 * 4
    assert capfd.readouterr().err.count("BatchNorm1d takes its statistics from each piece") == 1


def test_the_sample_that_does_not_fit_is_named(protect, accelerator, allow):
    protected = protect()
    model = Trainer(protected, accelerator)
    repeats = torch.ones(ROWS, dtype=torch.long).index_fill(0, torch.tensor(17), 400_000)

    def train():
        for x, count in DataLoader(TensorDataset(model.x.cpu(), repeats), batch_size=8):
            model.backward(lambda x, count: model(x.repeat_interleave(count, 0).to(accelerator)).mean(), x, count)
            model.optimizer.step()

    model.most = 10**9
    allow(60)
    incident = protected.incident_of(train)
    assert (incident.cause, incident.step, incident.samples) == ("gpu-out-of-memory", 2, [17])
    assert incident.samples_exact
    assert "Even alone, sample 17 of the dataset does not fit" in incident.summary
    assert any("activations" in line for line in incident.details)
    assert not any("halve" in each for each in incident.advice)


def test_a_batch_that_cannot_be_split_is_still_advised_to_be_halved(protect, accelerator, allow):
    protected = protect()
    model = Trainer(protected, accelerator)
    model.most = 10**9
    x = torch.zeros(1_600_000, 4, device=accelerator)
    allow(80)
    incident = protected.incident_of(lambda: model.backward(lambda x, _: model(x).mean(), x, torch.ones(5)))
    assert "run.backward cannot split it" in incident.summary
    (advice,) = [text for text in incident.advice if "halve the batch" in text]
    assert "run.backward" not in advice


def test_the_gate_sees_one_pass_with_the_whole_loss(protect, device):
    model = Trainer(protect("skip"), device)
    model.most = 4
    loss = model.backward(lambda x, y: entropy(model(x), y), model.x, model.masked)
    model.optimizer.step()
    assert read_steps(model.protected.folder)[-1].loss == loss.item()
    model.optimizer.zero_grad()
    model.y[20, 0] = 9
    model.backward(lambda x, y: entropy(model(x), y), model.x, model.y)
    model.optimizer.step()
    assert [(each.action, each.value) for each in model.protected.incidents][-1:] == [("skipped", 9)]


def test_a_batch_that_fits_is_left_alone(protect, accelerator):
    model = Trainer(protect(), accelerator, nn.Dropout)

    def compute_loss(x, y):
        return entropy(model(x), y)

    model.optimizer.step()  # Until it has, relight looks for updates by hand.
    torch.manual_seed(1)
    compute_loss(model.x, model.masked).backward()
    expected = model.gradients()
    torch.manual_seed(1)
    assert count_syncs(lambda: model.backward(compute_loss, model.x, model.masked)) == 0
    torch.testing.assert_close(model.gradients(), expected, rtol=0, atol=0)
