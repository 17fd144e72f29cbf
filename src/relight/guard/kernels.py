"""The guard itself: a kernel in front of each op in the table, which keeps bad values from the real one."""

import threading
from contextlib import ExitStack
from typing import Any

import torch

from relight.guard import cuda, torch_private
from relight.guard.bounds import Bound
from relight.guard.errors import add_facts
from relight.guard.faults import Forgiving
from relight.guard.loop import Loop
from relight.guard.offence import Offence
from relight.guard.rules import Rule
from relight.guard.table import TABLE
from relight.guard.torch_private import Interception, Keys, Op, Place

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Chain(threading.local):
    """Whether this thread is inside a guarded op already: embedding calls index_select, which may call gather."""

    guarded = False


def install_kernels(loop: Loop, undo: ExitStack) -> None:
    library = torch.library.Library("aten", "IMPL")
    undo.callback(torch_private.destroy, library)
    chain, forgiving = _Chain(), Forgiving("The check of an op's arguments")
    for row in TABLE:
        for name in row.ops.split():
            for op in torch_private.overloads(name, row.only):
                for point in torch_private.interception_points(op):
                    guard = _Guard(name, op, row.rules, point, loop, chain, forgiving)
                    library.impl(op, guard.kernel, point.key, with_keyset=True)


class _Guard:
    def __init__(
        self,
        name: str,
        op: Op,
        rules: tuple[Rule, ...],
        point: Interception,
        loop: Loop,
        chain: _Chain,
        forgiving: Forgiving,
    ) -> None:
        self._name, self._rules, self._carry_on, self._keys_left = name, rules, point.carry_on, point.keys_left
        self._routes: dict[int, tuple[Keys, bool, bool]] = {}  # Each operation on a set of keys takes microseconds.
        self._loop, self._chain, self._forgiving = loop, chain, forgiving
        self._names, self._defaults, self._written = torch_private.signature(op)

    @torch_private.untraced
    def kernel(self, keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
        if (raw := keys.raw_repr()) not in self._routes:
            place = torch_private.place_of(keys)
            self._routes[raw] = keys & self._keys_left, place is Place.CPU, place is Place.ELSEWHERE
        chain, (keys, on_cpu, elsewhere) = self._chain, self._routes[raw]
        if elsewhere or chain.guarded:
            return self._carry_on(keys, *args, **kwargs)
        chain.guarded = True
        try:
            # Autograd's in-place ops fill new gradients.
            may_write_state = bool(self._written) and not torch_private.in_backward()
            if on_cpu and self._loop.gate.policy == "stop" and not may_write_state:
                return self._run_on_cpu(keys, args, kwargs)
            with torch_private.no_torch_function():
                return self._run_checked(keys, args, kwargs, may_write_state, on_cpu=on_cpu)
        finally:
            chain.guarded = False

    def _run_on_cpu(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        """The CPU kernel raises by itself; the guard only adds what it knows."""
        try:
            return self._carry_on(keys, *args, **kwargs)
        except (IndexError, RuntimeError) as error:
            with self._forgiving, torch_private.no_torch_function():
                if offence := self._offence_now(self._bounds(args, kwargs)):
                    loop = self._loop
                    incident = loop.gate.culprits.of_offence(offence)
                    in_step = incident.phase != "data" and loop.in_training_step()
                    if in_step and loop.gate.policy == "stop":
                        loop.gate.offer_skipping(incident)
                    add_facts(error, incident)
                    loop.raised_on_cpu = incident, in_step
            raise

    def _run_checked(self, keys: Keys, args: Args, kwargs: Kwargs, may_write_state: bool, *, on_cpu: bool) -> Any:
        loop = self._loop
        if not on_cpu and cuda.is_capturing():
            return self._carry_on(keys, *args, **kwargs)
        if may_write_state and self._writes_state(args, kwargs):
            return self._run_on_state(keys, args, kwargs, on_cpu=on_cpu)
        # A dataset may rely on catching an IndexError, as it can in a worker.
        if on_cpu and (loop.gate.policy == "stop" or loop.batches.fetching or not loop.in_training_step()):
            return self._run_on_cpu(keys, args, kwargs)
        bounds = self._bounds(args, kwargs)
        can_swap = all(bound.range.low <= bound.range.high for bound in bounds)
        if can_swap and (on_cpu or loop.in_training_step()):
            loop.keep_ledger_short()
            with self._forgiving:
                args = self._swapped(args, bounds)
        elif on_cpu:
            return self._run_on_cpu(keys, args, kwargs)
        elif offence := self._offence_now(bounds):
            loop.gate.stop(loop.gate.culprits.of_offence(offence))
        return self._carry_on(keys, *args, **kwargs)

    def _run_on_state(self, keys: Keys, args: Args, kwargs: Kwargs, *, on_cpu: bool) -> Any:
        """No later verdict could take a write to the weights back, so the check cannot wait."""
        loop = self._loop
        offence = self._offence_now(self._bounds(args, kwargs))
        if offence is None:
            return self._carry_on(keys, *args, **kwargs)
        in_model = bool(offence.scene.site.modules) and offence.scene.site.modules[0].training
        if loop.gate.policy == "skip" and self._written == ["self"] and (in_model or loop.in_training_step()):
            loop.gate.window.read_ledger()
            loop.gate.window.offence = loop.gate.window.offence or offence
            return args[0]
        if on_cpu and self._written == ["self"]:  # For torch's own exception, without its half-done write.
            self._run_on_cpu(keys, (args[0].clone(), *args[1:]), kwargs)
        return loop.gate.stop(loop.gate.culprits.of_offence(offence))

    def _writes_state(self, args: Args, kwargs: Kwargs) -> bool:
        targets = [args[0] if name == "self" else kwargs[name] for name in self._written]
        return any(self._loop.models.holds_state(target, self._loop.steps.count) for target in targets)

    def _bounds(self, args: Args, kwargs: Kwargs) -> list[Bound]:
        call = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        try:
            return [bound for rule in self._rules for bound in rule(call)]
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except (IndexError, RuntimeError):
            return []  # A wrong dimension or shape, which the op is about to put in its own words.

    def _offence_now(self, bounds: list[Bound]) -> Offence | None:
        for bound in bounds:
            if (value := bound.offender_now()) is not None:
                return Offence(self._loop.scene(self._name), bound.range, value, bound.values)
        return None

    def _swapped(self, args: Args, bounds: list[Bound]) -> Args:
        ledger, scene, swapped = self._loop.gate.window.ledger, None, list(args)
        for bound in bounds:
            if not bound.values.is_cpu:
                ledger.watch(scene := scene or self._loop.scene(self._name), bound)
            elif (value := bound.offender_now()) is not None:
                ledger.convict(scene := scene or self._loop.scene(self._name), bound, value)
            else:
                continue
            position = self._names.index(bound.argument)
            swapped[position] = bound.repair(swapped[position])
        return tuple(swapped)
