"""The guard itself: a kernel in front of each op in the table, which keeps bad values from the real one."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch

from relight.attribution.incidents import IncidentBuilder
from relight.attribution.ranges import Number
from relight.attribution.violation import OpContext, Violation
from relight.guard.advice import NO_SKIP_ADVICE, SKIP_ADVICE
from relight.guard.bounds import Bound
from relight.guard.errors import add_facts
from relight.guard.gate.gate import Gate
from relight.guard.ops.rules import Rule
from relight.guard.ops.step_heuristic import StepHeuristic
from relight.guard.ops.table import TABLE
from relight.incidents.incident import Incident
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.torch_utils import compat, cuda
from relight.torch_utils.callsite import current_site
from relight.torch_utils.compat import DeviceKind, Interception, Keys, Op
from relight.torch_utils.warn_once import WarnOnce

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class CpuError(NamedTuple):
    """What the guard knows of an exception that a CPU kernel has raised by itself."""

    incident: Incident
    in_training_step: bool


class _ActiveGuard(threading.local):
    """The guard of the op that this thread is in. Only the outermost is checked: embedding calls index_select."""

    guard: "OpGuard | None" = None


_active = _ActiveGuard()


class OpGuard(LoopListener):
    """Holds what the kernels share within the training of one thread."""

    def __init__(self, loop: LoopTracker, gate: Gate, builder: IncidentBuilder) -> None:
        self.loop, self.gate, self.builder = loop, gate, builder
        self.heuristic = StepHeuristic(loop)
        self.warn_once = WarnOnce("The check of an op's arguments")
        self.last_cpu_error: CpuError | None = None

    def on_cell_end(self) -> None:
        self.last_cpu_error = None

    def explain_cpu_error(self, error: Exception, violation: Violation) -> None:
        """Add the module, the value and the sample to the CPU kernel's own exception."""
        incident = self.builder.of_violation(violation)
        in_step = incident.phase != "data" and self.heuristic.in_training_step(self.gate.policy)
        if self.gate.policy == "skip":
            incident = incident.with_advice(NO_SKIP_ADVICE)
        elif in_step:
            incident = incident.with_advice(SKIP_ADVICE)
        add_facts(error, incident)
        self.last_cpu_error = CpuError(incident, in_step)


