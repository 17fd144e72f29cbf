"""The table of patches: each row exists, is undone, and is in the manual."""

import importlib.util
import pkgutil
import re
from contextlib import ExitStack

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from relight.util.console import say_once
from relight.util.patches import Patch
from support import zero
from support.commands import CHECKOUT
from support.frameworks import PRELOADED

HEAVY = ("transformers", "lightning", "pytorch_lightning")
TARGETS = [target for patch in Patch for target in patch.targets]
LIGHT_TARGETS = [target for target in TARGETS if not target.startswith((*HEAVY, "deepspeed"))]
CHECK_OF_EVERY_ROW = """
import pkgutil
from contextlib import ExitStack
from relight.util.patches import Patch

for patch in Patch:
    originals = [pkgutil.resolve_name(target) for target in patch.targets]
    with ExitStack() as undo:
        patch.install(undo, lambda original, *args, **kwargs: original)
        wrappers = [pkgutil.resolve_name(target) for target in patch.targets]
    after = [pkgutil.resolve_name(target) for target in patch.targets]
    print(patch.name, [wrapper.__wrapped__ for wrapper in wrappers] == originals == after)
"""
FORK = f"""
import os, pkgutil, sys, torch, safetensors.torch, relight

def wrapped():
    return [target for target, original in originals.items() if pkgutil.resolve_name(target) is not original]

originals = {{target: pkgutil.resolve_name(target) for target in {LIGHT_TARGETS!r}}}
relight.protect()
print(len(wrapped()), flush=True)
if not os.fork():
    print(wrapped(), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.slow
@pytest.mark.preload(*PRELOADED)
def test_every_row_exists_and_is_undone(project):
    assert all(map(importlib.util.find_spec, HEAVY))
    result = project.python(project.write(CHECK_OF_EVERY_ROW), env=zero.variables())
    rows = [line for line in result.stdout.splitlines() if not line.startswith("[")]  # DeepSpeed logs there too.
    assert rows == [f"{patch.name} True" for patch in Patch], result.stderr


@pytest.mark.slow
def test_a_forked_child_has_no_patch_left(project):
    result = project.python(project.write(FORK))
    in_parent, in_child = result.stdout.splitlines()
    assert int(in_parent) >= 15, result.stderr
    assert in_child == "[]"


def test_a_wrapper_that_someone_has_kept_does_nothing_once_it_is_undone():
    with ExitStack() as undo:
        Patch.CUDA_IS_AVAILABLE.install(undo, lambda original: "patched")
        kept = torch.cuda.is_available
        assert kept() == "patched"
    assert kept() == torch.cuda.is_available()


def remove(target, monkeypatch):
    module, _, path = target.partition(":")
    owner, _, name = path.rpartition(".")
    monkeypatch.delattr(pkgutil.resolve_name(f"{module}:{owner}"), name)


@pytest.mark.parametrize("patch", [Patch.DDP_POST_FORWARD, Patch.SCALER_STEP, Patch.SCALER_SCALE, Patch.GRAD])
def test_a_missing_optional_target_switches_off_only_its_feature(patch, protect, monkeypatch, capsys):
    say_once.cache_clear()
    remove(patch.targets[0], monkeypatch)
    protect()
    protected = protect()
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    first, second = DataLoader(torch.tensor([[1.0], [torch.nan]]))
    model(first).sum().backward()
    optimizer.step()
    model(second).sum().backward()
    with pytest.raises(BadBatchError):
        optimizer.step()
    assert (protected.steps, [incident.cause for incident in protected.incidents]) == (1, ["non-finite"])
    assert capsys.readouterr().err.count(f"{patch.feature} is off") == 1


def test_a_missing_required_target_leaves_nothing_patched_and_says_so(protect, monkeypatch, capsys):
    untouched = torch.optim.Optimizer.__init__
    remove(Patch.BACKWARD.targets[0], monkeypatch)
    assert protect().training is None
    assert torch.optim.Optimizer.__init__ is untouched
    assert "cannot protect torch" in capsys.readouterr().err


def test_the_manual_lists_every_patch():
    (section,) = re.findall(r"(?ms)^## Patches$(.*?)^## ", (CHECKOUT / "docs/architecture.md").read_text())
    cells = re.findall(r"(?m)^\| [^|]* \| ([^|]*) \|$", section)
    names = set(re.findall(r"`([\w.]+)`", "".join(cells)))
    in_table = {target.replace(":", ".") for target in TARGETS}
    assert [target for target in in_table if not any(f".{target}".endswith(f".{name}") for name in names)] == []
    assert [name for name in names if not any(f".{target}".endswith(f".{name}") for target in in_table)] == []
