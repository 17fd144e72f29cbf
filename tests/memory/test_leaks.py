import functools
import itertools
import mmap
import random
import re
import sys
import types
from collections import defaultdict, deque

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from relight.memory.heap.heap_scan import HeapScan
from relight.memory.heap.roots import Scope, library_frames, library_modules
from relight.memory.leaks.growth import RollingMinima
from relight.record.metrics import read_steps
from support.devices import count_syncs

MIB = 2**20


class Meter:
    __slots__ = ("total",)
    shared = []  # noqa: RUF012


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("running", torch.zeros(()))
        self.side = nn.Linear(512, 512, bias=False)

    def forward(self, x):
        self.running = 0.9 * self.running + self.side.weight.tanh().mean()
        return x


class Loop:
    """Each step has 256 KiB of hidden activations."""

    def __init__(self, device, *extra):
        self.device, self.numbers = device, itertools.count()
        self.model = nn.Sequential(nn.Linear(4, 512), nn.ReLU(), *extra, nn.Linear(512, 4)).to(device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.001, momentum=0.9)

    def step(self, rows=128):
        x = torch.randn(rows, 4).to(self.device)
        self.optimizer.zero_grad()
        self.model(x).square().mean().backward()
        self.optimizer.step()
        return x

    def block(self, kib=256):
        return torch.full((kib * 256,), next(self.numbers), dtype=torch.float32, device=self.device)


def meter(device):
    loop, aux_meter = Loop(device), Meter()
    aux_meter.total = 0
    while True:
        aux_meter.total += loop.model(loop.step()).mean()
        yield


def hook(device):
    loop, features = Loop(device), defaultdict(list)
    loop.model[1].register_forward_hook(lambda module, args, output: features["relu"].append(output.detach()))
    while True:
        yield loop.step()


def closure(device):
    def recorder():
        seen = []
        return lambda module, args, output: seen.append(output.detach())

    loop = Loop(device)
    loop.model[1].register_forward_hook(recorder())
    while True:
        yield loop.step()


def buffer(device):
    loop = Loop(device, Tracking())
    while True:
        yield loop.step()


def records(device):
    loop, log = Loop(device), types.SimpleNamespace(rows={})
    for step in range(10**6):
        log.rows[step] = {"step": step, "score": loop.model(loop.step()).mean()}
        yield


def concatenation(device):
    loop = Loop(device)
    bank = loop.block()
    while True:
        bank = torch.cat([bank, loop.block(128)])
        yield loop.step()


def hidden_state(device):
    loop, weight = Loop(device), torch.ones(1, device=device, requires_grad=True)
    state = loop.block(128)
    while True:
        gate = (state * weight).sigmoid()
        state = gate.tanh()
        score = state.mean()
        yield loop.step(), score.item()


def class_attribute(device):
    loop = Loop(device)
    try:
        while True:
            Meter.shared.append(loop.block())
            yield loop.step()
    finally:
        Meter.shared.clear()


def memoised(device):
    loop = Loop(device)
    table_for = functools.cache(lambda step: loop.block())
    for step in range(10**6):
        yield loop.step(), table_for(step).shape


def now_and_then(device):
    loop, samples = Loop(device), []
    for step in range(10**6):
        samples += [loop.block(10240)] if step % 10 == 9 else []
        yield loop.step()


def too_long_a_queue(device):
    loop, queue = Loop(device), deque(maxlen=10_000)
    while True:
        queue.append(loop.block())
        yield loop.step()


@pytest.mark.parametrize(
    ("script", "holder", "line", "fix"),
    [
        (meter, "aux_meter.total", "aux_meter.total +=", ".detach()"),
        (hook, "features['relu']", 'features["relu"].append', "handle.remove()"),
        (closure, r"loop.model[1]._forward_hooks[N].seen", "seen.append", "handle.remove()"),
        (buffer, "loop.model[2].running", "self.running = 0.9", ".detach()"),
        (records, "log.rows", "log.rows[step] =", ".detach()"),
        (concatenation, "bank", "torch.cat([bank", "Empty bank"),
        (hidden_state, "state", None, ".detach()"),
        (class_attribute, "Meter.shared", "Meter.shared.append", "Empty"),
        (memoised, "table_for", None, "Empty"),
        (now_and_then, "samples", "samples +=", "Empty"),
        (too_long_a_queue, "queue", "queue.append", "Empty"),
    ],
)
def test_a_leak_is_named_once_and_well_before_the_crash(script, holder, line, fix, protect, accelerator, allow):
    protected = protect()
    allow(240 if script is now_and_then else 48)  # CUDA takes 20 MiB at a time for blocks of 1 to 10 MiB.
    with pytest.raises(torch.OutOfMemoryError):
        deque(script(accelerator), maxlen=0)
    (incident,) = protected.incidents
    assert (incident.cause, incident.action) == ("memory-leak", "warned")
    assert re.sub(r"hooks\[\d+", "hooks[N", incident.holder).endswith(holder)
    assert line is None or line in incident.source
    assert fix in " ".join(incident.advice)
    assert incident.step < 0.5 * protected.steps
    if script is not concatenation:  # Its peak rises twice as fast.
        assert int(re.search(r"run out near step (\d+)", incident.summary)[1]) == pytest.approx(
            protected.steps, rel=0.2
        )


