"""Saving a model with quantized frozen weights, and loading it into one that has other values.

As a program it does so for torchao and bitsandbytes, which PEFT and Transformers would import in every later test.
"""

import json
from pathlib import Path

import torch
from torch import nn

from relight.record.checkpoint.manifest import MANIFEST
from relight.record.checkpoint.persist import persist
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.inventory import State
from relight.state.rescue import rescue
from relight.state.serialize.objects import NamedObject
from support.protected import Protected

INPUT = torch.linspace(-1, 1, 512)[None]


def build(quantize, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(quantize(nn.Sequential(nn.Linear(512, 512))).requires_grad_(False), nn.Linear(512, 1))


def assert_held_once_and_restored(quantize, format_number, protected):
    model = build(quantize)
    objects = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    state = State([NamedObject(*each) for each in objects.items()])
    for step in range(4):
        assert not protected.snapshotter.take(state, step, exact=True, overlap=False)
    assert protected.memory.frozen.end > 2 * max(slot.size for slot in protected.memory.slots)
    for checkpoint in (persist(protected.memory, protected.folder), rescue(protected.folder, state, 4, exact=True)):
        assert (checkpoint.exact, checkpoint.notes, list(checkpoint.entries)) == (True, [], list(objects))
        assert json.loads((checkpoint.path / MANIFEST).read_text())["format"] == format_number
        fresh, source = build(quantize, seed=1), CheckpointReader.of_checkpoint(checkpoint)
        assert not torch.equal(fresh(INPUT), model(INPUT))
        source.load({"model": fresh}, source.match({"model": fresh}))
        assert torch.equal(fresh(INPUT), model(INPUT))


def main():
    from bitsandbytes.nn import Linear4bit, Linear8bitLt
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    kinds = {
        "torchao": (lambda model: quantize_(model, Int8WeightOnlyConfig()) or model, 2),
        "nf4": (lambda _: Linear4bit(512, 512, quant_type="nf4", compress_statistics=True).to("cpu"), 1),
        "int8": (lambda _: Linear8bitLt(512, 512, has_fp16_weights=False).to("cpu"), 1),
    }
    for name, (quantize, format_number) in kinds.items():
        assert_held_once_and_restored(quantize, format_number, protected := Protected(Path(name), "stop", None))
        protected.close()
        print(name)


if __name__ == "__main__":
    main()
