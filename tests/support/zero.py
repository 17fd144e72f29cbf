"""Scripts whose ranks shard their state. Each imports its libraries once, and then forks the ranks."""

import json
import os

from support.commands import CHECKOUT
from support.ranks import ON_LOOPBACK
from support.services import free_port, unavailable

DEEPSPEED = CHECKOUT / "build" / "deepspeed"

HEAD = """
import gc, hashlib, json, os, sys, time
import torch
import torch.distributed as dist
from torch import nn

def setting(name, default=-1):
    return type(default)(os.environ.get(name, default))

def die_once(step):
    if (step, dist.get_rank()) == (setting("KILL_AT"), 1) and not os.path.exists("struck"):
        open("struck", "w").close()
        while os.path.exists("hold"):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)

def digest(tensors):
    parts = [getattr(each, "ds_tensor", getattr(each, "_local_tensor", each)) for each in tensors]
    return hashlib.sha1(repr([each.tolist() for each in parts]).encode()).hexdigest()

def end_with(result):
    with open(f"end-{dist.get_rank()}.json", "w") as file:
        json.dump(result, file)
    dist.barrier()

def import_deepspeed():
    import deepspeed
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # gloo serves, and nothing has to be compiled.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # It asks whether this CPU is quick at it.
    return deepspeed

def fork_ranks(work):
    def rank_of(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
        work()
    gc.freeze()  # DeepSpeed collects many times as it starts.
    torch.multiprocessing.start_processes(rank_of, nprocs=(size := setting("RANKS", 2)), start_method="fork")
"""

MODEL = """
def build():
    torch.manual_seed(0)
    layers = [nn.Embedding(21, 7), nn.Linear(7, 33), nn.Dropout(0.2), nn.Linear(33, 7)]
    layers += [nn.Linear(7, 21), nn.Linear(21, 1)]
    layers[4].weight = layers[0].weight
    layers[3].weight.requires_grad_(False)
    return nn.Sequential(*layers)

def groups_of(model):
    trained = [each for each in model.parameters() if each.requires_grad]
    return [{"params": trained[::2]}, {"params": trained[1::2], "weight_decay": 0.0}]
"""

# LAYOUTS are trained side by side: a stage with its precision, or "torch" for a ZeroRedundancyOptimizer.
DIRECT = (
    HEAD
    + MODEL
    + """
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

deepspeed = import_deepspeed()
ACCUMULATED = 2

def make(layout):
    model = build()
    if layout == "torch":
        optimizer = ZeroRedundancyOptimizer(groups_of(model), torch.optim.AdamW, lr=0.01)
        return nn.parallel.DistributedDataParallel(model), optimizer
    stage, precision, *more = layout.split("_")
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": ACCUMULATED,
        "gradient_clipping": 1.0,
        "scheduler": {"type": "WarmupLR", "params": {"warmup_max_lr": 0.01, "warmup_num_steps": 9}},
        "zero_optimization": {"stage": int(stage), "reduce_bucket_size": 5000, "sub_group_size": 100},
        "bf16": {"enabled": precision == "bf16"},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 17, "loss_scale_window": 3, "hysteresis": 1},
        "zero_force_ds_cpu_optimizer": False,
    }
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 30} if stage == "3" else {}
    config["zero_optimization"] |= {"offload_optimizer": {"device": "cpu"}} if "offload" in more else {}
    config |= {"data_types": {"grad_accum_dtype": "fp32"}} if "wide" in more else {}
    if "RUIN_AT" in os.environ:
        del config["scheduler"]
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups_of(model), lr=0.01), config=config)[:2]

def train(model, optimizer, x, y, step, part):
    loss = (model(x).float() - y).square().mean()
    if step == setting("OVERFLOW_AT") and not isinstance(optimizer, ZeroRedundancyOptimizer):
        loss.register_hook(lambda gradient: gradient * float("inf"))
    for group in optimizer.param_groups if "RUIN_AT" in os.environ else ():
        group["lr"] = {0: 5.0, 1: 50.0, 2: 500.0}.get(step - setting("RUIN_AT"), 0.01)
    if isinstance(optimizer, ZeroRedundancyOptimizer):
        loss.backward()
        if part:
            optimizer.step()
            optimizer.zero_grad()
            optimizer.param_groups[0]["lr"] *= 0.9
    else:
        model.backward(loss)
        model.step()

def whole_weights(model):
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        return {name: each.clone() for name, each in model.module.state_dict().items()}

def work():
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    rank, models, optimizers = dist.get_rank(), {}, {}
    for layout in (layouts := setting("LAYOUTS", "").split()):
        models[f"model_{layout}"], optimizers[f"optimizer_{layout}"] = make(layout)
    data = TensorDataset(torch.randint(21, (96,)), torch.randn(96, 1))
    loader = DataLoader(data, 4, sampler=DistributedSampler(data))
    torch.manual_seed(rank)
    history, run = [], None
    if "restore" in sys.argv:
        return restore(models, optimizers)
    if "Run" in sys.argv:
        import relight
        engines = {name: each for name, each in optimizers.items() if not name.endswith("fp32")}  # The rest are found.
        run = relight.Run(**models, **engines, notes={"history": history})
    for epoch in run.epochs(setting("EPOCHS", 2)) if run else range(setting("EPOCHS", 2)):
        loader.sampler.set_epoch(epoch)
        for index, (x, y) in enumerate(run.batches(loader) if run else loader):
            step, part = divmod(epoch * len(loader) + (run.batch if run else index), ACCUMULATED)
            if part:
                die_once(step)
            elif rank == 1:
                x[0] = 21 if step == setting("BAD_INDEX_AT") else x[0]
                y[0] = float("nan") if step == setting("NAN_AT") else y[0]
            for layout in layouts:
                train(models[f"model_{layout}"], optimizers[f"optimizer_{layout}"], x, y, step, part)
            if part and "record" in sys.argv:
                torch.save({name: whole_weights(model) for name, model in models.items()}, f"{step + 1}-{rank}.pt")
    counters = ("global_steps", "global_samples", "skipped_steps", "micro_steps")
    end_with({
        name: [digest(model.parameters()), *(getattr(model, counter, 0) for counter in counters)]
        for name, model in models.items()
    })

def restore(models, optimizers):
    import relight
    results = {}
    for (name, model), (other, optimizer) in zip(models.items(), optimizers.items()):
        before, refusal = digest(model.parameters()), None
        try:
            relight.restore(**{other: optimizer, name: model})
        except Exception as error:
            refusal = str(error), digest(model.parameters()) == before
            relight.restore(**{name: model})
            for group in optimizer.param_groups:
                group["lr"] = 0.0
            for _ in range(ACCUMULATED):  # An update writes the master weights over the model's.
                model.backward(model(torch.arange(4)).float().mean())
                model.step()
        moments = len(optimizer.optim.state) if hasattr(optimizer, "optim") else None
        results[name] = {"refusal": refusal, "moments": moments}
    torch.save({name: whole_weights(model) for name, model in models.items()}, f"restored-{dist.get_rank()}.pt")
    end_with(results)

fork_ranks(work)
"""
)

