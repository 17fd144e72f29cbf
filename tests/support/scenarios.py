"""Training loops of many kinds. Each trains, and prints a digest of how it has ended.

python -m support.scenarios NAME                     without relight
python -m support.scenarios NAME FOLDER [KILL_AT]    with a `Run`; after step KILL_AT it gets a real SIGKILL
"""

import functools
import hashlib
import os
import random
import signal
import sys
from collections import defaultdict

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Sampler

from support.private import snapshot_at_every_step

SIZE = 40


def noise():
    return torch.randn(4) * 0.1 + random.random() + float(np.random.rand())


class Augmented(Dataset):
    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return torch.arange(4.0) * index / SIZE + noise(), index % 3


class OwnGenerator(Augmented):
    def __init__(self):
        self.rng = np.random.default_rng(5)

    def __getitem__(self, index):
        return torch.full((4,), self.rng.random()), index % 3


class ShuffleBuffer(IterableDataset):
    def __iter__(self):
        buffer = []
        for index in range(SIZE):
            buffer.append(Augmented()[index])
            if len(buffer) > 6:
                yield buffer.pop(int(torch.randint(len(buffer), ())))
        yield from buffer


class Counting(IterableDataset):
    """Keeps its own place, and goes on from one epoch to the next."""

    position = 0

    def __iter__(self):
        while True:
            self.position += 1
            if self.position % SIZE == 0:
                return
            yield torch.full((4,), self.position / SIZE) + noise(), self.position % 3

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class Drawing(Sampler):
    def __iter__(self):
        return (int(torch.randint(SIZE, ())) for _ in range(SIZE))


def stateful(dataset, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(dataset, 4, **options)


def seeded(seed):
    return DataLoader(Augmented(), 4, shuffle=True, generator=torch.Generator().manual_seed(seed))


LOADERS = {
    "shuffled": lambda: DataLoader(Augmented(), 4, shuffle=True),
    "workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=2),
    "loader's generator": lambda: seeded(1),
    "dataset's generator": lambda: DataLoader(OwnGenerator(), 4, shuffle=True),
    "sampler that draws": lambda: DataLoader(Augmented(), 4, sampler=Drawing(), num_workers=1),
    "iterable": lambda: DataLoader(ShuffleBuffer(), 4),
    "iterable in workers": lambda: DataLoader(ShuffleBuffer(), 8, num_workers=2),
    "list": lambda: list(DataLoader(Augmented(), 4)),
    "stateful": lambda: stateful(Augmented(), shuffle=True),
    "stateful in workers": lambda: stateful(Augmented(), shuffle=True, num_workers=2),
    "stateful iterable": lambda: stateful(Counting()),
    "persistent workers": lambda: DataLoader(Augmented(), 4, shuffle=True, num_workers=1, persistent_workers=True),
}


class Trainer:
    def __init__(self, make_run, after_step):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        self.device, self.after_step = os.environ["DEVICE"], after_step
        self.model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3)).to(self.device)
        self.optimizer = torch.optim.AdamW(self.model[:3].parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 2, 3], 0.5)
        self.scaler = torch.amp.GradScaler(self.device, growth_interval=3)
        self.slow = torch.optim.SGD(self.model[3].parameters(), lr=1e-7)
        self.generator = torch.Generator().manual_seed(3)
        self.own = {"best": float("inf"), "steps": 0, "metric": torch.zeros(1), "seen": defaultdict(int)}
        objects = {
            name: getattr(self, name)
            for name in ("model", "optimizer", "scheduler", "scaler", "own", "slow", "generator")
        }
        self.run = make_run(**objects)

    def loss(self, batch):
        scores = self.model(batch[0].to(self.device) * random.uniform(0.9, 1.1) + float(np.random.rand()))
        return nn.functional.cross_entropy(scores, batch[1].to(self.device))

    def train(self, loader, accumulate=1):
        self.model.train()
        for number, batch in enumerate(self.run.batches(loader), start=1):
            self.scaler.scale(loss := self.loss(batch)).backward()
            if number % accumulate == 0:
                self.scaler.step(self.optimizer)
                self.scaler.update()
                self.optimizer.zero_grad()
                self.own.update(best=min(self.own["best"], loss.item()), steps=self.own["steps"] + 1)
                self.own["metric"] += torch.nan
                self.own["seen"][self.own["steps"]] += 1
                self.after_step(self.own["steps"])

    def digest(self):
        tensors = [each.cpu().numpy().tobytes() for each in self.model.state_dict().values()]
        rest = self.own, self.scaler.get_scale(), self.scheduler.get_last_lr(), noise().tolist()
        return hashlib.sha256(b"".join(tensors) + repr(rest).encode()).hexdigest()


