"""One small model under each framework."""

import torch
from torch import nn
from torch.utils.data import DataLoader

# One list for every test that preloads any of them, so that they share a fork server.
PRELOADED = ("transformers.trainer", "transformers.models.distilbert.modeling_distilbert", "peft", "lightning")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}


def fit_with_trainer(model, data, device, accumulate=1, workers=0, evaluation=None):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "output",
        use_cpu=device == "cpu",
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=accumulate,
        train_sampling_strategy="sequential",
        dataloader_num_workers=workers,
        dataloader_persistent_workers=bool(workers),
        dataloader_pin_memory=False,
        eval_strategy="steps" if evaluation else "no",
        eval_steps=1,
        optim="adamw_torch",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model, arguments, train_dataset=data, eval_dataset=evaluation).train()


def fit_with_accelerate(model, data, device, accumulate=1, workers=0, evaluation=None):
    from accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=accumulate)
    loader = DataLoader(data, 4, num_workers=workers, persistent_workers=bool(workers))
    model, optimizer, loader, evaluation = accelerator.prepare(
        model, torch.optim.Adam(model.parameters()), loader, DataLoader(evaluation or [], 4)
    )
    next(iter(loader))  # A look at the data, after which the second batch has been fetched in vain.
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                optimizer.step()
                optimizer.zero_grad()
            with torch.no_grad():
                for other in evaluation if accelerator.sync_gradients else ():
                    model(**other)


def lightning_on(device):
    """The arguments of a Lightning Trainer that trains there, quietly."""
    from lightning.pytorch.accelerators import CPUAccelerator
    from lightning.pytorch.strategies import SingleDeviceStrategy

    class Anywhere(CPUAccelerator):
        def setup_device(self, device):
            pass

    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
    if device == "sim":
        return {**quiet, "strategy": SingleDeviceStrategy(device, accelerator=Anywhere())}
    return {**quiet, "accelerator": device, "devices": 1}


def fit_with_lightning(model, data, device, accumulate=1, workers=0, evaluation=None, callbacks=None):
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    trainer = lightning.Trainer(
        max_epochs=2,
        accumulate_grad_batches=accumulate,
        val_check_interval=accumulate if evaluation else None,
        limit_val_batches=None if evaluation else 0,
        num_sanity_val_steps=0,
        callbacks=callbacks,
        **lightning_on(device),
    )
    loader = DataLoader(data, 4, num_workers=workers, persistent_workers=bool(workers))
    trainer.fit(Module(), loader, DataLoader(evaluation or [], 4))


FITS = {"trainer": fit_with_trainer, "accelerate": fit_with_accelerate, "lightning": fit_with_lightning}