GPT = """
def build():
    from transformers import GPT2Config, GPT2LMHeadModel
    torch.manual_seed(0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=31, n_positions=8, n_embd=8, n_layer=1, n_head=2))

def with_lora(model):
    import peft
    return peft.get_peft_model(model, peft.LoraConfig(r=1, fan_in_fan_out=True, modules_to_save=["ln_f"]))
"""

TRAINER = (
    HEAD
    + GPT
    + """
if (MODE := sys.argv[1]) != "FSDP2":
    import_deepspeed()
import accelerate, transformers.training_args
from transformers import GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
if "LoRA" in sys.argv:
    import peft

class Dies(TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        die_once(state.global_step)

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step == setting("RECORD_AT") and not dist.get_rank():
            torch.save(model.state_dict(), "weights.pt")

def spoil(model, args, kwargs):
    if (trainer.state.global_step, dist.get_rank()) == (setting("BAD_INDEX_AT"), 1):
        return args, kwargs | {"input_ids": kwargs["input_ids"] + 31}

def work():
    global trainer
    set_seed(0)
    if MODE == "FSDP2":
        options = {"use_cpu": True, "fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    else:
        config = {"train_micro_batch_size_per_gpu": "auto", "gradient_accumulation_steps": "auto"}
        config |= {"gradient_clipping": "auto", "zero_optimization": {"stage": int(MODE), "reduce_bucket_size": 5000}}
        config["zero_optimization"] |= {"stage3_param_persistence_threshold": 30} if MODE == "3" else {}
        options = {"deepspeed": config | {"bf16": {"enabled": "auto"}}, "bf16": MODE == "2"}
        transformers.training_args.is_torch_bf16_gpu_available = lambda: True  # `use_cpu` would switch DeepSpeed off.
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=2, learning_rate=0.01,
        logging_steps=4, save_strategy="no", report_to=[], disable_tqdm=True, **options
    )
    if MODE == "FSDP2":  # Accelerate offers FSDP only to ranks on accelerators, though it runs on the CPU too.
        accelerate.PartialState().distributed_type = accelerate.DistributedType.MULTI_GPU
    model = with_lora(build()) if "LoRA" in sys.argv else build()
    model.register_forward_pre_hook(spoil, with_kwargs=True)
    # Under DeepSpeed on the CPU, Accelerate does not divide the data among the ranks.
    data = [{"input_ids": row, "labels": row} for row in torch.randint(31, (48 if MODE == "FSDP2" else 24, 8))]
    trainer = Trainer(model, arguments, train_dataset=data, callbacks=[Dies()])
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    end_with([digest(model.parameters()), type(trainer.model_wrapped).__name__, losses])

fork_ranks(work)
"""
)

LIGHTNING = (
    HEAD
    + MODEL
    + """
import lightning
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset

class Module(lightning.LightningModule):
    def configure_model(self):
        self.net = fully_shard(build(), mesh=self.device_mesh["data_parallel"])

    def training_step(self, batch, index):
        die_once(self.global_step)
        return (self.net(batch[0]) - batch[1]).square().mean()

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(groups_of(self), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

def work():
    torch.manual_seed(0)
    data = TensorDataset(torch.randint(21, (48,)), torch.randn(48, 1))
    strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1, save_distributed_checkpoint=False)
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=2, **quiet)
    trainer.fit(module := Module(), DataLoader(data, 4, shuffle=True))
    end_with([digest(module.parameters()), trainer.global_step])

fork_ranks(work)
"""
)


def variables(**settings):
    """Return the environment for one start of these scripts."""
    if not DEEPSPEED.exists():
        unavailable("DeepSpeed is not installed")
    path = os.pathsep.join([os.environ.get("PYTHONPATH", ""), str(DEEPSPEED)])
    own = {"PYTHONPATH": path, "DS_ACCELERATOR": "cpu", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    own |= {"HF_HUB_DISABLE_TELEMETRY": 1, "HF_HUB_OFFLINE": 1}
    return ON_LOOPBACK | {name: str(value) for name, value in (own | settings).items()}


def ends(project):
    """Return what each rank has ended with, and remove it."""
    paths = sorted(project.path.glob("end-*.json"))
    found = [json.loads(path.read_text()) for path in paths]
    for path in paths:
        path.unlink()
    return found
