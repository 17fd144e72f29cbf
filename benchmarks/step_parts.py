"""Where relight's time in a healthy step goes, as shares of the rest of that step.

    python benchmarks/step_parts.py [--device cuda] [--models NAME ...] [--seconds 8]

Each of relight's entry points is timed in place, less the work of torch's that it wraps. A profiler would not do: in a
real step this code runs with cold caches, and takes two to three times as long as in a tight loop. What relight costs
torch's own code, such as the call from C++ into a Python kernel, is in overhead.py's ratios and not here.
"""

import argparse
import collections
import functools
import statistics
import tempfile
import time

import torch
from torch.utils.data import DataLoader
from workloads import MODELS

import relight
from relight.guard.ops.kernels import _Kernel
from relight.runtime.checkpointer import Checkpointer
from relight.runtime.torch_hooks import TorchHooks
from relight.torch_utils import compat, finite

REST = "the step's own work"
PARTS = ("Guarded ops", "Batch and loss", "Reading gradients", "Rest of the gate", "Record and watches", "Snapshots")
WARM_UP_STEPS = 8


class Clock:
    """Charges each moment to the innermost part that is being timed."""

    def __init__(self):
        self.seconds, self._part, self._since = collections.Counter(), REST, time.perf_counter()

    def switch(self, part):
        now, before = time.perf_counter(), self._part
        self.seconds[before] += now - self._since
        self._part, self._since = part, now
        return before

    def timed(self, part, function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            before = self.switch(part)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch(before)

        return wrapper


def instrument(clock):
    guard, batch, gradients, gate, record, snapshots = PARTS

    def time_hook(owner, name, part):
        setattr(owner, name, clock.timed(part, getattr(owner, name)))

    def time_wrapper(name):
        around = getattr(TorchHooks, name)

        def wrapper(hooks, original, *args, **kwargs):
            def rest(*args, **kwargs):
                clock.switch(REST)
                try:
                    return original(*args, **kwargs)
                finally:
                    clock.switch(batch)

            return around(hooks, rest, *args, **kwargs)

        setattr(TorchHooks, name, clock.timed(batch, wrapper))

    def make_kernel(kernel, *args, make=_Kernel.__init__):
        make(kernel, *args)
        kernel._carry_on = clock.timed(REST, kernel._carry_on)

    _Kernel.__init__ = make_kernel
    time_hook(_Kernel, "run", guard)
    for name in ("_around_request", "_around_fetch", "_around_backward"):
        time_wrapper(name)
    time_hook(finite, "norms", gradients)
    time_hook(compat, "largest_magnitudes", gradients)
    time_hook(TorchHooks, "_before_step", gate)
    time_hook(TorchHooks, "_after_step", record)
    for name in ("on_batch_boundary", "on_step"):
        time_hook(Checkpointer, name, snapshots)


def measure(clock, name, device, seconds):
    """Returns the seconds of each part, for each step."""
    model = MODELS[name](1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=device == "cuda" or None)
    steps = []
    for batch in model.loader() if hasattr(model, "loader") else DataLoader([model.batch] * 1_000_000, None):
        model(*(each.to(device, non_blocking=True) for each in batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        clock.switch(REST)
        steps.append(clock.seconds)
        clock.seconds = collections.Counter()
        if len(steps) == WARM_UP_STEPS:
            deadline = time.monotonic() + seconds
        elif len(steps) > WARM_UP_STEPS and time.monotonic() > deadline:
            break
    return steps[WARM_UP_STEPS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=["Transformer", "ConvNet", "GraphNet", "MLP"])
    parser.add_argument("--seconds", type=float, default=8)
    args = parser.parse_args()
    instrument(clock := Clock())
    folder = tempfile.TemporaryDirectory()
    relight.protect(dir=folder.name)
    print(f"| Model | Own work | {' | '.join(PARTS)} |\n{'|---' * (2 + len(PARTS))}|")
    for name in args.models:
        steps = measure(clock, name, args.device, args.seconds)
        rest, *parts = (statistics.fmean(step[part] for step in steps) for part in (REST, *PARTS))
        print(f"| {name} | {rest * 1e3:.3g} ms | {' | '.join(f'{part / rest:.1%}' for part in parts)} |", flush=True)
    return folder


if __name__ == "__main__":
    run_folder = main()  # It is removed at the exit, after relight's last words.
