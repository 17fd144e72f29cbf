"""The script that the campaign trains: shuffling, a worker, augmentation, dropout, BatchNorm and a scheduler."""

import hashlib
import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import relight


class Data(Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        return index % 50, torch.randn(1) + index % 3


def publish(path, text):
    Path(f".{path}").write_text(text)
    os.replace(f".{path}", path)


def main(name, layout, steps, bad_data, kind):
    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    bad = {step: kind for step, kind, on_rank in json.loads(bad_data) if on_rank == rank}
    torch.manual_seed(0)
    layers = nn.Embedding(50, 256), nn.Linear(256, 256), nn.BatchNorm1d(256), nn.Dropout(0.1), nn.Linear(256, 1)
    model = nn.Sequential(*layers)
    if layout != "alone":
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        model = fully_shard(model) if layout == "FSDP2" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    sampler = DistributedSampler(Data(), ranks, rank)
    loader = DataLoader(Data(), 4, sampler=sampler, num_workers=1)
    torch.manual_seed(rank)
    run = relight.Run(model=model, optimizer=optimizer, scheduler=scheduler) if kind == "Run" else None
    epochs, step = -(-int(steps) // len(loader)), 0
    for epoch in run.epochs(epochs) if run else range(epochs):
        sampler.set_epoch(epoch)
        for x, y in run.batches(loader) if run else loader:
            step = run.step if run else step
            if name == "run" and step < int(steps):
                publish(f"trainer-{rank}", str(os.getpid()))
                time.sleep(0.01 if step < int(Path("slow-from").read_text()) else 1)
            if os.path.exists(f"exhaust-{rank}"):
                os.unlink(f"exhaust-{rank}")
                torch.empty(1 << 50)
            x[0] += 50 * (bad.get(step) == "bad index")
            y[0] += float("nan") if bad.get(step) == "NaN" else 0
            (model(x) - y).square().mean().backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            step += 1
    tensors = [each.to_local() if hasattr(each, "to_local") else each for each in model.state_dict().values()]
    publish(f"{name}-{rank}.sha", hashlib.sha256(b"".join(each.numpy().tobytes() for each in tensors)).hexdigest())
    if layout != "alone":
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
