"""Seeded scripts made of odd parts. `make odd` runs SCRIPTS=2000 of them, and SEED chooses the first."""

import hashlib
import json
import os

import pytest
import torch
from odd.compose import STEPS, Recipe
from safetensors.torch import load_file

from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.folder import RunFolder

pytestmark = pytest.mark.slow

FIRST = int(os.environ.get("SEED", 0))


def digests_in(checkpoint):
    tensors = (tensor for file in checkpoint.path.glob("*.safetensors") for tensor in load_file(file).values())
    return {hashlib.sha1(bytes(tensor.reshape(-1).view(torch.uint8).tolist())).hexdigest() for tensor in tensors}


@pytest.mark.parametrize("seed", range(FIRST, FIRST + int(os.environ.get("SCRIPTS", 24))))
def test_the_output_is_pythons_and_a_fault_loses_no_trained_tensor(seed, project):
    recipe = Recipe.of_seed(seed)
    project.write(recipe.source())
    plain = project.python("train.py")
    print(recipe)
    assert plain.returncode == 0, plain.stderr
    healthy = project.relight("run", "--dir", "healthy", "--snapshot-every", "1", "train.py")
    assert (healthy.returncode, healthy.stderr, healthy.stdout) == (0, plain.stderr, plain.stdout)
    assert list_checkpoints(RunFolder(project.path / "healthy")) == ([], [])

    failed = project.relight("run", "--dir", "failed", "--snapshot-every", "1", "train.py", "fault")
    assert failed.stdout == plain.stdout
    assert "Saved: weights" in failed.stderr, failed.stderr
    checkpoint = list_checkpoints(RunFolder(project.path / "failed"))[0][0]
    saved, is_snapshot = digests_in(checkpoint), checkpoint.origin == "snapshot"
    for number in range(3 if recipe.place == "threads" else 1):
        # A snapshot is taken as soon as the leading optimizer has stepped, and waits for no other thread.
        steps = [STEPS, STEPS - 1] if is_snapshot and recipe.optimizer == "two" else [STEPS]
        if is_snapshot and recipe.place == "threads":
            assert sum(entry.kind == "model" for entry in checkpoint.entries.values()) >= 3, failed.stderr
            continue
        trained = [json.loads((project.path / f"trained-{number}-{step}.json").read_text()) for step in steps]
        lacking = [index for index, digests in enumerate(zip(*trained, strict=True)) if saved.isdisjoint(digests)]
        assert lacking == [], failed.stderr