def test_the_leak_finder_can_be_switched_off(protect, accelerator, allow, monkeypatch):
    monkeypatch.setenv("RELIGHT_LEAK_FINDER", "0")
    protected, steps = protect(), meter(accelerator)
    allow(48)
    with monkeypatch.context() as patch:
        patch.setattr(HeapScan, "walk", lambda *_: pytest.fail("the heap was searched"))
        with pytest.raises(torch.OutOfMemoryError) as raised:
            deque(steps, maxlen=0)
    protected.training.finish()
    assert protected.incidents == []
    assert read_steps(protected.folder)[-1].device_allocated > 40 * MIB
    assert protected.shutdown(raised.value).incidents[0].holder.endswith("aux_meter.total")


def test_a_leak_in_a_librarys_own_loop_is_named(protect, accelerator, allow):
    library = {"__name__": "fitting"}
    source = "def fit(loop):\n    history = []\n    while True:\n        loop.step(), history.append(loop.block())"
    exec(compile(source, "/site-packages/fitting.py", "exec"), library)
    protected = protect()
    allow(48)
    with pytest.raises(torch.OutOfMemoryError):
        library["fit"](Loop(accelerator))
    assert [(each.cause, each.holder) for each in protected.incidents] == [("memory-leak", "history")]


def random_lengths(loop):
    while True:
        yield loop.model(loop.step(random.Random(loop.model[0].bias[0].item()).randint(8, 1024)))


def ever_longer(loop):
    for step in range(10**6):
        hidden = loop.block(8 + 50 * step)
        yield loop.step(), len(hidden)


def ever_deeper(loop):
    for step in range(10**6):
        state = loop.block(128).requires_grad_()
        for _ in range(min(step, 40)):
            state = state.tanh()
        yield loop.step()


def warm_up(loop):
    tables = []
    while True:
        tables += [loop.block()] if len(tables) < 30 else []
        yield loop.step()


def bounded_queue(loop):
    queue = deque(maxlen=150)
    while True:
        queue.append(loop.block())
        yield loop.step()


def bounded_cache(loop):
    table_for = functools.lru_cache(120)(lambda step: loop.block())
    for step in range(10**6):
        yield loop.step(), table_for(step).shape


def collected_each_epoch(loop):
    while True:
        outputs = []
        for _ in DataLoader(range(80)):
            outputs.append(loop.block())
            yield loop.step()


class Cached(torch.utils.data.Dataset):
    def __init__(self, loop):
        self.loop, self.cache = loop, {}

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return len(self.cache.setdefault(index, self.loop.block()))


def cached_dataset(loop):
    loader = DataLoader(Cached(loop), shuffle=True)
    while True:
        yield from (loop.step() for _ in loader)


def kept_losses(loop):
    losses = []
    while True:
        losses.append(loop.model(loop.step()).mean().detach())
        yield


def unfrozen_in_stages(loop):
    optimizers = []
    for step in range(10**6):
        if step % 70 == 20:
            optimizers.append(loop.block(6000))
        yield loop.step()


def evaluated_now_and_then(loop):
    for step in range(10**6):
        if step % 25 == 0:
            with torch.no_grad():
                scores = [loop.model[0](loop.block(16).view(-1, 4)) for _ in range(3)]
        yield loop.step(), scores


@pytest.mark.parametrize(
    "script",
    [
        *(
            random_lengths,
            ever_longer,
            ever_deeper,
            warm_up,
            bounded_queue,
            bounded_cache,
            collected_each_epoch,
            cached_dataset,
        ),
        *(kept_losses, unfrozen_in_stages, evaluated_now_and_then),
    ],
)
def test_a_healthy_run_raises_no_alarm(script, protect, accelerator, allow):
    protected = protect()
    allow(96)
    steps = script(Loop(accelerator))
    for _ in range(220):
        next(steps)
    protected.training.finish()
    assert protected.incidents == []


