"""The guard inside the graphs that Inductor compiles. Each graph takes seconds, so one test makes several points."""

import json
import os

import pytest
import setuptools  # noqa: F401 (Inductor needs it, and its import fails once another test has looked for pip.)
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor import config
from torch.utils.data import DataLoader, TensorDataset

from relight.guard.errors import BadIndexError, incident_in
from support.protected import assert_same, state_of
from support.ranks import ON_LOOPBACK

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    return str(tmp_path_factory.mktemp("inductor"))


@pytest.fixture(autouse=True)
def fresh_compiler(cache, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", cache)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    # Otherwise the first graph waits for a probe of the processor and for precompiled headers.
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")
    monkeypatch.setenv("TORCHINDUCTOR_CPP_CACHE_PRECOMPILE_HEADERS", "0")
    with config.patch({"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}):
        yield
    torch.compiler.reset()


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.inner = nn.ModuleDict({"words": nn.Embedding(50, 8), "positions": nn.Embedding(12, 8)})
        self.head = nn.Linear(8, 50)

    def forward(self, ids, labels):
        hidden = self.inner["words"](ids) + self.inner["positions"](torch.arange(ids.shape[1]))
        return F.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def tokens(length=8):
    return torch.arange(2 * 16 * length).view(2, 16, length) * 7 % 50


def train(model, data, **options):
    optimizer, compiled = torch.optim.Adam(model.parameters()), torch.compile(model, fullgraph=True, **options)
    for batch in DataLoader(TensorDataset(*data), 4):
        compiled(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()
    return state_of(model)


def failure(work):
    with pytest.raises(BadIndexError) as caught:
        work()
    return incident_in(caught.value)


def test_healthy_results_keep_their_bits_and_the_caches_stay_apart(protect):
    data, hits = tokens(), []
    data[1, 0, 0] = -100

    def trained():
        torch.compiler.reset()
        counters.clear()
        state = train(Language(), data)
        hits.append(counters["inductor"]["fxgraph_cache_hit"])
        return state

    plain, protected = trained(), protect()
    assert_same(trained(), plain)
    assert_same(trained(), plain)
    assert (hits, protected.incidents) == ([0, 0, 2], [])


@pytest.mark.parametrize(("column", "value"), [(0, 50), (0, -1), (1, 70), (1, -1)])
def test_the_message_is_that_of_eager_code(column, value, protect):
    data = tokens()
    data[column, 9, 3] = value
    protect()
    compiled = failure(lambda: train(Language(), data))
    with torch.compiler.set_stance("force_eager"), pytest.raises(IndexError) as caught:
        train(Language(), data)
    eager = incident_in(caught.value)
    fields = ("cause", "op", "module", "file", "line", "value", "size", "samples", "summary", "phase")
    assert [getattr(compiled, name) for name in fields] == [getattr(eager, name) for name in fields]
    assert (compiled.samples, compiled.samples_exact, compiled.step) == ([9], True, 2)


def test_skip_drops_the_step(protect):
    data = tokens()
    expected = train(Language(), data[:, [*range(8), *range(12, 16)]])
    torch.compiler.reset()
    data[0, 9, 3], protected = 50, protect("skip")
    assert_same(train(Language(), data), expected)
    assert [(each.action, each.samples) for each in protected.incidents] == [("skipped", [9])]


def test_evaluation_with_symbolic_sizes_and_after_the_protection_has_ended(protect):
    def look_up(model, ids, rows):
        return model.inner["positions"](torch.arange(ids.shape[1])).sum() + rows[ids].sum()

    protected, model = protect("skip"), Language()
    compiled = torch.no_grad()(torch.compile(look_up, dynamic=True, fullgraph=True))
    ids, rows = tokens()[0], torch.ones(50, 3)
    assert compiled(model, ids - 50, rows) == pytest.approx(look_up(model, ids, rows).item())
    incident = failure(lambda: compiled(model, ids, rows[:40]))
    assert (incident.op, incident.value, incident.size, incident.source.split()[0]) == ("index", 49, 40, "return")
    incident = failure(lambda: compiled(model, tokens(14)[0], rows))
    assert (incident.module, incident.value, "so they are positions" in incident.advice[0]) == (
        "inner.positions",
        13,
        True,
    )
    protected.process.close()
    protected.process.close = lambda: None
    with pytest.raises(IndexError, match="index 49 is out of range in compiled code"):
        compiled(model, ids, rows[:40])


def test_a_write_to_a_buffer_changes_nothing_if_its_index_is_bad(protect):
    class Memory(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("rows", "counts", "sums"):
                self.register_buffer(name, torch.ones(5))

        def forward(self, ids, values):
            self.rows[ids] = values
            self.counts.index_add_(0, ids, values)
            self.sums.scatter_add_(0, ids, values)

    protect()
    compiled, eager = torch.compile(model := Memory(), fullgraph=True), Memory()
    for each in (compiled, eager):
        each(torch.tensor([0, 3]), torch.tensor([2.0, 3.0]))
    assert failure(lambda: compiled(torch.tensor([1, 5]), torch.ones(2))).value == 5
    assert_same(state_of(model), state_of(eager))


def test_branches_assertions_and_a_backward_pass_of_the_scripts_own(protect):
    class Routed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, values, order):
            ctx.save_for_backward(order)
            return values * 2

        @staticmethod
        def backward(ctx, gradient):
            return gradient[ctx.saved_tensors[0]], None

    @torch.compile(fullgraph=True)
    def work(table, ids, order):
        torch._assert_async((ids != 7).all(), "not 7")
        picked = torch.cond(ids.sum() > 0, lambda: order[ids].sum(), lambda: order[ids * 0].sum())
        return Routed.apply(table, order).sum() + picked

    protect()
    table, order = torch.ones(3, requires_grad=True), torch.arange(3)
    assert failure(lambda: work(table, order + 1, order)).value == 3
    with pytest.raises(RuntimeError, match="got a condition that is 0"):
        work(table, order * 0 + 7, order.repeat(1))
    incident = failure(work(table, order, order + 4).backward)
    assert (incident.value, incident.phase) == (6, "backward")


def test_without_torchs_hook_it_says_so_once(protect, monkeypatch, capfd):
    from torch._inductor import compile_fx

    monkeypatch.delattr(compile_fx, "compile_fx")
    protect()
    assert capfd.readouterr().err.count("Guarding compiled code is off") == 1


SCRIPT = """
    import os, torch
    torch.manual_seed(0)
    tokens = torch.arange(400) % 65
    tokens[123] = 70 if os.environ.get("RANK", "1") == "1" else 0
    fast = model = torch.nn.Sequential(torch.nn.Embedding(65, 4), torch.nn.Dropout(0.1), torch.nn.Linear(4, 4))
    if layout := os.environ.get("LAYOUT"):
        from torch.distributed.fsdp import fully_shard
        torch.distributed.init_process_group("gloo")
        fast = torch.nn.parallel.DistributedDataParallel(model) if layout == "DDP" else fully_shard(model)
    optimizer, fast = torch.optim.SGD(model.parameters(), lr=0.01), torch.compile(fast)
    for step in range(100):
        x = tokens[torch.randint(len(tokens), (8,))]
        optimizer.zero_grad()
        fast(x).sum().backward()
        optimizer.step()
"""


def test_a_replay_finds_the_fault_behind_compiled_dropout(project):
    assert project.relight("run", project.write(SCRIPT)).returncode == 1
    (incident,) = project.report()["incidents"]
    found = json.loads(project.relight("replay", "--json").stdout)
    assert incident["step"] > 2
    for each in (incident, found):
        assert (each["module"], each["value"], each["line"]) == ("0", 70, project.line_of("fast(x)"))


@pytest.mark.parametrize("layout", ["DDP", "FSDP2"])
def test_ranks_skip_together(layout, project):
    variables = ON_LOOPBACK | {"LAYOUT": layout, "TORCHINDUCTOR_CACHE_DIR": os.environ["TORCHINDUCTOR_CACHE_DIR"]}
    result = project.relight("run", "--nproc=2", "--on-bad-batch=skip", project.write(SCRIPT), env=variables)
    assert result.returncode == 0, result.stderr
    found = {(each["action"], each["rank"], each["module"], each["value"]) for each in project.report()["incidents"]}
    assert found == {("skipped", 1, "0", 70)}
