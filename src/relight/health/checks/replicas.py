"""The check that the ranks' copies of a model are the same."""

import json
import math
from contextlib import suppress

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.data import DistributedSampler

from relight.health.checks.base import Check, Finding, Observed
from relight.health.sampling import elements_in, sample_of, thinned_out
from relight.torch_utils import dist_compat, distributed, loader_compat
from relight.torch_utils.finite import read_scalars
from relight.torch_utils.modules import is_dense, modules_in, parameters_in, parameters_of
from relight.util.format import listed

_SAMPLE = 4
_MAX_RANKS = 8
_SMALL_SHARE = 0.1


class ReplicasDrifted(Check):
    """Compares a few values of each trained tensor among the first ranks.

    Each rank leaves its values in the process group's store, where rank 0 reads them at a later inspection. So no rank
    waits, and it works for ranks that have fallen out of step.
    """

    name = "replicas-drifted"
    on_all_ranks = True

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._unread: dict[str, dict[str, list[float]]] = {}  # rank 0's own values, by their topic
        self._differed: set[str] = set()

    def inspect(self, optimizer: Optimizer) -> None:
        rank, size = distributed.rank_and_size() or (0, 1)
        if size == 1 or rank >= _MAX_RANKS:
            return
        weights = [each for each in parameters_of(optimizer) if is_dense(each) and each.requires_grad]
        named = {f"{at}{list(each.shape)}": each for at, each in thinned_out(list(enumerate(weights)))}
        samples = [sample_of(each, _SAMPLE).float() for each in named.values()]
        numbers = iter(read_scalars(samples))
        values = {key: [next(numbers) for _ in range(len(sample))] for key, sample in zip(named, samples, strict=True)}
        loop = self.observed.loop
        number = list(map(id, loop.optimizers)).index(id(optimizer))
        topic = f"relight/replicas/{self.observed.attempt()}/{number}/{loop.step}"
        with suppress(RuntimeError):  # The store has gone with its rank.
            if rank:
                dist_compat.world_store().set(f"{topic}/{rank}", json.dumps(values))
            else:
                self._compare(named, min(size, _MAX_RANKS))
                self._unread[topic] = values

    def _compare(self, named: dict[str, Tensor], ranks: int) -> None:
        store = dist_compat.world_store()
        for topic, own in list(self._unread.items()):
            if store.check(keys := [f"{topic}/{rank}" for rank in range(1, ranks)]):
                del self._unread[topic]
                others = [json.loads(store.get(key)) for key in keys]
                differ = {
                    key for key in own if any(not _are_close(own[key], each.get(key, own[key])) for each in others)
                }
                drifted = [named[key] for key in named if key in differ & self._differed]
                self._differed, self.finding = differ, self._describe(drifted, len(named)) if drifted else None

    def _describe(self, drifted: list[Tensor], compared: int) -> Finding:
        modules = (each for root in self.observed.loop.models.roots for each in modules_in(root))
        wrappers = [each for each in modules if isinstance(each, DistributedDataParallel)]
        copied = {
            id(each): each for ddp in wrappers if dist_compat.averages_over_all(ddp) for each in parameters_in(ddp)
        }
        under_ddp = [each for each in drifted if id(each) in copied]
        # A large part beside DDP may be sharded on purpose, as a head with millions of classes is.
        is_forgotten = elements_in(drifted) < _SMALL_SHARE * elements_in(copied.values())
        is_unwrapped = not wrappers and len(drifted) == compared and self._shares_out_data()
        names = self.observed.names_of(under_ddp or drifted)
        if under_ddp:
            cure = "DDP averages the gradients only after a call of the wrapper itself: do not train through "
            cure += "model.module, end each accumulation outside no_sync(), and add no parameter after wrapping."
        else:
            cure = "If they are meant as copies, wrap them in DistributedDataParallel, or start them from the same "
            cure += "values and all_reduce their gradients."
        summary = f"The ranks' copies of {listed(names)} have drifted apart: each rank trains its own."
        return Finding(
            summary=summary, cure=cure, is_bug=bool(under_ddp) or is_forgotten or is_unwrapped, module=names[0]
        )

    def _shares_out_data(self) -> bool:
        """Return whether each rank has its own share of the data, as in data-parallel training."""
        batch = self.observed.loop.batches.latest
        iterator = batch.loader.iterator() if batch else None
        sampler = None if iterator is None else loader_compat.sample_order_of(iterator)
        return isinstance(sampler, DistributedSampler) and sampler.num_replicas == distributed.world_size()


def _are_close(own: list[float], other: list[float]) -> bool:
    return all(
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12) or math.isnan(a + b) for a, b in zip(own, other, strict=False)
    )
