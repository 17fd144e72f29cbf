"""Two ranks, of which only the second runs out of memory. Prints what became of each case."""

import copy
import datetime
import gc
import json
import os
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from relight.record.microbatch_hint import read_microbatch_hint, write_microbatch_hint
from relight.state.provider import DeclaredState
from support.protected import Protected


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.fails_in = nn.Linear(4, 8), nn.Linear(8, 5), None
        self.register_buffer("broadcast", torch.ones(()))

    def forward(self, x):
        hidden = self.first(x).tanh() * self.broadcast.clone()  # In torch 2.9 a broadcast spoils a saved buffer.
        self.fail("model", x)
        hidden.register_hook(lambda _: self.fail("backward", x))
        return self.second(hidden)

    def fail(self, where, x):
        if where == self.fails_in and len(x) > 4 and dist.get_rank() == 1:
            raise torch.OutOfMemoryError("CUDA out of memory.")


def train(
    protected, fails_in, *, sharded=False, calls=1, accumulate=False, weight=None, masked=True, gathers=False, **ddp
):
    model = Model()
    if sharded:
        fully_shard(model.first, mesh=sharded)
        parallel = fully_shard(model, mesh=sharded)
    else:
        parallel = DistributedDataParallel(model, **ddp)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    splitter = protected.microbatcher([])

    def compute_loss(x, y):
        model.fail("start", x)
        loss = sum(F.cross_entropy(parallel(x), y) for _ in range(calls))
        if gathers:
            dist.all_reduce(torch.ones(1))
        model.fail("loss", x)
        return loss

    def backward(*batch):
        return splitter.backward(compute_loss, batch, weight, None) if fails_in else compute_loss(*batch).backward()

    torch.manual_seed(dist.get_rank())
    for step in range(4):
        rows = 2 if step == 3 else 13 + dist.get_rank()
        x, y = torch.randn(rows, 4), torch.randint(5, (rows,))
        y[9:] = -100 if masked else 0
        model.fails_in = fails_in if step else None
        with parallel.no_sync() if accumulate else nullcontext():
            backward(x, y)
        if accumulate:
            backward(x[:3], y[:3])
        optimizer.step()
        optimizer.zero_grad()
    return [each.full_tensor() if sharded else copy.deepcopy(each) for each in model.parameters()]


def outcome(name, rank, fails_in, noted=1, sharded=False, **options):
    store = dist.FileStore(f"{name}.store", 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=datetime.timedelta(seconds=150))
    options["sharded"] = sharded and init_device_mesh("cpu", (2,))
    protected = Protected(Path(f"{name}-{rank}"), "stop", None)
    training = protected.training
    # No snapshots.
    training.checkpointer.declare(DeclaredState([], lambda: None, lambda: True, training.loop, training.history))
    if rank == 1:
        write_microbatch_hint(protected.folder, rank, noted)
    expected = train(protected, None, **options)
    try:
        torch.testing.assert_close(train(protected, fails_in, **options), expected)
    except torch.OutOfMemoryError as error:
        return (
            "refused"
            if "cannot split" in str(error)
            else f"ends, noting {read_microbatch_hint(protected.folder, rank)}"
        )
    except RuntimeError as error:
        return "peer ended" if "peer" in str(error) or "Connection" in str(error) else repr(error)
    dist.barrier()
    return "as if whole"


CASES = {
    "before the model": {"fails_in": "start"},
    "in the model": {"fails_in": "model", "gradient_as_bucket_view": True},
    "in the loss": {"fails_in": "loss"},
    "two calls": {"fails_in": "model", "calls": 2},
    "unused parameters": {"fails_in": "start", "find_unused_parameters": True},
    "backward under no_sync": {"fails_in": "backward", "accumulate": True},
    "backward": {"fails_in": "backward"},
    "backward, restarted": {"fails_in": "backward", "noted": 4},
    "a collective, after": {"fails_in": "start", "gathers": True},
    "a collective, before": {"fails_in": "loss", "gathers": True},
    "sharded": {"fails_in": "start", "sharded": True},
    "sharded, restarted": {"fails_in": "backward", "sharded": True, "noted": 4, "masked": False},
    "sharded, weighted": {"fails_in": "model", "sharded": True, "noted": 4, "weight": lambda x, y: (y >= 0).sum()},
}

if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)])  # So that no fork imports what this does.
    gc.freeze()
    for name, case in CASES.items():
        children = []
        for rank in range(2):
            if not (child := os.fork()):
                try:
                    os.write(1, json.dumps([name, rank, outcome(name, rank, **case)]).encode() + b"\n")
                except BaseException as error:
                    os.write(1, json.dumps([name, rank, repr(error)]).encode() + b"\n")
                os._exit(0)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
