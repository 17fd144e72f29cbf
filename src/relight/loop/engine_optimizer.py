"""A DeepSpeed engine's update, as one optimizer of the model's own parameters."""

import weakref
from collections import ChainMap
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from relight.torch_utils import deepspeed_compat
from relight.torch_utils.modules import STAND_IN, distinct, instances_of, stand_in_for

ENGINE = "deepspeed"  # the key of the engine's part in the state
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


class EngineOptimizer(Optimizer):
    """Stands in for an engine's optimizers towards the gate and the search for the state. It never steps.

    The basic optimizer cannot serve: it has none of the model's parameters, and steps once for each partition.
    """

    def __init__(self, engine: Any, basic: Optimizer) -> None:
        self.engine, self.basic, self.defaults = engine, basic, basic.defaults
        self.is_updating = False
        self._parameters = deepspeed_compat.parameter_groups(engine)
        vars(engine)["_relight_optimizer"] = self  # It lives as long as the engine.
        for replaced in (engine, engine.optimizer, engine.basic_optimizer, basic):
            vars(replaced)[STAND_IN] = weakref.ref(self)

    @classmethod
    def of(cls, engine: Any) -> "EngineOptimizer | None":
        """Return the engine's stand-in, which is made on first use, or None if it has no optimizer."""
        if isinstance(known := stand_in_for(engine), cls):
            return known
        basic = deepspeed_compat.basic_optimizer(engine)
        return None if basic is None else cls(engine, basic)

    @classmethod
    def search(cls, also: Iterable[object] = ()) -> "list[EngineOptimizer]":
        """Return the stand-ins of the engines on the heap, and of those in `also`, which `gc.freeze` may hide."""
        if not (kind := deepspeed_compat.engine_class()):
            return []
        engines = distinct([*instances_of(kind), *(obj for obj in also if issubclass(type(obj), kind))])
        return [optimizer for engine in engines if (optimizer := cls.of(engine))]

    @property
    def state(self) -> Any:  # type: ignore[override]
        return self.basic.state

    @property
    def param_groups(self) -> list[Any]:
        pairs = zip(self._parameters, self.basic.param_groups, strict=False)
        return [_Group({"params": parameters}, settings) for parameters, settings in pairs]

    @param_groups.setter
    def param_groups(self, groups: list[Any]) -> None:
        for own, given in zip(self.basic.param_groups, groups, strict=True):
            own.update((key, value) for key, value in given.items() if key != "params")

    def gradients(self) -> dict[int, Tensor]:
        """Return this rank's share of the gradients, by their parameters' ids. ZeRO does not keep them in `.grad`."""
        pairs = deepspeed_compat.own_gradients(self.engine)
        return {id(parameter): gradient for parameter, gradient in pairs if gradient is not None}

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the engine's optimizer on this rank, with the engine's counters and its scheduler."""
        own = {"layout": deepspeed_compat.layout_of(self.engine), **self.progress()}
        return deepspeed_compat.optimizer_state(self.engine) | {ENGINE: own}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        deepspeed_compat.load_optimizer_state(self.engine, state_dict)
        if ENGINE in state_dict and not self.is_updating:  # A rollback leaves the counters and the schedule alone.
            self._set_progress(state_dict[ENGINE])

    def progress(self) -> dict[str, Any]:
        counters = {name: getattr(self.engine, name) for name in _COUNTERS}
        counters["micro_steps"] += self.is_updating  # The engine counts the last micro-batch after the update.
        scheduler = self.engine.lr_scheduler
        return {"counters": counters, "scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None}

    def _set_progress(self, progress: Mapping[str, Any]) -> None:
        engine = self.engine
        vars(engine).update(progress["counters"])
        engine.micro_steps -= engine.micro_steps % engine.gradient_accumulation_steps()  # No gradients were saved.
        if progress["scheduler"] is not None and hasattr(engine.lr_scheduler, "load_state_dict"):
            engine.lr_scheduler.load_state_dict(progress["scheduler"])


class _Group(ChainMap[str, Any]):
    """A group of the basic optimizer's, with the model's parameters. A new setting is written to that group."""

    def __setitem__(self, key: str, value: Any) -> None:
        self.maps[-1][key] = value
