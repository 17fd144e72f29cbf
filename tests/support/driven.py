"""Training that a framework drives. Each scenario writes a digest of its weights, and its logs, to a JSON file.

python -m support.driven                              lists the names
python -m support.driven NAME FILE                    without relight
python -m support.driven NAME FILE FOLDER [KILL_AT]   with it; it gets a real SIGKILL just before step KILL_AT
"""

import hashlib
import json
import os
import random
import signal
import sys
from pathlib import Path

import lightning
import torch
import torchmetrics
import transformers
from accelerate import Accelerator, DataLoaderConfiguration
from lightning.pytorch import callbacks
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.data import DataLoader, Dataset, IterableDataset

import relight
from relight.integrations import lightning as for_lightning
from relight.integrations import transformers as for_transformers
from support.frameworks import Net
from support.private import snapshot_at_every_step


class Noisy(Dataset):
    """Its augmentation draws on the same random numbers as the model's dropout."""

    def __len__(self):
        return 38

    def __getitem__(self, index):
        return {"x": torch.randn(4) * 0.1 + random.random() + index / 38, "labels": index % 3}


class Stream(IterableDataset):
    def __iter__(self):
        return (Noisy()[index] for index in range(38))


def with_trainer(folder, data=Noisy, more=(), own_resume=False, **options):
    transformers.set_seed(0)
    output = f"output-{folder}"
    defaults = {"num_train_epochs": 4, "per_device_train_batch_size": 8, "save_strategy": "no", "logging_steps": 3}
    arguments = transformers.TrainingArguments(
        output, learning_rate=0.01, disable_tqdm=True, dataloader_pin_memory=False, **(defaults | options)
    )
    ours = [for_transformers.RelightCallback(dir=folder)] if folder else []
    trainer = transformers.Trainer(
        Net(), arguments, train_dataset=data(), eval_dataset=Noisy(), callbacks=[*more, *ours]
    )
    trainer.remove_callback(transformers.PrinterCallback)
    result = trainer.train(own_resume and transformers.trainer_utils.get_last_checkpoint(output))
    log = [
        {key: each for key, each in entry.items() if "runtime" not in key and "second" not in key}
        for entry in trainer.state.log_history
    ]
    return trainer.model, [result.global_step, result.training_loss, log]


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.accuracy, self.epochs = Net(), torchmetrics.Accuracy("multiclass", num_classes=3), []

    def training_step(self, batch, index):
        batches = batch if isinstance(batch, list) else [batch]
        outputs = [self.net(**each) for each in batches]
        loss = sum(each["loss"] for each in outputs) * (1 + index / 10)
        self.accuracy.update(outputs[0]["logits"], batches[0]["labels"])
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=8)
        self.log("accuracy", self.accuracy, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, index):
        self.log("validation", self.net(**batch)["loss"], batch_size=8)

    def on_train_epoch_end(self):
        self.epochs.append({name: each.item() for name, each in self.trainer.callback_metrics.items()})

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.5)
        each_step = {"scheduler": torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99), "interval": "step"}
        return [optimizer], [each_step, {"scheduler": plateau, "monitor": "loss"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, index):
        self.manual_backward(super().training_step(batch, index))
        for optimizer in self.optimizers():
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        rate = 0.1 / self.trainer.estimated_stepping_batches
        return [torch.optim.Adam(layer.parameters(), rate) for layer in (self.net.layers[:2], self.net.layers[2:])]


def shuffled(**options):
    return DataLoader(Noisy(), **{"batch_size": 8, "shuffle": True, **options})


def with_lightning(folder, data=shuffled, more=(), kind=Module, own_resume=False, **options):
    lightning.seed_everything(0, verbose=False)
    ours = [for_lightning.RelightCallback(dir=folder)] if folder else []
    if own_resume:
        output = Path(f"output-{folder}")
        more = [callbacks.ModelCheckpoint(output, "last", enable_version_counter=False)]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu",
        enable_checkpointing=own_resume,
        callbacks=[*more, *ours],
        **({"max_epochs": 4} | quiet | options),
    )
    module = kind()
    trainer.fit(module, data(), DataLoader(Noisy(), 19), ckpt_path=next(output.glob("*"), None) if own_resume else None)
    return module, [trainer.global_step, trainer.current_epoch, module.epochs]


def with_accelerate(folder, accumulate=1, workers=0, **options):
    transformers.set_seed(0)
    accelerator = Accelerator(
        gradient_accumulation_steps=accumulate, dataloader_config=DataLoaderConfiguration(**options)
    )
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = shuffled(batch_size=8 // accumulate, num_workers=workers)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)
    run = folder and relight.Run(dir=folder, model=model, optimizer=optimizer, scheduler=scheduler)
    for _ in run.epochs(4) if run else range(4):
        for batch in run.batches(loader) if run else loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
    return model, []


SCENARIOS = {
    "trainer accumulating": lambda folder: with_trainer(
        folder, per_device_train_batch_size=3, gradient_accumulation_steps=3, eval_strategy="steps", eval_steps=4
    ),
    "trainer with workers": lambda folder: with_trainer(folder, dataloader_num_workers=1, eval_strategy="epoch"),
    "trainer streaming": lambda folder: with_trainer(folder, Stream, max_steps=17),
    "trainer stopping early": lambda folder: with_trainer(
        folder,
        more=[transformers.EarlyStoppingCallback(4, early_stopping_threshold=10)],
        eval_strategy="steps",
        eval_steps=3,
        metric_for_best_model="loss",
    ),
    "trainer with its own resume": lambda folder: with_trainer(
        folder, own_resume=True, save_strategy="steps", save_steps=3
    ),
    "lightning accumulating": lambda folder: with_lightning(
        folder, lambda: shuffled(batch_size=4), accumulate_grad_batches=2, limit_train_batches=9, val_check_interval=3
    ),
    "lightning with workers": lambda folder: with_lightning(folder, lambda: shuffled(num_workers=1), max_steps=17),
    "lightning streaming": lambda folder: with_lightning(folder, lambda: DataLoader(Stream(), 8)),
    "lightning with two loaders": lambda folder: with_lightning(folder, lambda: [shuffled(), shuffled(batch_size=19)]),
    "lightning with two optimizers": lambda folder: with_lightning(folder, kind=Manual, max_epochs=3),
    "lightning with callbacks": lambda folder: with_lightning(
        folder, more=[callbacks.EarlyStopping("validation", min_delta=10, patience=2), callbacks.EMAWeightAveraging()]
    ),
    "lightning with its own resume": lambda folder: with_lightning(folder, own_resume=True),
    "accelerate": with_accelerate,
    "accelerate accumulating": lambda folder: with_accelerate(folder, 2, use_seedable_sampler=True),
    "accelerate with workers": lambda folder: with_accelerate(folder, workers=1),
}


def main(name, result, folder=None, kill_at=None):
    def die(*_):
        if json.loads(Path(folder, "progress.json").read_text())["steps"] == int(kill_at):
            os.kill(os.getpid(), signal.SIGKILL)

    transformers.logging.set_verbosity_error()
    snapshot_at_every_step()
    if kill_at:
        register_optimizer_step_pre_hook(die)
    model, facts = SCENARIOS[name](folder)
    weights = b"".join(each.cpu().numpy().tobytes() for each in model.state_dict().values())
    Path(result).write_text(json.dumps([hashlib.sha256(weights).hexdigest(), facts]))


if __name__ == "__main__":
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        print(*SCENARIOS, sep="\n")
