"""What a large state costs under `relight run`: with a frozen base, in host memory, and at a restart.

    python benchmarks/large_state.py [--device cuda] [--megabytes 200 2000] [--steps 20] [--cpu-time]

Each figure comes from a real run of this file as a `Run` script, with a snapshot at every step. The memory is that of
all the run's processes, without mapped files, and is sampled from outside. The run is killed once and restarted.
"""

import argparse
import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import psutil

LAYERS = 100
WARM_UP_STEPS = 3  # They reserve the slots.
SAMPLE_EVERY_S = 0.05


def train(args):
    """Train one layer in a hundred, or all of them, and print each step's times."""
    import torch
    from torch import nn

    clock = time.thread_time if args.cpu_time else time.perf_counter

    def seconds(work):
        started = clock()
        work()
        if args.device != "cpu":
            torch.accelerator.synchronize()
        return clock() - started

    (megabytes,) = args.megabytes
    width = int((megabytes * 1e6 / (4 if args.train == "head" else 12) / LAYERS) ** 0.5)
    model = nn.Sequential(*(nn.Linear(width, width, bias=False, device=args.device) for _ in range(LAYERS)))
    model[:-1].requires_grad_(args.train == "all")
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], foreach=False)
    batches, run = range(args.steps), None
    if not args.plain:
        import relight

        run = relight.Run(model=model, optimizer=optimizer)
        print(json.dumps({"loaded_at": time.time()}), flush=True)
    weights = list(model.state_dict().values())
    buffers = [torch.zeros(each.shape, pin_memory=args.device != "cpu") for each in weights if args.train == "head"]
    batches = iter(run.batches(batches) if run else batches)
    for step in range(run.step if run else 0, args.steps):
        stall_s = seconds(lambda: next(batches))
        behind_s = seconds(join_snapshot_thread) if step % 2 else None
        if args.train == "all" and run and step == WARM_UP_STEPS + 1 and not os.path.exists("killed"):
            Path("killed").write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)
        model(torch.ones(1, width, device=args.device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        copy_s = seconds(lambda: [target.copy_(each) for target, each in zip(buffers, weights, strict=False)])
        print(json.dumps({"stall_s": stall_s, "behind_s": behind_s, "copy_s": copy_s}), flush=True)


def join_snapshot_thread():
    for thread in threading.enumerate():
        if thread.name == "relight-snapshot":
            thread.join()


def memory_of(processes):
    """Return the private bytes of the processes, and those of the shared memory that they hold."""
    private, shared = 0, {}
    for process in processes:
        with contextlib.suppress(OSError, psutil.Error):
            usage = process.memory_info()
            private += usage.rss - usage.shared
            for link in Path(f"/proc/{process.pid}/fd").iterdir():
                if "relight-slot" in os.readlink(link):
                    shared[link.stat().st_ino] = link.stat().st_blocks * 512
    return private, sum(shared.values())


def observe(args, megabytes, *options, steps=None):
    """Run the script, and return what it has printed, its peaks of memory, and when things happened after a kill."""
    script = [
        Path(__file__).resolve(),
        "--device",
        args.device,
        "--megabytes",
        megabytes,
        "--steps",
        steps or args.steps,
        *options,
    ]
    script += ["--cpu-time"] * args.cpu_time
    launcher = [] if "--plain" in options else ["-m", "relight", "run", "--dir", "run", "--snapshot-every", "1"]
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryFile("w+") as output:
        folder, peaks, family, written_at = Path(name), (0, 0), set(), None
        command = [sys.executable, *launcher, *map(str, script)]
        variables = os.environ | {"RELIGHT_SPARE_AFTER_S": "inf"}  # Only the slower runs would have one.
        process = psutil.Popen(command, cwd=folder, env=variables, stdout=output, stderr=subprocess.DEVNULL)
        while process.poll() is None:
            with contextlib.suppress(OSError, ValueError, psutil.Error):
                family.update([process, *process.children(recursive=True)])
                events = map(json.loads, (folder / "run/events.jsonl").read_text().splitlines())
                writers = [event["process"]["pid"] for event in events if event["event"] == "keeper"]
                family.update(map(psutil.Process, writers[-1:]))
            peaks = tuple(map(max, peaks, memory_of(family)))
            written_at = written_at or (time.time() if any(folder.glob("run/checkpoints/[0-9]*")) else None)
            time.sleep(SAMPLE_EVERY_S * (1 if "all" in options else 10))  # Sampling would disturb the stalls.
        if process.returncode:
            sys.exit(f"{' '.join(command)} has failed")
        output.seek(0)
        killed_at = float((folder / "killed").read_text()) if (folder / "killed").exists() else None
        return list(map(json.loads, output)), peaks, killed_at, written_at


def with_quartiles(ratios):
    low, median, high = statistics.quantiles(ratios)
    return f"{median:.3f} ({low:.3f} to {high:.3f})"


def with_frozen_base(args, megabytes):
    lines, (_, shared), _, _ = observe(args, megabytes, "--train", "head")
    steps = [line for line in lines if "stall_s" in line][WARM_UP_STEPS:]
    whole = [(step["stall_s"] + step["behind_s"]) / step["copy_s"] for step in steps if step["behind_s"]]
    return {
        "`copy_` of the model": f"{statistics.median(step['copy_s'] for step in steps) * 1e3:.0f} ms",
        "Stall / `copy_`: median (quartiles)": with_quartiles(step["stall_s"] / step["copy_s"] for step in steps),
        "The same with the work of the snapshot's thread": with_quartiles(whole),
        "Shared memory / model": f"{shared / (megabytes * 1e6):.2f}",
    }


def with_all_trained(args, megabytes):
    _, (alone, _), _, _ = observe(args, megabytes, "--train", "all", "--plain", steps=WARM_UP_STEPS + 4)
    lines, (private, shared), killed_at, written_at = observe(
        args, megabytes, "--train", "all", steps=WARM_UP_STEPS + 4
    )
    loaded_at = [line["loaded_at"] for line in lines if "loaded_at" in line][-1]
    return {
        "Peak of python alone": f"{alone / 1e6:,.0f} MB",
        "Added by relight's processes, beside the slots": f"{(private - alone) / 1e6:,.0f} MB",
        "Shared memory / state": f"{shared / (megabytes * 1e6):.2f}",
        "From the kill until the new trainer has loaded the slot": f"{loaded_at - killed_at:.1f} s",
        "From the kill until the slot is on disk": f"{written_at - killed_at:.1f} s",
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    parser.add_argument("--train", choices=["head", "all"], help=argparse.SUPPRESS)
    parser.add_argument("--plain", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.train:
        train(args)
        return
    for title, measure in (("1% of the model trained", with_frozen_base), ("All trained", with_all_trained)):
        columns = [measure(args, megabytes) for megabytes in args.megabytes]
        print(f"\n| {title} | {' | '.join(f'{each:,} MB' for each in args.megabytes)} |")
        print("|---" * (1 + len(columns)) + "|")
        for row in columns[0]:
            print(f"| {row} | {' | '.join(column[row] for column in columns)} |", flush=True)


if __name__ == "__main__":
    main()
