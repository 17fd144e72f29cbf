"""What `relight run`, with its defaults, costs a healthy training step, as a ratio to the same script under python.

    python benchmarks/overhead.py [--device cuda] [--models NAME ...] [--scales 1] [--launches 3] [--turns 20]

Both processes are alive at once and take turns, so that they see the same machine. They are launched several times,
because a process's speed depends on where its memory happens to lie. `--control` sets python against python, and
`--floor` against floor.py.

Three things steady both processes:
- The batch is enlarged until a trial step takes `--least-step-ms`. The machine may be faster afterwards.
- glibc is told to keep freed memory. Whether it gives a step's memory back is otherwise luck, and decides a fifth of
  the speed.
- `time.monotonic` stands still while a process waits for its turn. Snapshots are paced by it, and would come twice as
  often.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

SCRIPT = Path(__file__).resolve().with_name("workloads.py")
PLAIN, PROTECTED = [sys.executable], [sys.executable, "-m", "relight", "run"]
FLOOR = [sys.executable, SCRIPT.with_name("floor.py")]
STRETCHED = ("Transformer", "ConvNet", "GraphNet", "Compiled")  # The others have a size of their own.
TURN_S = 0.25
WARM_UP_STEPS = 8
STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(1 << 34), "MALLOC_MMAP_MAX_": "0"}


@contextlib.contextmanager
def training(command, *arguments):
    """Yields a function that trains so many steps, and returns their seconds. It notes their syncs."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": os.environ | STEADY_HEAP}
    with tempfile.TemporaryDirectory() as folder:
        options = ["--dir", f"{folder}/run"] if command is PROTECTED else []
        with subprocess.Popen([*command, *options, SCRIPT, *map(str, arguments)], **pipes) as process:

            def train(steps):
                print(steps, file=process.stdin, flush=True)
                seconds, train.syncs = map(float, process.stdout.readline().split())
                return seconds

            yield train


def launch(other, turns, *arguments):
    """Seconds a step in each turn: under python, and under `other`. Then the syncs that `other` adds to a step."""
    with training(PLAIN, *arguments) as plain, training(other, *arguments) as protected:
        protected(WARM_UP_STEPS)
        plain(WARM_UP_STEPS)
        steps = max(1, round(TURN_S * 2 / plain(2)))
        orders = ((plain, protected), (protected, plain))
        times = [{train: train(steps) / steps for train in orders[turn % 2]} for turn in range(turns)]
        return [(each[plain], each[protected]) for each in times], (protected.syncs - plain.syncs) / steps


def stretch_for(least_step_s, *arguments):
    stretch = 1.0
    while True:
        with training(PLAIN, *arguments, stretch) as plain:
            plain(WARM_UP_STEPS)
            step_s = statistics.median(plain(1) for _ in range(WARM_UP_STEPS))
        if step_s >= least_step_s:
            return stretch
        stretch *= 1.1 * least_step_s / step_s


def ratio(times):
    """Of the totals, so that rare costs such as snapshots count."""
    return sum(protected for _, protected in times) / sum(plain for plain, _ in times)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--models", nargs="+", default=[*STRETCHED, "MLP", "SlowLoader"])
    parser.add_argument("--scales", type=int, nargs="+", default=[1])
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--turns", type=int, default=20)
    parser.add_argument("--least-step-ms", type=float, default=30)
    parser.add_argument("--control", dest="other", action="store_const", const=PLAIN, default=PROTECTED)
    parser.add_argument("--floor", dest="other", action="store_const", const=FLOOR)
    args = parser.parse_args()
    counts_syncs = "CUDA_HOST" in os.environ
    heads = "| Model | Scale | Plain step | Ratio: median launch | Range of launches | Quartiles of turns |"
    print(heads + " Added syncs |" * counts_syncs + "\n" + "|---" * (6 + counts_syncs) + "|")
    for model in args.models:
        for scale in args.scales:
            workload = model, scale, args.device
            is_stretched = args.least_step_ms and model in STRETCHED
            stretch = stretch_for(args.least_step_ms / 1e3, *workload) if is_stretched else 1
            results = [launch(args.other, args.turns, *workload, stretch) for _ in range(args.launches)]
            launches, syncs = zip(*results, strict=True)
            ratios, turns = sorted(map(ratio, launches)), [turn for each in launches for turn in each]
            low, _, high = statistics.quantiles(protected / plain for plain, protected in turns)
            print(
                f"| {model} | {scale} | {statistics.median(plain for plain, _ in turns) * 1e3:.3g} ms "
                f"| {statistics.median(ratios):.3f} | {ratios[0]:.3f} to {ratios[-1]:.3f} | {low:.3f} to {high:.3f} |"
                + (f" {statistics.median(syncs):.1f} |" if counts_syncs else ""),
                flush=True,
            )


if __name__ == "__main__":
    main()