def ordinary(trainer, loader, accumulate=1):
    for _ in trainer.run.epochs(3):
        trainer.train(loader, accumulate)
        trainer.scheduler.step()


def several_passes(trainer):
    loader = LOADERS["workers"]()
    for _ in trainer.run.epochs(2):
        trainer.scheduler.step()
        trainer.train(loader)
        trainer.scheduler.step()
        trainer.train(loader)


def two_loaders(trainer):
    loaders = seeded(1), seeded(2)
    for _ in trainer.run.epochs(2):
        trainer.train(loaders[0])
        for batch in trainer.run.batches(loaders[1]):
            trainer.loss(batch).backward()
            trainer.optimizer.step()
            trainer.optimizer.zero_grad()


def with_validation(trainer):
    loader = LOADERS["shuffled"]()
    for _ in trainer.run.epochs(3):
        trainer.train(loader)
        trainer.model.eval()
        with torch.no_grad():
            trainer.own["validation"] = sum(trainer.loss(batch).item() for batch in trainer.run.batches(loader))


def made_each_epoch(trainer):
    for _ in trainer.run.epochs(3):
        trainer.train([(torch.randn(4, 4), torch.randint(3, (4,))) for _ in range(10)])


def without_epochs(trainer):
    loader = LOADERS["shuffled"]()
    for _ in range(3):
        trainer.train(loader)
        trainer.scheduler.step()


def without_batches(trainer):
    batches, trainer.run.batches = trainer.run.batches, iter
    for _ in trainer.run.epochs(6):
        trainer.train(DataLoader(Augmented(), 8, shuffle=True))
    trainer.run.batches = batches


def two_phases(trainer):
    ordinary(trainer, DataLoader(Augmented(), 8, shuffle=True))
    ordinary(trainer, DataLoader(Augmented(), 4, shuffle=True))


def passed_generator(trainer):
    data = torch.randn(SIZE, 4), torch.randint(3, (SIZE,))
    for _ in trainer.run.epochs(3):
        order = torch.randperm(SIZE, generator=trainer.generator)
        trainer.train([(data[0][rows], data[1][rows]) for rows in order.split(4)])


def flags_set_once(trainer):
    for epoch in trainer.run.epochs(6):
        if epoch == 1:
            trainer.model[1].bias.requires_grad_(False)
        trainer.train(DataLoader(Augmented(), 8, shuffle=True))


def slower_optimizer(trainer):
    after_step = trainer.after_step

    def every_fourth(steps):
        if steps % 4 == 0:
            trainer.slow.step()
            trainer.slow.zero_grad()
        after_step(steps)

    trainer.after_step = every_fourth
    ordinary(trainer, LOADERS["shuffled"]())


SCENARIOS = {
    **{name: lambda trainer, make=make: ordinary(trainer, make()) for name, make in LOADERS.items()},
    "accumulation": lambda trainer: ordinary(trainer, DataLoader(Augmented(), 2, shuffle=True), accumulate=2),
    "several passes": several_passes,
    "two loaders": two_loaders,
    "with validation": with_validation,
    "made each epoch": made_each_epoch,
    "without epochs": without_epochs,
    "without batches": without_batches,
    "two phases": two_phases,
    "passed generator": passed_generator,
    "flags set once": flags_set_once,
    "slower optimizer": slower_optimizer,
}


class NoRelight:
    def __init__(self, **objects):
        self.epochs, self.batches = range, iter


def main(name, folder=None, kill_at=None):
    make_run = NoRelight
    if folder:
        import relight

        snapshot_at_every_step()
        make_run = functools.partial(relight.Run, dir=folder)
    trainer = Trainer(make_run, lambda steps: str(steps) == kill_at and os.kill(os.getpid(), signal.SIGKILL))
    SCENARIOS[name](trainer)
    print(trainer.digest())


if __name__ == "__main__":
    main(*sys.argv[1:])