def install_kernels(undo: ExitStack, current_guard: Callable[[], OpGuard]) -> None:
    """Register a kernel for each op in the table. `current_guard` returns the guard of the calling thread."""
    library = torch.library.Library("aten", "IMPL")
    undo.callback(compat.destroy, library)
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

    @property
    def _guard(self) -> OpGuard:
        return _active.guard  # type: ignore[return-value]

    @property
    def _loop(self) -> LoopTracker:
        return self._guard.loop

    @property
    def _gate(self) -> Gate:
        return self._guard.gate

    @compat.dynamo_skip
    def run(self, keys: Keys, /, *args: Any, **kwargs: Any) -> Any:
        if (raw := keys.raw_repr()) not in self._routes:
            device = compat.device_kind(keys)
            self._routes[raw] = keys & self._keys_left, device is DeviceKind.CPU, device is DeviceKind.ELSEWHERE
        keys, on_cpu, elsewhere = self._routes[raw]
        if elsewhere or _active.guard:
            return self._carry_on(keys, *args, **kwargs)
        guard = _active.guard = self._current_guard()
        try:
            # Autograd's in-place ops fill new gradients.
            may_write_state = bool(self._written) and not compat.in_backward()
            if on_cpu and guard.gate.policy != "skip" and not may_write_state:
                return self._run_on_cpu(keys, args, kwargs)
            with compat.no_torch_function():
                return self._run_checked(keys, args, kwargs, may_write_state, on_cpu=on_cpu)
        finally:
            _active.guard = None

    def _run_on_cpu(self, keys: Keys, args: Args, kwargs: Kwargs) -> Any:
        """Run the op unchecked. The CPU kernel raises by itself, and the guard only adds what it knows."""
        try:
            return self._carry_on(keys, *args, **kwargs)
        except (IndexError, RuntimeError) as error:
            with self._guard.warn_once, compat.no_torch_function():
                if bad := self._first_bad(self._bounds(args, kwargs)):
                    self._guard.explain_cpu_error(error, self._violation(*bad))
            raise

    def _run_checked(self, keys: Keys, args: Args, kwargs: Kwargs, may_write_state: bool, *, on_cpu: bool) -> Any:
        if not on_cpu and cuda.is_making_graph():
            return self._carry_on(keys, *args, **kwargs)
        if may_write_state and self._writes_state(args, kwargs):
            return self._run_on_state(keys, args, kwargs, on_cpu=on_cpu)
        # A dataset may rely on catching an IndexError, as it can in a worker.
        if on_cpu and (self._gate.policy != "skip" or self._loop.batches.fetching or not self._gate_will_answer()):
            return self._run_on_cpu(keys, args, kwargs)
        bounds = self._bounds(args, kwargs)
        can_swap = all(bound.range.low <= bound.range.high for bound in bounds)
        if can_swap and (on_cpu or self._gate_will_answer()):
            self._gate.flush_if_full()
            with self._guard.warn_once:
                args, kwargs = self._repaired(args, kwargs, bounds)
        elif on_cpu:
            return self._run_on_cpu(keys, args, kwargs)
        elif bad := self._first_bad(bounds):
            self._gate.stop_outside_step(self._guard.builder.of_violation(self._violation(*bad)))
        return self._carry_on(keys, *args, **kwargs)

    def _run_on_state(self, keys: Keys, args: Args, kwargs: Kwargs, *, on_cpu: bool) -> Any:
        """Check at once an op that writes to a parameter or a buffer: no later verdict could take that back."""
        if (bad := self._first_bad(self._bounds(args, kwargs))) is None:
            return self._carry_on(keys, *args, **kwargs)
        violation = self._violation(*bad)
        modules = violation.context.site.modules
        in_model = bool(modules) and modules[0].training
        may_skip = self._gate.policy == "skip" and self._gate.is_working and self._written == ["self"]
        if may_skip and (in_model or self._gate_will_answer()):
            self._gate.record(violation.context, *bad)
            return args[0]
        if on_cpu and self._written == ["self"]:  # For torch's own exception, without its half-done write.
            self._run_on_cpu(keys, (args[0].clone(), *args[1:]), kwargs)
        return self._gate.stop_outside_step(self._guard.builder.of_violation(violation))

    def _gate_will_answer(self) -> bool:
        """Return whether a check of the gate's is to come before anything learns from this op."""
        return self._gate.is_working and self._guard.heuristic.in_training_step(self._gate.policy)

    def _writes_state(self, args: Args, kwargs: Kwargs) -> bool:
        targets = [args[0] if name == "self" else kwargs[name] for name in self._written]
        with self._guard.warn_once:
            return any(self._loop.models.holds_state(target, self._loop.step) for target in targets)
        return False

    def _bounds(self, args: Args, kwargs: Kwargs) -> list[Bound]:
        call = {**self._defaults, **dict(zip(self._names, args, strict=False)), **kwargs}
        try:
            return [bound for rule in self._rules for bound in rule(call)]
        except Exception as error:
            # A wrong dimension or shape is for the op to put in its own words.
            if type(error) not in (IndexError, RuntimeError) and not self._guard.warn_once.swallows(error):
                raise
            return []

    @cuda.may_sync
    def _first_bad(self, bounds: list[Bound]) -> tuple[Bound, Number] | None:
        """Return the first bound that is broken, with its worst value. Costs a sync for values on a device."""
        with self._guard.warn_once:
            return next(((bound, value) for bound in bounds if (value := bound.bad_value()) is not None), None)
        return None

    def _context(self) -> OpContext:
        site = current_site()
        if compat.in_backward():
            site.phase = "backward"
        batches = self._loop.batches.candidates()
        return OpContext(self._name, site, self._loop.step, batches, compat.next_node_number() - 1)

    def _violation(self, bound: Bound, value: Number) -> Violation:
        return Violation(self._context(), bound.range, value, bound.values)

    def _repaired(self, args: Args, kwargs: Kwargs, bounds: list[Bound]) -> tuple[Args, Kwargs]:
        """Give the bounds to the gate, and return the arguments with harmless values in the place of any bad ones."""
        context, by_position, by_name = None, dict(zip(self._names, args, strict=False)), dict(kwargs)
        for bound in bounds:
            value = bound.bad_value() if bound.values.is_cpu else None  # Reading a device's values would sync.
            if value is not None or not bound.values.is_cpu:
                self._gate.record(context := context or self._context(), bound, value)
                given = by_name if bound.argument in by_name else by_position
                given[bound.argument] = bound.repair(given[bound.argument])
        return tuple(by_position.values()), by_name
