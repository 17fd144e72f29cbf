"""The script that the campaign trains: shuffling, a worker, augmentation, dropout, BatchNorm and a scheduler.

It reads its task from NAME.json. The run that is struck, and not the undisturbed one, also takes orders through files.
"""

import hashlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
RUINOUS_RATES = 5.0, 50.0, 500.0, 5000.0, 50000.0
LEAST_LOSS = 5  # The loss of four samples varies so much that it would look like the start of a divergence.


class Data(Dataset):
    def __len__(self):
        return 240

    def __getitem__(self, index):
        return index % 50, torch.randn(1) + index % 3


# The campaign's orders


def publish(path, text):
    Path(f".{path}").write_text(text)
    os.replace(f".{path}", path)


def take_order(name):
    """Return the text of an order for this rank, once, or None."""
    if (path := Path(f"{name}-{RANK}")).exists():
        text = path.read_text()
        path.unlink()
        return text
    return None


def pause():
    publish("paused", str(os.getpid()))
    while os.path.exists("paused"):
        time.sleep(0.01)


def pause_in_the_next_load():
    """Wait once a resume has put one object back, and not yet the others."""
    from relight.state import checkpoint_reader

    def load_and_pause(*arguments, **options):
        checkpoint_reader.load_state = load
        load(*arguments, **options)
        pause()

    load, checkpoint_reader.load_state = checkpoint_reader.load_state, load_and_pause


def die_in_the_next_snapshot(share):
    """Be killed once that share of the tensors is in the slot."""
    from relight.state.snapshot.slot_writer import SlotWriter

    def copy_and_die(writer, indices, tensors):
        copy(writer, indices[: round(share * len(indices))], tensors)
        os.kill(os.getpid(), signal.SIGKILL)

    copy, SlotWriter.copy = SlotWriter.copy, copy_and_die


def obey(step, pace_s):
    if not os.path.exists(life := f"life-{RANK}-{os.getpid()}"):
        publish(life, str(step))
    # Past the limit each step takes twice as long, so that a busy machine gets to the fault before the script is over.
    began = time.monotonic()
    time.sleep(pace_s)
    while (ahead := step - int(Path("limit").read_text())) >= 0 and time.monotonic() - began < 0.2 * 2**ahead:
        time.sleep(0.02)
    if take_order("exhaust") is not None:
        torch.empty(1 << 50)
    if share := take_order("die-in-snapshot"):
        die_in_the_next_snapshot(float(share))


# The training


def local_part(tensor):
    return getattr(tensor, "ds_tensor", getattr(tensor, "_local_tensor", tensor))


def build(layout, variant):
    torch.manual_seed(0)
    front = nn.Sequential(nn.Embedding(50, 256), nn.Linear(256, 256))
    model = nn.Sequential(front, nn.BatchNorm1d(256), nn.Dropout(0.1), nn.Linear(256, 1))
    if variant == "frozen":  # It is large enough to be held apart from the slots.
        model.insert(1, nn.Linear(256, 256).requires_grad_(False))
    if variant == "compiled":
        options = {"compile_threads": 1, "cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}
        torch._inductor.config.load_config(options)  # Or each start probes the processor, and starts a pool.
        model[0] = torch.compile(front)
    if layout.startswith("ZeRO"):
        return with_deepspeed(model, int(layout[-1]))
    if layout != "alone":
        from torch.distributed.fsdp import fully_shard

        dist.init_process_group("gloo")
        model = fully_shard(model) if layout == "FSDP2" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.995)


def with_deepspeed(model, stage):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo serves, and nothing has to be compiled.
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    sizes = {"reduce_bucket_size": 100_000, "stage3_param_persistence_threshold": 300}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.001, "warmup_num_steps": 200}},
        "zero_optimization": {"stage": stage, **sizes},
    }
    optimizer = torch.optim.AdamW(model.parameters())
    engine, optimizer, _, scheduler = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    return engine, optimizer, scheduler


def is_ruined(model):
    (scale,) = [each.weight for each in model.modules() if isinstance(each, nn.BatchNorm1d)]
    return bool((local_part(scale) - 1).abs().max() > 0.5)


def update(model, optimizer, scheduler, loss, ruinous_rate):
    if hasattr(model, "zero_optimization_stage"):
        model.backward(loss)
        model.step()
        return
    loss.backward()
    rate = optimizer.param_groups[0]["lr"]
    optimizer.param_groups[0]["lr"] = ruinous_rate or rate
    optimizer.step()
    optimizer.param_groups[0]["lr"] = rate
    scheduler.step()
    optimizer.zero_grad()


@torch.no_grad()
def roll_back_by_hand(step, rollbacks, kept, model, optimizer):
    """Do what relight has said that it did. Each rollback is a step to go back to, and the step at which to do so."""
    for good, at in (each for each in rollbacks if step in each):
        tensors = [*model.state_dict().values(), *(one for each in optimizer.state.values() for one in each.values())]
        if step == good:
            kept[at] = [each.clone() for each in tensors]
        else:
            for tensor, earlier in zip(tensors, kept.pop(at), strict=True):
                tensor.copy_(earlier)


def digest(model):
    parts = map(local_part, [*model.parameters(), *model.buffers()])
    return hashlib.sha256(b"".join(each.detach().numpy().tobytes() for each in parts)).hexdigest()


def main(name):
    task, is_struck, kept = json.loads(Path(f"{name}.json").read_text()), name == "run", {}
    bad = {step: kind for step, kind, rank in task["bad_data"] if rank == RANK}
    rates = {step + later: rate for step in task["divergences"] for later, rate in enumerate(RUINOUS_RATES)}
    if where := is_struck and take_order("pause"):
        pause() if where == "start" else pause_in_the_next_load()
    model, optimizer, scheduler = build(task["layout"], task["model"])
    sampler = DistributedSampler(Data(), RANKS, RANK)
    loader = DataLoader(Data(), 4, sampler=sampler, num_workers=1)
    torch.manual_seed(RANK)
    run = None
    if task["script"] == "Run":
        import relight

        run = relight.Run(model=model, optimizer=optimizer, scheduler=scheduler)
    epochs, step = -(-task["steps"] // len(loader)), 0
    for epoch in run.epochs(epochs) if run else range(epochs):
        sampler.set_epoch(epoch)
        for x, y in run.batches(loader) if run else loader:
            step = run.step if run else step
            if is_struck and step < task["steps"]:
                obey(step, task["pace_s"])
            roll_back_by_hand(step, task["rollbacks"], kept, model, optimizer)
            x[0] += 50 * (bad.get(step) == "bad_index")
            y[0] += float("nan") if bad.get(step) == "nan" else 0
            is_diverging = step in task["divergences"] or (step in rates and is_ruined(model))  # until the rollback
            loss = (model(x) - y).square().mean() + LEAST_LOSS
            update(model, optimizer, scheduler, loss, rates[step] if is_diverging else None)
            step += 1
    publish(f"{name}-{RANK}.sha", digest(model))
    if RANKS > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
