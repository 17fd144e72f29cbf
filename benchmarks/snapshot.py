"""How long saving the state blocks training, and how long loading it takes, as ratios to a bare `copy_` of it.

    python benchmarks/snapshot.py [--device cuda] [--megabytes 100 400 800] [--rounds 5] [--only-relight] [--cpu-time]

DLRover takes part if it is installed (`pip install dlrover==0.6.1 grpcio`). Files are not synced, and are read from the
page cache. On an accelerator the times run until the copy has arrived; in training the next step hides most of it.
"""

import argparse
import atexit
import functools
import importlib.util
import itertools
import statistics
import tempfile
import time
import warnings
from collections import defaultdict
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from relight.record.checkpoint.persist import persist
from relight.record.config import Program
from relight.record.shm import SharedMemory
from relight.record.start import start_run
from relight.state import inventory
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.serialize.objects import NamedObject
from relight.state.snapshot.snapshotter import Snapshotter

LAYERS = 48
WARM_UP_ROUNDS = 2  # They reserve the buffers.
STEPS = itertools.count(1)
FROM_DISK = "relight, from disk with checksums"
ANEW = "relight, into an optimizer with no state yet"


class State:
    """A third of it is weights, the rest AdamW's moments."""

    def __init__(self, megabytes, device, clock):
        width = int((megabytes * 1e6 / 12 / LAYERS) ** 0.5)
        model = nn.Sequential(*(nn.Linear(width, width, device=device) for _ in range(LAYERS)))
        optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
        for parameter in model.parameters():
            parameter.grad = torch.ones_like(parameter)
        optimizer.step()
        optimizer.zero_grad()
        self.device, self.objects = device, {"model": model, "optimizer": optimizer}
        self.clock = clock

    def tensors(self):
        moments = self.objects["optimizer"].state_dict()["state"]
        named = {f"{index}.{name}": each for index, state in moments.items() for name, each in state.items()}
        return {**self.objects["model"].state_dict(), **named}

    def fill(self, tensors):
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors[name])

    def seconds(self, work):
        started = self.clock()
        work()
        if self.device != "cpu":
            torch.accelerator.synchronize()
        return self.clock() - started


# Each method yields the seconds of a save and of a load, for round after round.


def bare_copy(state, _folder):
    is_pinned = state.device != "cpu"
    buffers = {name: torch.zeros(each.shape, pin_memory=is_pinned) for name, each in state.tensors().items()}

    def save(tensors):
        for name, each in tensors.items():
            buffers[name].copy_(each, non_blocking=True)

    while True:
        save_s = state.seconds(functools.partial(save, state.tensors()))
        yield save_s, state.seconds(lambda: state.fill(buffers))


def relight_in_memory(state, folder, from_disk=False, anew=False):
    snapshots, run = Snapshotter(SharedMemory.create()), start_run(Program(name="benchmark"), folder).folder
    saved, names = (
        inventory.State([NamedObject(*each) for each in state.objects.items()]),
        {name: name for name in state.objects},
    )

    def load():
        if from_disk:
            for name in names:
                checkpoint.verify(name)
            return CheckpointReader.of_checkpoint(checkpoint).load(state.objects, names)
        with snapshots.memory.newest() as slot:
            return CheckpointReader.of_slot(slot).load(state.objects, names)

    checkpoint = None
    try:
        while True:
            save_s = state.seconds(lambda: snapshots.take(saved, next(STEPS), exact=True, overlap=True))
            snapshots.wait()
            checkpoint = checkpoint or (persist(snapshots.memory, run) if from_disk else None)
            if anew:
                state.objects["optimizer"].state.clear()
            yield save_s, state.seconds(load)
    finally:
        snapshots.close()


def dlrover(state, folder):
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer, StorageType

    flash = DdpCheckpointer(str(folder))
    atexit.register(Path("/dev/shm/ckpt_shm_0").unlink, missing_ok=True)  # It leaves its buffer behind.
    while True:
        save_s = state.seconds(lambda: flash.save_checkpoint(next(STEPS), state.tensors(), "", StorageType.MEMORY))
        yield save_s, state.seconds(lambda: state.fill(flash.load_checkpoint()))


def dcp_async_save(state, folder):
    """With a stager that keeps its buffers, which is its quickest form. That of torch 2.11 works only once."""
    new_stager = functools.partial(DefaultStager, StagingOptions(state.device != "cpu", False, False, False))
    stager, pending = new_stager(), []

    def save():
        staging = stager if torch.__version__ >= "2.13" else new_stager()
        pending.append(dcp.async_save(state.tensors(), checkpoint_id=folder, async_stager=staging, no_dist=True))

    while True:
        save_s = state.seconds(save)
        saving = pending.pop()
        getattr(saving, "upload_completion", saving).result()
        yield save_s, state.seconds(lambda: dcp.load(state.tensors(), checkpoint_id=folder, no_dist=True))


def through_a_file(write, read):
    def method(state, folder):
        while True:
            save_s = state.seconds(lambda: write(state.tensors(), folder / "state"))
            yield save_s, state.seconds(lambda: state.fill(read(folder / "state")))
            (folder / "state").unlink()

    return method


METHODS = {
    "`copy_`": bare_copy,
    "relight": relight_in_memory,
    FROM_DISK: functools.partial(relight_in_memory, from_disk=True),
    ANEW: functools.partial(relight_in_memory, anew=True),
    **({"DLRover, in memory": dlrover} if importlib.util.find_spec("dlrover") else {}),
    "`dcp.async_save`": dcp_async_save,
    "safetensors": through_a_file(safetensors.torch.save_file, safetensors.torch.load_file),
    "`torch.save`": through_a_file(torch.save, torch.load),
}


def measure(method, state, rounds):
    """For saving and for loading: its seconds in each round, with those of the `copy_` just before."""
    with tempfile.TemporaryDirectory() as folder:
        pairs = zip(bare_copy(state, None), method(state, Path(folder)), strict=True)
        times = list(itertools.islice(pairs, WARM_UP_ROUNDS, WARM_UP_ROUNDS + rounds))
    return [[(copy[which], own[which]) for copy, own in times] for which in (0, 1)]


def cell(pairs, as_ratio):
    if not as_ratio:
        return f"{statistics.median(own for _, own in pairs) * 1e3:.0f} ms"
    low, median, high = statistics.quantiles(own / copy for copy, own in pairs)
    return f"{median:.2f} ({low:.2f} to {high:.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[100, 400, 800])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only-relight", action="store_true")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with OMP_NUM_THREADS=1")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", module="torch.distributed.checkpoint")
    rows = {"Stall": defaultdict(list), "Load": defaultdict(list)}
    for megabytes in args.megabytes:
        state = State(megabytes, args.device, time.process_time if args.cpu_time else time.perf_counter)
        for name, method in METHODS.items():
            if args.only_relight and not (name.startswith("relight") or method is bare_copy):
                continue
            for table, pairs in zip(rows.values(), measure(method, state, args.rounds), strict=True):
                table[name].append(cell(pairs, as_ratio=method is not bare_copy))
    for name in (FROM_DISK, ANEW):  # They save as the row above does.
        rows["Stall"].pop(name, None)
    for title, table in rows.items():
        print(f"\n| {title} / `copy_`: median (quartiles) | {' | '.join(f'{each:,} MB' for each in args.megabytes)} |")
        print("|---" * (1 + len(args.megabytes)) + "|")
        for name, cells in table.items():
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
