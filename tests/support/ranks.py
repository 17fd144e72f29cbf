"""One training script for all tests of several ranks, and ways to start it."""

import json
import sys
import textwrap

import psutil

from support.commands import is_gone, wait_until

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
ON_LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}

_SCRIPT = """
import hashlib, os, signal, sys, threading, time
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

def once(name):
    return not os.path.exists(name) and not open(name, "x").close()

def die(after_s=0):
    threading.Timer(after_s, os.kill, (os.getpid(), signal.SIGKILL)).start()

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(21, 16), nn.Linear(16, 33), nn.BatchNorm1d(33), nn.Dropout(0.2), nn.Linear(33, 1))

if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    model = build()
    if {sharded}:
        from torch.distributed.fsdp import fully_shard
        fully_shard(model[1])
        parallel = fully_shard(model)
    else:
        parallel = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    data = TensorDataset(torch.randint(21, (240,)), torch.randn(240, 1))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=4, sampler=sampler)
    torch.manual_seed(rank)
    if {resumable}:
        import relight
        run = relight.Run(model=parallel, optimizer=optimizer, **{run_options})
    step = 0
    for epoch in run.epochs({epochs}) if {resumable} else range({epochs}):
        sampler.set_epoch(epoch)
        for x, y in run.batches(loader) if {resumable} else loader:
            step = run.step if {resumable} else step
{each_step}
            (parallel(x) - y).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            step += 1
    state = [*model.state_dict().values(), *(each["exp_avg"] for each in optimizer.state.values())]
    whole = [each.full_tensor() if hasattr(each, "full_tensor") else each for each in state]
    digest = lambda tensors: hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in tensors)).hexdigest()
    os.write(1, f"{{rank}} {{digest(whole[:3])}} {{digest(whole)}}\\n".encode())
    if rank == 0:
        torch.save(whole, "final.pt")
    dist.barrier()
    dist.destroy_process_group()
"""


def script(each_step="pass", *, sharded=False, resumable=True, epochs=2, **run_options):
    each_step = textwrap.indent(textwrap.dedent(each_step).strip(), " " * 12)
    return _SCRIPT.format(**locals())


def digests(result):
    """For each rank, that of the replicated weights and that of all its state. A restart may have repeated them."""
    assert result.returncode == 0, result.stderr
    return {rank: tuple(rest) for rank, *rest in map(str.split, result.stdout.splitlines())}


def undisturbed(project, ranks, **options):
    """The digests under plain torchrun, with no relight. gloo's threads may abort a Python that ends in good order."""
    name = project.write(script(resumable=False, **options) + "    os._exit(0)\n", "plain.py")
    return digests(project.call([*TORCHRUN, f"--nproc-per-node={ranks}", name], env=ON_LOOPBACK))


def events(project, kind):
    paths = [*project.path.glob("*/events.jsonl"), *project.path.glob("relight-runs/*/events.jsonl")]
    lines = (line for path in paths for line in path.read_text().splitlines(True))
    return [event for line in lines if line.endswith("\n") and (event := json.loads(line))["event"] == kind]


def processes_in(project):
    found = []
    for process in psutil.process_iter(["cwd"]):
        if process.info["cwd"] == str(project.path) and not is_gone(process):
            found.append(process)
    return found


def wait_for_step(project, step):
    def has_passed():
        texts = [path.read_text() for path in project.path.glob("*/progress.json")]
        return any(text and json.loads(text)["steps"] >= step for text in texts)

    wait_until(has_passed, f"step {step} has passed")