def test_a_leak_that_is_no_danger_yet_is_told_of_at_the_end(protect, accelerator):
    protected, steps = protect(), hook(accelerator)
    for _ in range(200):
        next(steps)
    assert protected.incidents == []
    protected.training.finish()
    assert [each.holder for each in protected.incidents] == ["features['relu']"]


def test_a_sum_of_losses_is_told_of_although_it_takes_little(protect, accelerator):
    protected, loop, total, pinned = protect(), Loop(accelerator), 0, []
    for step in range(260):
        loss = loop.model(loop.step(8)).mean()
        loss.backward()
        total += loss
        if step < 60:  # Small blocks pin the heap at times, as this does.
            pinned.append(mmap.mmap(-1, MIB // 2, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
    assert [each.holder for each in protected.incidents] == ["total"]


def test_growth_that_no_variable_explains_is_marked_as_a_guess(protect, accelerator, allow):
    protected, loop, hidden = protect(), Loop(accelerator), numpy.empty(100, object)
    allow(48)
    for step in range(100):
        hidden[step] = [loop.block()]  # The search does not look into an array.
        loop.step()
    assert [(each.holder, each.certain) for each in protected.incidents] == [(None, False)]


def test_a_steady_run_is_recorded_with_no_sync_and_no_search(protect, accelerator, allow, monkeypatch):
    protected, loop, searched = protect(), Loop(accelerator), []
    monkeypatch.setattr(HeapScan, "walk", lambda scan, *args: searched.append(scan._device_type))
    for _ in range(100):
        loop.step()
    assert accelerator not in searched
    row = read_steps(protected.folder)[-1]
    assert row.step == 100
    assert 0 < row.device_allocated < row.device_peak <= row.device_limit
    assert row.device_allocated <= row.device_reserved
    assert 0 < row.host_process < row.host_limit
    listeners = protected.training.recorder, protected.training.monitor
    assert count_syncs(lambda: [each.on_step(101, 0.0) for each in listeners]) == 0


def test_the_floors_see_through_noise_and_keep_little():
    noise, steady, rising = random.Random(0), RollingMinima(), RollingMinima()
    false = [
        each for _ in range(50_000) for each in steady.add(noise.uniform(0, 100)) if each.rise > 20 and each.steps >= 96
    ]
    found = [
        each for step in range(2000) for each in rising.add(step / 10 + noise.uniform(0, 100)) if each.steps >= 300
    ]
    assert not false
    assert found[-1].per_step == pytest.approx(0.1, rel=0.2)
    assert sum(map(len, steady._levels)) <= 4 * 16


def test_a_scan_runs_no_code_of_the_script_and_counts_shared_memory_once():
    class Proxy(list):
        def _refuse(self, *args):
            raise AssertionError("its code was run")

        __getattribute__ = __iter__ = __len__ = __eq__ = __repr__ = __sizeof__ = _refuse

    data = torch.zeros(MIB // 4)
    ring = [Proxy([torch.zeros(MIB // 2)])]
    ring.append(ring)
    freed = torch.zeros(MIB)
    freed.untyped_storage().resize_(0)
    odd = [freed, torch.zeros(MIB, device="meta"), torch.eye(3).to_sparse(), nn.LazyLinear(1), types.CellType()]
    scan = HeapScan("cpu", with_ends=True)
    variables = {"views": list(data.split(32)), "ring": ring, "many": [torch.zeros(1024) for _ in range(4096)]}
    scan.walk([Scope("", [*variables.items(), ("odd", odd)])])
    scan.close()
    views, ring, many, odd = (each.bytes / MIB for each in scan.root.children.values())
    assert (views < 4, round(ring), 16 < many < 18, round(odd)) == (True, 2, True, 0)


def test_a_librarys_frames_and_classes_are_searched_too(monkeypatch):
    library = types.ModuleType("plots")
    source = "class Figures:\n    open = []\ndef fit(history):\n    import sys\n    return sys._getframe()"
    exec(compile(source, "/site-packages/plots.py", "exec"), vars(library))
    monkeypatch.setitem(sys.modules, "plots", library)
    scopes = [*library_frames([library.fit([]), sys._getframe()]), *library_modules()]
    names = {name for scope in scopes for name, _ in scope.variables}
    assert {"history", "plots.Figures.open"} <= names
    assert "monkeypatch" not in names
