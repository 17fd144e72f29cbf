"""Builds a training script from a seeded choice of odd parts."""

import dataclasses
import random
import textwrap

from odd import parts

STEPS = 6
_SCRIPT = """
import builtins, contextlib, dataclasses, hashlib, json, math, operator, os, pickle, signal, sys, threading, warnings
from concurrent.futures import ThreadPoolExecutor
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

warnings.simplefilter("ignore")
torch.set_default_dtype(torch.{dtype})
building, all_built, lines = threading.Lock(), threading.Barrier({threads}), {{}}
print = lambda *words: lines.setdefault(threading.current_thread().name, []).append(" ".join(map(str, words)))

def digest(tensor):
    return hashlib.sha1(bytes(tensor.detach().contiguous().reshape(-1).view(torch.uint8).tolist())).hexdigest()

def fit(number, at_end=lambda: None):
    threading.current_thread().name = f"trainer {{number}}"
    after_step, extra_losses, loose, calls, layers = [], [], [], [], []
    with building:
        torch.manual_seed(number)
        ids, scales = torch.randint(10, (4 * {steps}, 2)), torch.rand(4 * {steps}, 1)
{layers}
        model = nn.Sequential(nn.EmbeddingBag(10, 8), *layers, nn.Linear(8, 1))
{bystanders}
    weights = [weight for _, weight in nn.Module.named_parameters(model)] + loose
    def update(backward):
        loss = backward()
        for optimizer in optimizers:
            optimizer.step()
        return loss
{optimizer}
{hooks}
    all_built.wait()
    for step, (x, scale) in enumerate({data}, 1):
        def backward(keep=False):
            for weight in [] if keep else weights:
                weight.grad = None
            with torch.enable_grad():
                loss = (model(x) * scale).square().mean() + sum(extra() for extra in extra_losses)
                loss = loss + sum(weight.sum().real * 0 for weight in loose)
                loss.backward()
            return loss
        update(backward)
        for action in after_step:
            action()
        print(step, len(calls), digests := [digest(weight) for weight in weights if weight.requires_grad])
        with open(f"trained-{{number}}-{{step}}.json", "w") as file:
            json.dump(digests, file)
    at_end()
    return dict(locals(), backward=None, update=None)

def fault():
    random_state = digest(torch.get_rng_state()) if all_built.parties == 1 else None
    builtins.print(json.dumps(lines, indent=0, sort_keys=True), random_state, flush=True)
    if sys.argv[1:]:
{fault}
    else:
{ending}

{place}
"""


@dataclasses.dataclass
class Recipe:
    layers: list
    bystanders: list
    optimizer: str
    hooks: list
    dtype: str
    data: str
    place: str
    ending: str
    fault: str

    @classmethod
    def of_seed(cls, seed):
        draw = random.Random(seed)

        def some(table, most):
            return draw.sample(sorted(table), draw.randint(0, most))

        def one(table):
            return draw.choice(sorted(table))

        recipe = cls(
            *(some(parts.LAYERS, 5), some(parts.BYSTANDERS, 3), one(parts.OPTIMIZERS), some(parts.HOOKS, 3)),
            *map(one, (parts.DTYPES, parts.DATA, parts.PLACES, parts.ENDINGS, parts.FAULTS)),
        )
        if recipe.place == "threads":  # They share torch's random numbers, in an order that nothing fixes.
            recipe.layers, recipe.data = [name for name in recipe.layers if name != "dropout"], "list"
        return recipe

    def source(self):
        def block(table, names, depth, after=""):
            pieces = [textwrap.dedent(table[name]).strip() + after for name in names]
            return textwrap.indent("\n".join(pieces), "    " * depth)

        return _SCRIPT.format(
            layers=block(parts.LAYERS, self.layers, 2, "\nlayers.append(layer)"),
            bystanders=block(parts.BYSTANDERS, self.bystanders, 2),
            optimizer=block(parts.OPTIMIZERS, [self.optimizer], 1),
            hooks=block(parts.HOOKS, self.hooks, 1),
            fault=block(parts.FAULTS, [self.fault], 2),
            ending=block(parts.ENDINGS, [self.ending], 2),
            dtype=self.dtype,
            data=parts.DATA[self.data],
            place=parts.PLACES[self.place],
            threads=3 if self.place == "threads" else 1,
            steps=STEPS,
        )
