"""Saying how the script that loads a checkpoint differs from the one that saved it."""

import shlex
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from relight.record.events.reader import RunState
from relight.torch_utils.tree import flatten
from relight.util.format import listed

Settings = dict[str, list[dict[str, Any]]]  # by optimizer, for each parameter group


def program_changes(now: RunState) -> list[str]:
    """Return how the latest start in a run folder differs from the one that it resumes."""
    before = now.earlier
    while before and not (before.resumable or before.trainings.trainers):  # Past those that were refused.
        before = before.earlier
    if not (before and before.program and now.program):
        return []
    changes = []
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


def apply_mended(objects: Mapping[str, Any], asked: Settings, saved: Settings) -> list[str]:
    """Give loaded optimizers the settings that the script has changed, unless training had changed them. Say so."""
    applied: dict[str, None] = {}
    left = {name: [dict(group) for group in groups] for name, groups in saved.items()}
    for name in asked.keys() & saved.keys():
        for group, new, old in zip(objects[name].param_groups, asked[name], left[name], strict=False):
            for key in new.keys() & old.keys():
                is_scheduled = key == "lr" and "initial_lr" in group
                if new[key] != old[key] and not is_scheduled and _settings_of_group(group).get(key) == old[key]:
                    applied[f"{name} now has {key}={new[key]}, and had {old[key]}."] = None
                    group[key] = old[key] = new[key]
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
