"""Agreeing on one verdict across the ranks that train one model, so that their weights stay the same.

Ranks talk only through this all_reduce and the run folder, so relight needs no port and no rendezvous of its own.
"""

import math
import time
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.models import ModelRegistry
from relight.torch_utils import deepspeed_compat, dist_compat
from relight.torch_utils.distributed import is_fsdp1, own_rank, world_size
from relight.torch_utils.modules import modules_in, parameters_in, parameters_of
from relight.util.console import say
from relight.util.gaps import note_gap
from relight.util.own_faults import mark_for_script
from relight.util.weak import WeakSet

_ANNOUNCEMENT_WAIT_S = 5.0
_POLL_S = 0.05


def groups_sharing(
    optimizer: Optimizer, models: ModelRegistry, synced: Iterable[Any] | None = None
) -> "list[dist.ProcessGroup]":
    """Return the groups whose ranks all step this optimizer together, or none where that is not known for sure.

    `synced` gives the DDP models that count; by default all that have been found.
    """
    if isinstance(optimizer, EngineOptimizer):
        return [deepspeed_compat.group_of(optimizer.engine)]
    parameters = parameters_of(optimizer)
    if meshes := [mesh for parameter in parameters if (mesh := getattr(parameter, "device_mesh", None))]:
        return list(max(meshes, key=lambda mesh: mesh.ndim).get_all_groups())
    updated = set(map(id, parameters))
    if synced is None:
        synced = (module for module in _all_modules(models) if isinstance(module, DistributedDataParallel))
    for parallel in synced:
        if not updated.isdisjoint(map(id, parameters_in(parallel))):
            # Under Join, a rank that is out of data takes no more steps and would never answer.
            return [] if dist_compat.may_leave_early(parallel) else [parallel.process_group]
    for module in filter(is_fsdp1, _all_modules(models)):
        if not updated.isdisjoint(map(id, parameters_in(module))):
            return [cast(Any, module).process_group]
    return []


def _all_modules(models: ModelRegistry) -> Iterable[nn.Module]:
    return (module for root in models.roots for module in modules_in(root))


class SyncPayload:
    """Further numbers for the gate's all_reduce, so that the ranks' other decisions need no collective."""

    def pack(self) -> list[int]:
        """Return this rank's numbers, as many on every rank."""
        return []

    def unpack(self, highest: list[int]) -> None:
        """Take the maximum of each number. Called only if all ranks of the run took part."""


class MaxSeverity(NamedTuple):
    """The worst that any rank has found, and the first and last rank that found it."""

    severity: int
    first_rank: int
    last_rank: int


class RankConsensus:
    """Asks the ranks that share an optimizer for their worst finding, in one all_reduce."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models, self._payload = models, SyncPayload()
        self._world: weakref.ref[object] | None = None
        self._complete: dict[tuple[int, ...], bool] = {}
        # The DDP models whose forward pass has promised a reduction, in order: since this round began, and before.
        self._synced: WeakSet[nn.Module] = WeakSet()
        self._synced_before: WeakSet[nn.Module] = WeakSet()

    def carry(self, payload: SyncPayload) -> None:
        """Send the payload's numbers along with each all_reduce."""
        self._payload = payload

    def begin_round(self) -> None:
        if self._synced or self._synced_before:
            self._synced_before, self._synced = self._synced, WeakSet()

    def note_forward(self, parallel: DistributedDataParallel) -> None:
        """Note a forward pass under DDP. Only that shows that every rank will step: one alone may train `.module`."""
        if torch.is_grad_enabled() and parallel.require_backward_grad_sync:
            self._synced.add(parallel)

    def announce(self) -> None:
        """Tell the others that this rank is protected. Called before backward, so they know it with its gradients."""
        if world_size() > 1 and (self._world is None or self._world() is not dist.group.WORLD):
            self._world, self._complete = weakref.ref(dist.group.WORLD), {}
            dist_compat.world_store().set(f"relight/protected/{own_rank()}", "")

    def groups(self, optimizer: Optimizer) -> "list[dist.ProcessGroup]":
        """Return the groups to ask. Empty if one of their ranks is not protected, for it would never answer."""
        if world_size() == 1:
            return []
        # Where a parameter got no gradient, the others may still wait in DDP's reduction. DDP says so in the next step.
        synced = [each for each in (*self._synced_before, *self._synced) if not dist_compat.has_missed_gradients(each)]
        groups = groups_sharing(optimizer, self._models, synced)
        self.announce()
        key = tuple(map(id, groups))
        if groups and key not in self._complete:
            self._complete[key] = _all_protected(groups)
        return groups if groups and self._complete[key] else []

    def worst(self, severity: int, optimizer: Optimizer) -> MaxSeverity | None:
        """Return the highest severity that any rank reports, or None if there are no ranks to ask."""
        if not (groups := self.groups(optimizer)):
            return None
        ranks, device = world_size(), _device_for(groups[0], parameters_of(optimizer)[0])
        numbers = [severity * ranks + ranks - 1 - own_rank(), severity * ranks + own_rank(), *self._payload.pack()]
        votes = torch.tensor(numbers, dtype=torch.int64, device="cpu").to(device, non_blocking=True)
        try:
            for group in groups:
                dist.all_reduce(votes, dist.ReduceOp.MAX, group)
            first, last, *highest = votes.tolist()
        except RuntimeError as error:  # The script's own next collective would fail too.
            mark_for_script(error)
            raise
        if math.prod(group.size() for group in groups) == ranks:
            self._payload.unpack(highest)
        return MaxSeverity(first // ranks, ranks - 1 - first % ranks, last % ranks)


def _device_for(group: "dist.ProcessGroup", like: Tensor) -> torch.device | str:
    """Return a device that the group's back end can reduce on. Offloaded parameters are out of NCCL's reach."""
    backends = dict(pair.split(":") for pair in dist.get_backend_config(group).split(","))
    if backends.get(like.device.type, "gloo") != "gloo":
        return like.device
    return "cpu" if "cpu" in backends else next(iter(backends))


def _all_protected(groups: "list[dist.ProcessGroup]") -> bool:
    keys = [f"relight/protected/{rank}" for group in groups for rank in dist.get_process_group_ranks(group)]
    deadline = time.monotonic() + _ANNOUNCEMENT_WAIT_S
    while not dist_compat.world_store().check(keys):
        if time.monotonic() > deadline:
            note_gap("Skipping a bad batch on all ranks", "not every rank is protected")
            say("relight: not every rank is protected, so a bad batch stops the run. `relight run` covers all.")
            return False
        time.sleep(_POLL_S)
    return True
