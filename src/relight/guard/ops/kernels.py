"""The guard itself: a kernel in front of each op in the table, which keeps bad values from the real one.

Each sits at the BackendSelect dispatch key: one registration there serves every device and thread, and other ops cost
nothing. A dispatch or function mode would slow every op.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from relight.attribution.ranges import Number
from relight.attribution.violation import Violation
from relight.guard.bounds import Bound, clamped
from relight.guard.compiled.graphs import compiled_graphs
from relight.guard.errors import add_facts
from relight.guard.gate.pending_checks import PendingChecks
from relight.guard.ops.guard import OpGuard
from relight.guard.ops.rules import Rule
from relight.guard.ops.table import TABLE
from relight.torch_utils import compat, cuda
from relight.torch_utils.compat import DeviceKind, Interception, Keys, Op
from relight.torch_utils.patching import wrap
from relight.util.patches import Patch

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class _Active(threading.local):
    """Only the outermost of a thread's ops is checked: embedding calls index_select."""

    is_in_op = False


_active = _Active()


def install_kernels(undo: ExitStack, current_guard: Callable[[], OpGuard]) -> None:
    """Register a kernel for each op in the table. `current_guard` returns the guard of the calling thread."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(compat.destroy, library)
    graphs = compiled_graphs()
    graphs.handler = lambda *checks: current_guard().answer_for_graph(*checks)
    undo.callback(graphs.let_go)
    wrap(undo, Patch.INDUCTOR, graphs.around_compile)
    for row in TABLE:
        for name in row.ops.split():
            for op in compat.overloads(name, row.only):
                for point in compat.interception_points(op):
                    library.impl(
                        op, _Kernel(name, op, row.rules, point, current_guard).run, point.key, with_keyset=True
                    )


class _Kernel:
    """Guards one overload of one op, at one dispatch key."""

    def __init__(
        self, name: str, op: Op, rules: tuple[Rule, ...], point: Interception, current_guard: Callable[[], OpGuard]
    ) -> None:
        self._name, self._rules, self._carry_on, self._keys_left = name, rules, point.carry_on, point.keys_left
        self._routes: dict[int, tuple[Keys, bool, bool]] = {}  # Each operation on a set of keys takes microseconds.
        self._current_guard = current_guard
        self._names, self._defaults, self._written = compat.signature(op)

    @compat.dynamo_skip
    def run(self, keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
        keys, on_cpu, elsewhere = self._routes.get(keys.raw_repr()) or self._route(keys)
        if elsewhere or _active.is_in_op:
            return self._carry_on(keys, *args, **kwargs)
        guard, _active.is_in_op = self._current_guard(), True
        try:
            # Autograd's in-place ops fill new gradients.
            may_write_state = bool(self._written) and not compat.in_backward()
            if on_cpu and guard.gate.policy != "skip" and not may_write_state:
                return self._run_on_cpu(guard, keys, args, kwargs)
            with compat.no_torch_function():
                return self._run_checked(guard, keys, args, kwargs, may_write_state, on_cpu)
        finally:
            _active.is_in_op = False

    def _route(self, keys: Keys) -> tuple[Keys, bool, bool]:
        device = compat.device_kind(keys)
        route = keys & self._keys_left, device is DeviceKind.CPU, device is DeviceKind.ELSEWHERE
        return self._routes.setdefault(keys.raw_repr(), route)

    def _run_on_cpu(self, guard: OpGuard, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        """Run the op unchecked. The CPU kernel raises by itself, and the guard only adds what it knows."""
        try:
            return self._carry_on(keys, *args, **kwargs)
        except (IndexError, RuntimeError) as error:
            with guard.warn_once, compat.no_torch_function():
                if bad := _first_bad(guard, self._bounds(guard, args, kwargs)):
                    add_facts(error, guard.explain_cpu_error(self._violation(guard, *bad)))
            raise

    def _run_checked(
        self, guard: OpGuard, keys: Keys, args: Args, kwargs: Kwargs, may_write_state: bool, on_cpu: bool
    ) -> Any:
        if not on_cpu and cuda.is_making_graph():
            return self._carry_on(keys, *args, **kwargs)
        if may_write_state and self._writes_state(guard, args, kwargs):
            return self._run_on_state(guard, keys, args, kwargs, on_cpu=on_cpu)
        # A dataset may rely on catching an IndexError, as it can in a worker.
        if on_cpu and (guard.gate.policy != "skip" or guard.loop.batches.fetching or not guard.gate_will_answer()):
            return self._run_on_cpu(guard, keys, args, kwargs)
        bounds, pending = self._bounds(guard, args, kwargs), None
        if bounds and all(bound.range.low <= bound.range.high for bound in bounds):
            if on_cpu or guard.gate_will_answer():
                pending = guard.gate.pending()
            elif not may_write_state:  # What an op writes to, the script may keep though it gets an error.
                pending = guard.evaluation.pending()
        if pending is not None:
            with guard.warn_once:
                args, kwargs = self._repaired(guard, pending, args, kwargs, bounds)
        elif on_cpu:
            return self._run_on_cpu(guard, keys, args, kwargs)
        elif bad := _first_bad(guard, bounds):
            guard.stop_outside_step(self._violation(guard, *bad))
        return self._carry_on(keys, *args, **kwargs)

    def _run_on_state(self, guard: OpGuard, keys: Keys, args: Args, kwargs: Kwargs, *, on_cpu: bool) -> Any:
        """Check at once an op that writes to a parameter or a buffer: no later verdict could take that back."""
        if (bad := _first_bad(guard, self._bounds(guard, args, kwargs))) is None:
            return self._carry_on(keys, *args, **kwargs)
        violation = self._violation(guard, *bad)
        modules = violation.context.site.modules
        in_model = bool(modules) and modules[0].training
        may_skip = guard.gate.policy == "skip" and guard.gate.is_working and self._written == ["self"]
        if may_skip and (in_model or guard.gate_will_answer()):
            guard.gate.pending().add(violation.context, *bad)
            return args[0]
        if on_cpu and self._written == ["self"]:  # For torch's own exception, without its half-done write.
            self._run_on_cpu(guard, keys, (args[0].clone(), *args[1:]), kwargs)
        return guard.stop_outside_step(violation)

    def _writes_state(self, guard: OpGuard, args: Args, kwargs: Kwargs) -> bool:
        targets = [args[0] if name == "self" else kwargs[name] for name in self._written]
        with guard.warn_once:
            return any(guard.loop.models.holds_state(target, guard.loop.step) for target in targets)
        return False

    def _bounds(self, guard: OpGuard, args: Args, kwargs: Kwargs) -> list[Bound]:
        call = self._defaults | kwargs
        call.update(zip(self._names, args, strict=False))
        try:
            return [bound for rule in self._rules for bound in rule(call)]
        except Exception as error:
            # A wrong dimension or shape is for the op to put in its own words.
            if type(error) not in (IndexError, RuntimeError) and not guard.warn_once.swallows(error):
                raise
            return []

    def _violation(self, guard: OpGuard, bound: Bound, value: Number) -> Violation:
        return Violation(guard.context(self._name), bound.range, value, bound.values)

    def _repaired(
        self, guard: OpGuard, pending: PendingChecks, args: Args, kwargs: Kwargs, bounds: list[Bound]
    ) -> tuple[Args, Kwargs]:
        """Add the bounds to the pending checks, and return the arguments with harmless values for any bad ones."""
        by_position, by_name = list(args), dict(kwargs)
        context = functools.partial(guard.context, self._name)
        for bound in bounds:
            given: Any = by_name if bound.argument in by_name else by_position
            key = bound.argument if given is by_name else self._names.index(bound.argument)
            if not (bound.values.is_cpu or bound.repair):
                given[key] = bound.holding(given[key], pending.clamp(bound, context, in_backward=compat.in_backward()))
                continue
            value = bound.bad_value() if bound.values.is_cpu else None  # Reading a device's values would sync.
            if value is not None or not bound.values.is_cpu:
                pending.add(context(), bound, value)
                given[key] = (
                    bound.repair(given[key])
                    if bound.repair
                    else bound.holding(given[key], clamped(bound.values, bound.range))
                )
        return tuple(by_position), by_name


@cuda.may_sync
def _first_bad(guard: OpGuard, bounds: list[Bound]) -> tuple[Bound, Number] | None:
    """Return the first bound that is broken, with its worst value. Costs a sync for values on a device."""
    with guard.warn_once:
        return next(((bound, value) for bound in bounds if (value := bound.bad_value()) is not None), None)
    return None
