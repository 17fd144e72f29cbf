"""What the memory record and `run.backward` cost, as ratios within one process.

python benchmarks/memory.py [--device cuda]
"""

import argparse
import atexit
import random
import shutil
import statistics
import tempfile
import time

import torch
from torch import nn

import relight
from relight.runtime.process import ProtectedProcess

ROUNDS, ROWS, MICROBATCHES = 100, 32, 4


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    folder = tempfile.mkdtemp(prefix="relight-benchmark-")
    atexit.register(shutil.rmtree, folder)  # before the Run, whose own last words then come first
    layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(64, 4, 256, 0.0, batch_first=True), 2)
    model = nn.Sequential(nn.Embedding(500, 64), layers, nn.Linear(64, 500), nn.Flatten(0, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    run = relight.Run(model=model, optimizer=optimizer, dir=folder)
    tokens = torch.randint(500, (ROWS, 32), device=device)
    training = ProtectedProcess.active.training

    def loss_of(x):
        return nn.functional.cross_entropy(model(x), x.flatten())

    def loss_of_a_microbatch(x):
        if len(x) > ROWS // MICROBATCHES:
            raise torch.OutOfMemoryError
        return loss_of(x)

    def timed(work):
        clock = time.process_time if device == "cpu" else time.perf_counter
        started = clock()
        work()
        optimizer.step()  # The gate waits for the device.
        optimizer.zero_grad()
        return clock() - started

    ways = {
        "backward()": lambda: loss_of(tokens).backward(),
        "run.backward, whole": lambda: run.backward(loss_of, tokens),
        f"run.backward, {MICROBATCHES} micro-batches": lambda: run.backward(loss_of_a_microbatch, tokens),
    }
    rounds = [{name: timed(ways[name]) for name in random.sample(list(ways), len(ways))} for _ in range(ROUNDS)]
    step_s = statistics.median(each["backward()"] for each in rounds)
    print(f"a step takes {step_s * 1000:.1f} ms")
    for name in list(ways)[1:]:
        low, median, high = statistics.quantiles([each[name] / each["backward()"] for each in rounds])
        print(f"{name}: {median:.3f}x (quartiles {low:.3f} to {high:.3f})")
    started, rows = time.process_time(), 50_000
    for step in range(run.step + 1, run.step + 1 + rows):
        training.recorder.on_step(step, 0.0)
        training.monitor.on_step(step, 0.0)
    row_s = (time.process_time() - started) / rows
    print(f"the record and the leak finder: {row_s * 1e6:.0f} us a step, {row_s / step_s:.2%} of this one")


if __name__ == "__main__":
    main()
