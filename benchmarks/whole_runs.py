"""What `relight run` costs from the outside: start-up, the time from a death to the next step, and a long run.

python benchmarks/whole_runs.py [--starts 20] [--restarts 5] [--steps 100000]
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from overhead import PLAIN, PROTECTED, ratio, training

SCRIPT = """
import os, sys, time, torch
model = torch.nn.Sequential(torch.nn.Embedding(100, 16), torch.nn.Linear(16, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
loader = torch.utils.data.DataLoader(torch.arange(10))
if sys.argv[1:]:
    import relight
    loader = relight.Run(model=model, optimizer=optimizer).batches(loader)
for step, ids in enumerate(loader):
    model(ids).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 0:
        print(time.time(), flush=True)
    if sys.argv[1:] and step == 5 and not os.path.exists("died"):
        open("died", "w").close()
        time.sleep(float(sys.argv[1]))
        print(time.time(), flush=True)
        os.kill(os.getpid(), 9)
"""
WITHOUT_TORCH = 'date +%s%N; for _ in $(seq 20); do "$0" -c pass; done; date +%s%N'
TURN_STEPS = 500


def moments(command, *arguments, spare_after_s="inf"):
    """The start, and each time that the script printed."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(SCRIPT)
        options = {"cwd": folder, "env": os.environ | {"RELIGHT_SPARE_AFTER_S": spare_after_s}, "check": True}
        started = time.time()
        output = subprocess.run([*command, "train.py", *map(str, arguments)], capture_output=True, **options)
        return [started, *map(json.loads, output.stdout.splitlines())]


def start_s(command):
    started, first = moments(command)
    return first - started


def starts(plain_first):
    """Seconds to the first step: under python, under relight, and under a command that relight has started."""
    order = 1 if plain_first else -1
    return [start_s(command) for command in (PLAIN, PROTECTED, [*PROTECTED, "env", *PLAIN])[::order]][::order]


def start_without_torch_ms(before):
    """What a Python that does nothing takes, as the mean of 20 starts under one command."""
    with tempfile.TemporaryDirectory() as folder:
        command = [*before, "sh", "-c", WITHOUT_TORCH, *PLAIN]
        first, last = map(int, subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout.split())
    return (last - first) / 20e6


def restarts():
    """From a death to the next step, as a share of a cold start: with a spare interpreter, and without."""
    cold_s = start_s(PLAIN)
    *_, died, resumed = moments(PROTECTED, 0)
    *_, died_beside_spare, resumed_in_spare = moments(PROTECTED, 2 * cold_s, spare_after_s="0")
    return (resumed_in_spare - died_beside_spare) / cold_s, (resumed - died) / cold_s


def long_run(steps):
    """Seconds a step in each turn, under python and under relight, for a model that takes almost no time."""
    with training(PLAIN, "Tiny", 1, "cpu") as plain, training(PROTECTED, "Tiny", 1, "cpu") as protected:
        plain(1), protected(1)
        return [
            (plain(TURN_STEPS) / TURN_STEPS, protected(TURN_STEPS) / TURN_STEPS) for _ in range(steps // TURN_STEPS)
        ]


def row(name, values, unit=""):
    low, median, high = statistics.quantiles(values)
    print(f"| {name} | {median:.2f}{unit} | {low:.2f} to {high:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=20)
    parser.add_argument("--restarts", type=int, default=5)
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    pairs = [starts(number % 2) for number in range(args.starts)]
    from_spare, from_cold = zip(*(restarts() for _ in range(args.restarts)), strict=True)
    print("| Measure | Median | Quartiles |\n|---|---|---|")
    row("Cold start to the first step, under python", [plain for plain, _, _ in pairs], " s")
    row("Added by `relight run`", [protected - plain for plain, protected, _ in pairs], " s")
    row("The same for a script under another command", [followed - plain for plain, _, followed in pairs], " s")
    idle = [start_without_torch_ms(PROTECTED) - start_without_torch_ms([]) for _ in pairs]
    row("Added to a Python under the command that does not import torch", idle, " ms")
    row("SIGKILL to the first resumed step / cold start", from_spare)
    row("The same without a spare interpreter", from_cold)
    turns = long_run(args.steps)
    tenth = len(turns) // 10
    row("A step of the tiny model, under python", [plain * 1e3 for plain, _ in turns], " ms")
    for name, part in (("first", turns[:tenth]), ("last", turns[-tenth:])):
        row(
            f"Under relight / under python, in the {name} tenth of {args.steps:,} steps",
            [ratio([each]) for each in part],
        )


if __name__ == "__main__":
    main()
