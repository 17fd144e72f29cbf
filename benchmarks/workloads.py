"""The training script that overhead.py runs, with and without relight. It knows nothing of relight.

    python benchmarks/workloads.py MODEL SCALE DEVICE [STRETCH]

For each number on standard input it trains that many steps, and prints the seconds that they took. STRETCH
multiplies the size of the batch.
"""

import itertools
import math
import sys
import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader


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


MODELS = {kind.__name__: kind for kind in (Transformer, ConvNet, GraphNet, Tiny)}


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
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    batches = iter(DataLoader([model.batch] * 1_000_000, batch_size=None))
    for steps in turns():
        started = time.perf_counter()
        for batch in itertools.islice(batches, steps):
            model(*(each.to(device, non_blocking=True) for each in batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device != "cpu":
            torch.accelerator.synchronize()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
