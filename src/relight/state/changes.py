"""Saying how the script that loads a checkpoint differs from the one that saved it."""

import copy
import inspect
import shlex
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from relight.record.events.reader import RunState
from relight.torch_utils import module_compat
from relight.torch_utils.modules import unwrap_scheduler
from relight.torch_utils.tree import flatten
from relight.util.format import listed

Settings = dict[str, list[dict[str, Any]]]  # by optimizer, for each parameter group
_DERIVED = ("base_lrs", "base_values", "_schedule_phases", "_milestones")  # what schedulers make of their arguments


def program_changes(now: RunState) -> list[str]:
    """Return how the latest start in a run folder differs from the one that it resumes."""
    before = now.earlier
    while before and not (before.resumable or before.trainings.trainers):  # Past those that were refused.
        before = before.earlier
    if not (before and before.program and now.program):
        return []
    changes = []
    trainers = [start.trainings.trainers.get(0) for start in (now, before)]
    if trainers[0] and trainers[1] and now.program.is_command and trainers[0].crc32 != trainers[1].crc32:
        changes.append(f"{trainers[0].program.name} has been edited since.")
    if before.program.identity != now.program.identity and before.program.name != now.program.name:
        changes.append(f"The script is {now.program.name}, and was {before.program.name}.")
    elif None not in (before.script_crc32, now.script_crc32) and before.script_crc32 != now.script_crc32:
        changes.append(f"{now.program.name} has been edited since.")
    if list(before.program.arguments) != list(now.program.arguments):
        new, old = (shlex.join(start.arguments) or "none" for start in (now.program, before.program))
        changes.append(f"The arguments are {new}, and were {old}.")
    return changes


def settings_of(objects: Mapping[str, Any]) -> Settings:
    optimizers = {name: obj for name, obj in objects.items() if isinstance(obj, Optimizer)}
    return {name: list(map(_settings_of_group, optimizer.param_groups)) for name, optimizer in optimizers.items()}


def plain_settings(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return each group's settings, less those that are tensors, which may be on a device."""
    groups = (
        {key: value for key, value in group.items() if not isinstance(value, Tensor)}
        for group in optimizer.param_groups
    )
    return list(map(_settings_of_group, groups))


def constants_of(obj: object) -> list[dict[str, Any]]:
    """Return the settings of one of torch's or timm's schedulers and of its parts. Training leaves them alone."""
    return [
        {
            name: copy.deepcopy(value)
            for name, value in vars(each).items()
            if name in _constant_names(type(each)) and _is_plain(value)
        }
        for each in _known_schedulers(obj)
    ]


def apply_mended(objects: Mapping[str, Any], asked: Settings, saved: Settings) -> list[str]:
    """Give loaded optimizers and schedulers the settings that the script has changed, unless training had. Say so."""
    applied: dict[str, None] = {}
    left = {name: [dict(group) for group in groups] for name, groups in saved.items()}
    for name in sorted(asked.keys() & saved.keys()):
        is_optimizer = isinstance(obj := objects[name], Optimizer)
        present = obj.param_groups if is_optimizer else map(vars, _known_schedulers(obj))
        for group, new, old in zip(present, asked[name], left[name], strict=False):
            values = _settings_of_group(group) if is_optimizer else group
            for key in (key for key in new if key in old and new[key] != old[key] == values.get(key)):
                if key == "lr" and "initial_lr" in group:  # The schedule goes on, from the new base.
                    group["initial_lr"], group["lr"] = new[key], group["lr"] * new[key] / (old[key] or 1)
                else:
                    group[key] = new[key]
                applied |= {} if key in _DERIVED else {f"{name} now has {key}={new[key]}, and had {old[key]}.": None}
                old[key] = new[key]
    return [*applied, *overridden(asked, left)]


def overridden(asked: Settings, saved: Settings) -> list[str]:
    """Return a sentence for each optimizer whose settings in the script are not those that were saved."""
    sentences = []
    for name in asked.keys() & saved.keys():
        groups = zip(asked[name], saved[name], strict=False)
        pairs = {key: (new[key], old[key]) for new, old in groups for key in new if old.get(key, new[key]) != new[key]}
        if pairs:
            new, old = (listed([f"{key}={pair[side]}" for key, pair in pairs.items()]) for side in (0, 1))
            what = "learning rate" if list(pairs) == ["lr"] else "settings"
            sentences.append(f"The checkpoint overrides the {what} of {name}: the script has {new}, and it had {old}.")
    return sentences


def _settings_of_group(group: dict[str, Any]) -> dict[str, Any]:
    """Return a group's numbers, with the learning rate that a scheduler has started from."""
    values = {
        key: value.item() if isinstance(value, Tensor) and not value.ndim else value for key, value in group.items()
    }
    numbers = {
        key: value for key, value in values.items() if all(type(leaf) in (int, float) for leaf in flatten(value))
    }
    numbers = {key: tuple(value) if type(value) is list else value for key, value in numbers.items() if key != "params"}
    if "initial_lr" in numbers:
        numbers["lr"] = numbers.pop("initial_lr")
    return numbers


def _known_schedulers(obj: object) -> list[object]:
    if not type(obj := unwrap_scheduler(obj)).__module__.startswith(("torch.optim.lr_scheduler", "timm.scheduler")):
        return []
    return [obj, *(each for inner in module_compat.inner_schedulers(obj) for each in _known_schedulers(inner))]


def _constant_names(kind: type) -> set[str]:
    return {*inspect.signature(kind).parameters, *_DERIVED} - {"optimizer", "last_epoch"}


def _is_plain(value: object) -> bool:
    if isinstance(value, (dict, list, tuple)):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return type(value) in (int, float, bool, str)
