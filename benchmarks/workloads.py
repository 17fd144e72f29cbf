"""The training script that overhead.py runs, with and without relight. It knows nothing of relight.

    python benchmarks/workloads.py MODEL SCALE DEVICE [STRETCH]

For each number on standard input it trains that many steps, and prints the seconds that they took and, over
the CUDA stand-in, their syncs. STRETCH multiplies the size of the batch.
"""

import ctypes
import itertools
import math
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, TensorDataset


class Transformer(nn.Module):
    def __init__(self, scale, stretch=1):
        super().__init__()
        width = 128 * scale
        self.words, self.positions = nn.Embedding(2000, width), nn.Embedding(64 * scale, width)
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(2))
        )
        self.head = nn.Linear(width, 2000)
        self.batch = [torch.randint(2000, (math.ceil(4 * scale * stretch), 64 * scale))]

    def forward(self, ids):
        hidden = self.words(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return F.cross_entropy(self.head(self.layers(hidden)).flatten(0, 1), ids.flatten())


class ConvNet(nn.Module):
    def __init__(self, scale, stretch=1):
        super().__init__()
        widths = [3, *[32 * scale] * 6]
        blocks = [(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU()) for a, b in itertools.pairwise(widths)]
        self.layers = nn.Sequential(*(layer for block in blocks for layer in block))
        self.head = nn.Linear(widths[-1], 10)
        rows = math.ceil(8 * scale**2 * stretch)
        self.batch = [torch.randn(rows, 3, 32, 32), torch.randint(10, (rows,))]

    def forward(self, images, labels):
        return F.cross_entropy(self.head(self.layers(images).mean((2, 3))), labels)


class GraphNet(nn.Module):
    """Index-heavy: each layer gathers along the edges and scatters back."""

    def __init__(self, scale, stretch=1):
        super().__init__()
        nodes = math.ceil(1500 * scale**2 * stretch)
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))
        self.batch = [torch.randn(nodes, 64), *torch.randint(nodes, (2, 4 * nodes)), torch.randint(64, (nodes,))]

    def forward(self, features, sources, targets, labels):
        for layer in self.layers:
            messages = features[sources] - features.index_select(0, targets)
            features = layer(features.index_add(0, targets, messages / 8)).relu()
        return F.cross_entropy(features, labels)


class Tiny(nn.Module):
    """Next to no work, so that what relight adds to a step stands out."""

    def __init__(self, _scale, _stretch=1):
        super().__init__()
        self.table, self.batch = nn.Embedding(100, 16), [torch.arange(16)]

    def forward(self, ids):
        return F.cross_entropy(self.table(ids), ids)


class Compiled(Transformer):
    def __init__(self, scale, stretch=1):
        super().__init__(scale, stretch)
        self.compile(fullgraph=True)


class MLP(nn.Module):
    """A step of under a millisecond, whose loader shuffles and collates."""

    def __init__(self, _scale, _stretch=1):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
        self.data = TensorDataset(torch.randn(4096, 64), torch.randint(10, (4096,)))

    def loader(self):
        return DataLoader(self.data, 32, sampler=RandomSampler(self.data, True, 10**8))

    def forward(self, features, labels):
        return F.cross_entropy(self.layers(features), labels)


class SlowLoader(ConvNet):
    """Two workers take 80 ms for each batch, so the training waits for them."""

    def loader(self):
        return DataLoader([self.batch] * 1_000_000, None, num_workers=2, collate_fn=self.slowly)

    @staticmethod
    def slowly(batch):
        time.sleep(0.08)
        return batch


class GPT2(nn.Module):
    """Narrow, with the usual 12 layers: as many launches as the real one."""

    def __init__(self, _scale, _stretch=1):
        import transformers

        super().__init__()
        self.inner = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_head=4))
        self.batch = [torch.randint(2000, (4, 64))]

    def forward(self, ids):
        return self.inner(ids, labels=ids).loss


MODELS = {kind.__name__: kind for kind in (Transformer, ConvNet, GraphNet, Tiny, Compiled, MLP, SlowLoader, GPT2)}


def turns():
    """The numbers on standard input. The monotonic clock stands still in between, as if training never paused."""
    clock, waited_s = time.monotonic, 0.0
    time.monotonic = lambda: clock() - waited_s
    while True:
        paused = clock()
        if not (line := sys.stdin.readline()):
            return
        waited_s += clock() - paused
        yield int(line)


def main(name, scale, device, stretch=1):
    torch.manual_seed(0)
    model = MODELS[name](int(scale), float(stretch)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=device == "cuda" or None)
    batches = iter(model.loader() if hasattr(model, "loader") else DataLoader([model.batch] * 1_000_000, None))
    count = getattr(ctypes.CDLL(None), "host_count", lambda _: 0)  # The stand-in's counter 0 is that of the syncs.
    for steps in turns():
        started, syncs = time.perf_counter(), count(0)
        for batch in itertools.islice(batches, steps):
            model(*(each.to(device, non_blocking=True) for each in batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device != "cpu":
            torch.accelerator.synchronize()
        print(time.perf_counter() - started, count(0) - syncs, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
