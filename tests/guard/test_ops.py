"""Each guarded op, on seeded random input: valid input is untouched, and invalid input is caught as on the CPU."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

from relight.guard.errors import BadBatchError
from relight.guard.ops.table import TABLE
from relight.torch_utils import compat
from support.commands import CHECKOUT
from support.protected import assert_same

SEEDS = range(30)
aten = torch.ops.aten


class Draw:
    """The same random tensors for a seed, on any device. Half of the seeds stray past the limits."""

    def __init__(self, seed, device):
        self.random, self.device, self.strays = random.Random(seed), device, seed % 2
        self.n, self.m = self.random.randint(2, 6), self.random.randint(2, 4)
        self.leaves = []

    def floats(self, *shape, grad=True):
        # Eighths add up exactly, so the order of a GPU's atomic additions does not matter.
        values = [self.random.randint(-16, 16) / 8 for _ in range(math.prod(shape))]
        tensor = torch.tensor(values).reshape(shape).to(self.device).requires_grad_(grad)
        self.leaves += [tensor] * grad
        return tensor

    def among(self, good, bad, shape, dtype, distinct=False):
        count = math.prod(shape)
        values = self.random.sample(good, count) if distinct else self.random.choices(good, k=count)
        if self.strays:
            values[self.random.randrange(count)] = self.random.choice(bad)
        return torch.tensor(values, dtype=dtype).reshape(shape).to(self.device)

    def index(self, size, *shape, dtype=torch.int64, distinct=False):
        bad = [-size - 1, -size, -100, size, size + 1, 10**6] + [-1] * (not distinct)
        return self.among(range(1 if distinct else 0, size + distinct * (size == 1)), bad, shape, dtype, distinct)

    def one(self, size):
        return self.index(size, 1)

    def probabilities(self, *shape, bad=(-0.25, 0.0, 1.0, 1.25, math.nan, math.inf)):
        return self.among([0.125, 0.25, 0.5, 0.875], bad, shape, torch.float32)

    def out(self, dtype=torch.float32):
        return torch.empty(0, dtype=dtype, device=self.device)

    def tensor(self, values):
        return torch.tensor(values, device=self.device)


def bag(d, mode, weighted=False, grad=True):
    weights = d.floats(5) if weighted else None
    table = d.floats(d.n, 3, grad=grad)
    return F.embedding_bag(d.index(d.n, 5), table, d.tensor([0, 2, 2]), mode=mode, per_sample_weights=weights)


def bag_offsets(d):
    offsets = d.random.choice([[1, 2], [0, 5], [-1, 2], [0, 4]] if d.strays else [[0, 2], [0, 0], [0, 3]])
    return F.embedding_bag(d.tensor([0, 1, 1, 0]), d.floats(2, 3), d.tensor(offsets), mode="sum")


def set_item(d, accumulate=False):
    x = d.floats(d.n, d.m) * 1
    if accumulate:
        return x.index_put_((d.index(d.n, 4),), d.floats(4, d.m), accumulate=True)
    x[d.index(d.n, 2)] = 3.0
    return x


def masked(d, op):
    mask = d.tensor([d.random.random() < 0.5 for _ in range(d.m)])
    return op(d.floats(d.n, d.m) * 1, mask, d.floats(d.n if d.strays else d.n * d.m))


def repeated(d):
    # A negative count comes first: anywhere else the CPU kernel writes out of bounds before it notices.
    counts = torch.cat([d.among([0, 1, 2], [-1, 5], (1,), torch.int64), d.tensor([2, 2])])
    total = 3 if d.strays else int(counts.sum())
    return d.floats(3, 2).repeat_interleave(counts, dim=0, output_size=total)


def sampled(d, replacement):
    weights = d.probabilities(2, 4, bad=(-0.25, 0.0, 7.0, math.nan, math.inf))
    return torch.multinomial(weights * (d.random.random() > 0.2 * d.strays), 2, replacement)


def labels(d, *shape):
    return d.among([*range(d.n), -100], [-1, d.n, 255], shape, torch.int64)


CASES = {
    "embedding": lambda d: F.embedding(d.index(d.n, 2, 3), d.floats(d.n, d.m)),
    "embedding int32": lambda d: F.embedding(d.index(d.n, 20, dtype=torch.int32), d.floats(d.n, d.m), padding_idx=0),
    "embedding_renorm_": lambda d: torch.embedding_renorm_(d.floats(d.n, 2, grad=False), d.index(d.n, 1), 1.0, 1.0),
    "embedding max_norm": lambda d: F.embedding(d.index(d.n, 3), d.floats(d.n, 2), max_norm=100.0),
    "_embedding_bag sum": lambda d: bag(d, "sum"),
    "_embedding_bag max": lambda d: bag(d, "max"),
    "_embedding_bag weighted": lambda d: bag(d, "sum", weighted=True),
    "_embedding_bag offsets": bag_offsets,
    "_embedding_bag_forward_only": lambda d: bag(d, "mean", grad=False),
    "index_select": lambda d: d.floats(d.m, d.n).index_select(-1, d.index(d.n, 3)),
    "index_select scalar": lambda d: d.floats().index_select(0, d.one(1)),
    "index_select out": lambda d: torch.index_select(d.floats(d.n, 2, grad=False), 0, d.index(d.n, 3), out=d.out()),
    "gather": lambda d: d.floats(d.m, d.n).gather(1, d.index(d.n, d.m, 3)),
    "gather expanded": lambda d: d.floats(d.n, 32).gather(0, d.index(d.n, 5, 1).expand(5, 32)),
    "gather out": lambda d: torch.gather(d.floats(d.n, grad=False), 0, d.index(d.n, 3), out=d.out()),
    "scatter": lambda d: d.floats(2, d.n).scatter(1, d.index(d.n, 2, 1), d.floats(2, 1)),
    "scatter value": lambda d: d.floats(2, d.n).scatter(1, d.index(d.n, 2, 2), 1.5),
    "scatter out": lambda d: torch.scatter(d.floats(d.n, grad=False), 0, d.index(d.n, 2), 1.0, out=d.out()),
    "scatter_": lambda d: (d.floats(d.n) * 1).scatter_(0, d.one(d.n), d.floats(1)),
    "scatter_add": lambda d: d.floats(d.n, 2).scatter_add(0, d.index(d.n, 4, 2), d.floats(4, 2)),
    "scatter_add_": lambda d: (d.floats(d.n) * 1).scatter_add_(0, d.index(d.n, 4), d.floats(4)),
    "scatter_reduce": lambda d: d.floats(d.n).scatter_reduce(0, d.index(d.n, 4), d.floats(4), "amax"),
    "scatter_reduce_": lambda d: (d.floats(d.n) * 1).scatter_reduce_(0, d.index(d.n, 4), d.floats(4), "sum"),
    "index_add": lambda d: d.floats(d.n, 2).index_add(0, d.index(d.n, 4), d.floats(4, 2), alpha=2),
    "index_add_": lambda d: (d.floats(d.n) * 1).index_add_(0, d.index(d.n, 4), d.floats(4)),
    "index_reduce": lambda d: d.floats(d.n).index_reduce(0, d.index(d.n, 4), d.floats(4), "amax"),
    "index_reduce_": lambda d: (d.floats(d.n, 2) * 1).index_reduce_(0, d.index(d.n, 4), d.floats(4, 2), "amin"),
    "index_copy": lambda d: d.floats(d.n, 2).index_copy(0, d.one(d.n), d.floats(1, 2)),
    "index_copy_": lambda d: (d.floats(2, d.n) * 1).index_copy_(1, d.one(d.n), d.floats(2, 1)),
    "index_fill": lambda d: d.floats(d.n, 2, grad=False).index_fill(0, d.index(d.n, 2), 2.0),
    "index_fill_": lambda d: (d.floats(d.n, 2) * 1).index_fill_(0, d.index(d.n, 2), 2.0),
    "index": lambda d: d.floats(d.n, d.m)[d.index(d.n, 2, 2)],
    "index two": lambda d: d.floats(d.n, 2, d.m)[d.index(d.n, 3), :, d.index(d.m, 3)],
    "index after a mask": lambda d: d.floats(2, 2, d.n)[d.tensor([[True, False], [False, True]]), d.index(d.n, 2)],
    "index from the host": lambda d: d.floats(d.n, 2)[d.index(d.n, 3).cpu()],
    "index out": lambda d: aten.index.Tensor_out(d.floats(d.n, grad=False), [d.index(d.n, 3)], out=d.out()),
    "index_put": lambda d: d.floats(d.n, 2).index_put((d.one(d.n),), d.floats(1, 2)),
    "index_put_": set_item,
    "index_put_ accumulate": lambda d: set_item(d, accumulate=True),
    "_index_put_impl_": lambda d: aten._index_put_impl_(d.floats(d.n) * 1, [d.one(d.n)], d.floats(1)),
    "take": lambda d: d.floats(d.n, d.m).take(d.index(d.n * d.m, 3)),
    "take out": lambda d: torch.take(d.floats(d.n, grad=False), d.index(d.n, 3), out=d.out()),
    "put": lambda d: d.floats(d.n, d.m).put(d.index(d.n * d.m, 3), d.floats(3), accumulate=True),
    "put_": lambda d: (d.floats(d.n) * 1).put_(d.one(d.n), d.floats(1)),
    "masked_scatter": lambda d: masked(d, torch.masked_scatter),
    "masked_scatter_": lambda d: masked(d, torch.Tensor.masked_scatter_),
    "one_hot": lambda d: F.one_hot(d.index(d.n, 2, 3), d.n),
    "one_hot without a count": lambda d: F.one_hot(d.among([0, 1, 2], [-1, 9], (3,), torch.int64)),
    "max_unpool2d": lambda d: F.max_unpool2d(d.floats(1, 1, 1, 1), d.index(4, 1, 1, 1, 1), 2),
    "max_unpool3d": lambda d: F.max_unpool3d(d.floats(1, 1, 1, 1, 1), d.index(8, 1, 1, 1, 1, 1), 2),
    "repeat_interleave": repeated,
    "segment_reduce": lambda d: torch.segment_reduce(d.floats(6, 2), "sum", lengths=d.tensor([2, 0, 4]), unsafe=True),
    "nll_loss_forward": lambda d: F.nll_loss(d.floats(4, d.n), labels(d, 4), reduction="sum"),
    "nll_loss_forward unreduced": lambda d: F.nll_loss(d.floats(4, d.n), labels(d, 4), reduction="none"),
    "nll_loss_forward smoothed": lambda d: F.cross_entropy(d.floats(4, d.n), labels(d, 4), label_smoothing=0.5),
    "nll_loss_forward ignoring 255": lambda d: F.cross_entropy(d.floats(4, d.n), labels(d, 4), ignore_index=255),
    "nll_loss_forward uint8": lambda d: F.nll_loss(d.floats(2, 300), d.among([7, 156], [255], (2,), torch.uint8)),
    "nll_loss2d_forward": lambda d: F.nll_loss(d.floats(2, d.n, 2, 2), labels(d, 2, 2, 2), reduction="sum"),
    "nll_loss2d_forward unreduced": lambda d: F.nll_loss(d.floats(2, d.n, 3), labels(d, 2, 3), reduction="none"),
    "multi_margin_loss": lambda d: F.multi_margin_loss(d.floats(3, d.n), d.index(d.n, 3)),
    "multilabel_margin_loss_forward": lambda d: F.multilabel_margin_loss(d.floats(2, d.n), d.index(d.n, 2, d.n)),
    "binary_cross_entropy": lambda d: F.binary_cross_entropy(d.probabilities(4), d.floats(4).sigmoid()),
    "binary_cross_entropy target": lambda d: F.binary_cross_entropy(d.floats(4).sigmoid(), d.probabilities(4)),
    "bernoulli": lambda d: torch.bernoulli(d.probabilities(6)),
    "bernoulli out": lambda d: torch.bernoulli(d.probabilities(6), out=d.out()),
    "bernoulli_": lambda d: d.floats(6, grad=False).bernoulli_(d.probabilities(6)),
    "poisson": lambda d: torch.poisson(d.probabilities(6, bad=(-0.25, 0.0, 7.0, math.nan))),
    "multinomial": lambda d: sampled(d, replacement=False),
    "multinomial with replacement": lambda d: sampled(d, replacement=True),
    "_assert_async": lambda d: torch._assert_async(d.among([1, 2], [0, -1], (1,), torch.int64)) or d.tensor(0),
}
NEVER_INVALID = {"nll_loss_forward uint8", "segment_reduce"}  # The CPU reads past the end for bad segments.
REACHED_THROUGH_ANOTHER = {"embedding_renorm"}


def compute(case, seed, device):
    draw = Draw(seed, device)
    torch.manual_seed(seed)
    result = CASES[case](draw)
    if result.requires_grad:
        result.backward(torch.ones_like(result))
    return [result.detach(), *(leaf.grad for leaf in draw.leaves)]


def cpu_raises(case, seed):
    try:
        compute(case, seed, "cpu")
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("case", CASES)
def test_op(case, device, protect):
    invalid = [seed for seed in SEEDS if cpu_raises(case, seed)]
    expected = {seed: compute(case, seed, device) for seed in SEEDS if seed not in invalid}
    assert expected
    assert bool(invalid) != (case in NEVER_INVALID)

    protected = protect("stop")
    gate = protected.training.gate
    for seed in invalid:  # There is no optimizer yet, so each is checked at once.
        with pytest.raises((IndexError, RuntimeError)) as caught:
            compute(case, seed, device)
        assert isinstance(caught.value, BadBatchError) == (device != "cpu")
        assert protected.training.explain([caught.value])[0].op, seed

    gate.set_policy("skip")  # The one policy under which the CPU swaps values too.
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)])
    optimizer.param_groups[0]["params"][0].neg()  # A forward pass has begun.
    for seed in SEEDS:
        results = compute(case, seed, device)
        assert (gate._window.take_violation() is not None) == (seed in invalid), seed
        if seed in expected:
            assert_same(results, expected[seed])


@pytest.mark.parametrize(
    ("segments", "message"),
    [
        ({"lengths": [4, -1, 3], "unsafe": True}, "a segment of length -1; it takes 0 or more"),
        ({"lengths": [4, 1, 3], "unsafe": True}, "lengths that add up to 8; it takes at most .* 6"),
        ({"offsets": [0, 4, 2, 6]}, "a segment of length -2"),
        ({"offsets": [0, 4, 9]}, "offset 9; it takes 0 to 6"),
    ],
)
def test_bad_segments_never_reach_the_device(segments, message, accelerator, protect):
    protect()
    data = torch.ones(6, device=accelerator, requires_grad=True)
    given = {
        name: value if name == "unsafe" else torch.tensor(value).to(accelerator) for name, value in segments.items()
    }
    with pytest.raises(BadBatchError, match=message):
        torch.segment_reduce(data, "mean", **given)
    optimizer = torch.optim.SGD([data])
    torch.segment_reduce(data, "mean", initial=0, **given).sum().backward()
    with pytest.raises(BadBatchError, match=message):
        optimizer.step()
    assert data.tolist() == [1] * 6


def test_every_row_has_a_case_and_is_in_the_manual():
    tested = {case.split()[0] for case in CASES} | REACHED_THROUGH_ANOTHER
    manual = (CHECKOUT / "docs" / "asserts.md").read_text()
    for row in TABLE:
        for name in row.ops.split():
            assert compat.overloads(name, row.only)
            if not name.endswith("backward"):
                assert name in tested
                assert name.strip("_").removesuffix("_only").removesuffix("_forward").removesuffix("_impl") in manual


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x[torch.ones(3, dtype=torch.bool, device=x.device)],
        lambda x: x[torch.ones(1, device=x.device)],
        lambda x: x.gather(5, torch.zeros(1, 1, dtype=torch.long, device=x.device)),
        lambda x: x.index_select(0, torch.ones(1, dtype=torch.bool, device=x.device)),
        lambda x: F.embedding(torch.ones(1, device=x.device), x),
    ],
    ids=["mask of the wrong length", "float index", "no such dimension", "bool index", "float ids"],
)
def test_what_the_host_refuses_is_still_refused_in_torchs_words(call, device, protect):
    x = torch.ones(4, 2, device=device, requires_grad=True)
    with pytest.raises((IndexError, RuntimeError)) as plain:
        call(x)
    protect("skip")
    optimizer = torch.optim.SGD([x])
    with pytest.raises(type(plain.value)) as guarded:
        call(x)
    assert str(guarded.value) == str(plain.value)
    optimizer.step()


def test_empty_tensors(device, protect):
    protect()
    x = torch.ones(4, 2, device=device, requires_grad=True)
    optimizer = torch.optim.SGD([x])
    nothing = torch.zeros(0, dtype=torch.long, device=device)
    assert x[nothing].shape == F.embedding(nothing, x).shape == (0, 2)
    optimizer.step()
    with pytest.raises((IndexError, RuntimeError)):  # No index is harmless here, so none can be swapped in.
        x[:0].gather(0, torch.zeros(1, 2, dtype=torch.long, device=device))


def test_nested_meta_and_fake_tensors_pass_through(protect):
    protected = protect("skip")
    table = torch.nn.Embedding(5, 2)
    optimizer = torch.optim.SGD(table.parameters())
    ids = [torch.tensor([1, 2]), torch.tensor([3])]
    for layout in (torch.jagged, torch.strided):
        assert_same(table(torch.nested.nested_tensor(ids, layout=layout)).unbind()[1], table.weight[3:4])
    assert F.embedding(torch.tensor([9], device="meta"), torch.ones(5, 2, device="meta")).shape == (1, 2)
    with torch._subclasses.FakeTensorMode():
        assert F.one_hot(torch.tensor([9]), 3)[torch.tensor([7])].shape == (1, 3)
    optimizer.step()
    assert protected.incidents == []


def test_vmap_and_inference_mode(device, protect):
    protect()
    ids = torch.tensor([[0, 2], [1, 1]], device=device)
    assert_same(torch.vmap(lambda row: F.one_hot(row, 3))(ids), F.one_hot(ids, 3))
    with torch.inference_mode(), pytest.raises(RuntimeError):
        F.one_hot(ids, 2)


def test_the_farthest_offender_is_reported_exactly(device, protect):
    protected = protect()
    table = torch.nn.Embedding(5, 2).to(device)
    optimizer = torch.optim.SGD(table.parameters())

    def train(ids):
        table(torch.tensor(ids, device=device)).sum().backward()
        optimizer.step()

    assert protected.incident_of(lambda: train([7, -9, 5])).value == -9
    assert protected.incident_of(lambda: train([2**62 + 1, -9])).value == 2**62 + 1


def test_decreasing_offsets_are_caught_on_an_accelerator(accelerator, protect):
    protected = protect()
    ids, offsets = torch.tensor([0, 1, 1, 0], device=accelerator), torch.tensor([0, 3, 1], device=accelerator)
    incident = protected.incident_of(lambda: F.embedding_bag(ids, torch.ones(2, 2, device=accelerator), offsets))
    assert incident.summary == "embedding_bag got a bag of length -2; it takes offsets that never decrease."


def test_a_sparse_gradient_holds_no_bad_index(protect):
    protected = protect("skip")
    table = torch.nn.Embedding(5, 2, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    table(torch.tensor([1, 900])).sum().backward()
    assert table.weight.grad.coalesce().indices().max() < 5
    optimizer.step()
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert [(each.action, each.value) for each in protected.incidents] == [("skipped", 900)]


def test_one_op_in_each_call_chain_is_guarded(accelerator, protect):
    protected, table = protect(), torch.nn.Embedding(5, 2).to(accelerator)
    optimizer = torch.optim.SGD(table.parameters())
    table(torch.zeros(20, dtype=torch.long, device=accelerator))  # embedding calls index_select, and that gather
    assert len(protected.training.gate._window.pending) == 1
    optimizer.step()


def test_the_guard_steps_aside_while_a_graph_is_captured(accelerator, protect):
    if accelerator != "cuda":
        pytest.skip("only CUDA captures graphs")
    protect()
    table, ids, graph = torch.arange(5.0, device="cuda"), torch.tensor([3], device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # With no optimizer the check would sync, which a capture forbids.
        found = table[ids]
    graph.replay()
    assert found.tolist() == [3]
