"""What a trial looks for, by the cause of the failure. Each watch runs the step once, and says what it has seen."""

import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from relight.attribution.incidents import IncidentBuilder, quoted
from relight.incidents.advice import Advice, Need
from relight.incidents.exceptions import message_of
from relight.incidents.incident import Incident
from relight.loop.tracker import LoopTracker
from relight.replay.nan_trace import NanTrace
from relight.replay.write_trace import WriteTrace
from relight.torch_utils import compat
from relight.torch_utils.autograd_graph import leaf_of, nodes_from
from relight.torch_utils.callsite import CallSite, current_site, site_of_traceback
from relight.torch_utils.module_compat import own_buffers
from relight.torch_utils.modules import modules_in
from relight.torch_utils.patching import wrap
from relight.torch_utils.variables import namespace_of
from relight.util.format import listed
from relight.util.patches import Function, Patch

_MAX_MEMBERS = 100


@dataclass(frozen=True, kw_only=True)
class Failure:
    """The failure that is being looked into."""

    incident: Incident
    error: BaseException
    loop: LoopTracker
    builder: IncidentBuilder


class Outcome(NamedTuple):
    """How a trial has ended. With neither field, it has failed in another way than the run."""

    passed: bool = False
    incident: Incident | None = None  # the run's, with what the trial has found out


Step = Callable[[], object]
Watch = Callable[[Failure, Step, dict[str, Any]], Outcome]


def watch_for(incident: Incident) -> Watch:
    watches = {"in-place-autograd": _watch_writes, "backward-twice": _watch_graphs}
    return _watch_nan if is_about_nan(incident) else watches.get(incident.cause, _watch_error)


def is_about_nan(incident: Incident) -> bool:
    """Return whether the gate has found a NaN, or an op has refused one as a probability."""
    is_refused = incident.cause == "probability-out-of-range" and incident.op is not None and incident.value is None
    return incident.cause == "non-finite" or is_refused


def _watch_error(failure: Failure, step: Step, variables: dict[str, Any]) -> Outcome:
    def signature(error: BaseException) -> object:
        site = site_of_traceback(error.__traceback__)
        return type(error), site.file, site.line

    try:
        step()
    except Exception as error:
        if signature(error) == signature(failure.error):
            return Outcome(incident=failure.incident)
        return Outcome(passed=_is_later(error, failure.error))
    return Outcome(passed=True)


def _is_later(error: BaseException, original: BaseException) -> bool:
    """Return whether a function has got past the original error's line, as when it can no longer log after it."""
    before = {frame.f_code: line for frame, line in traceback.walk_tb(original.__traceback__)}
    moves = (
        line - before[frame.f_code] for frame, line in traceback.walk_tb(error.__traceback__) if frame.f_code in before
    )
    return next(filter(None, moves), 0) > 0


class _Found(BaseException):
    """Ends a step early, past the script's own handlers."""


def _watch_nan(failure: Failure, step: Step, variables: dict[str, Any]) -> Outcome:
    def around_backward(original: Function, /, *args: Any, **kwargs: Any) -> None:
        if not (origin := trace.first_origin(compat.tensors_in(args[:1], kwargs.get("tensors")))):
            original(*args, **kwargs)
            gradients = [weight.grad for weight in failure.loop.models.parameters if weight.grad is not None]
            origin = None if compat.in_backward() else trace.first_origin(gradients)
        if origin:
            raise _Found(origin)

    for weight in failure.loop.models.parameters:
        weight.grad = None
    with ExitStack() as undo:
        wrap(undo, Patch.BACKWARD, around_backward)
        trace = undo.enter_context(NanTrace())
        try:
            outcome = _watch_error(failure, step, variables)
            origin = trace.latest if outcome.incident else None  # A check of the script's or of torch's has raised.
        except _Found as found:
            outcome, origin = Outcome(), found.args[0]
    if origin is None or origin.came_with_input:
        return Outcome(passed=outcome.passed)
    made = failure.builder.of_nan_origin(origin)
    said = f"When the step was run again, {made.summary.replace('The ', 'the ', made.summary.startswith('The '))}"
    policies = [text for text in failure.incident.advice if isinstance(text, Advice) and text.need is Need.POLICY]
    incident = failure.incident.with_details(said, *filter(None, [quoted(origin.site.file, origin.site.line)]))
    incident = incident if incident.op else replace(incident, op=made.op, module=made.module)
    return Outcome(incident=replace(incident, advice=[*made.advice, *policies]))


def _watch_writes(failure: Failure, step: Step, variables: dict[str, Any]) -> Outcome:
    with ExitStack() as undo:
        trace = WriteTrace().begin(undo)
        _watch_error(failure, step, variables)
    # The step may have ended before its backward pass. torch's message has the shape of the tensor.
    alike = [saved for saved in trace.written if f" {list(saved.tensor.shape)}]" in message_of(failure.error)]
    is_one_write = len({(saved.write.site.file, saved.write.site.line) for saved in alike if saved.write}) == 1
    if not (saved := trace.overwritten or (alike[0] if is_one_write else None)) or not saved.write:
        return Outcome()
    return Outcome(incident=failure.builder.with_write(failure.incident, saved.tensor, saved.site, *saved.write))


def _watch_graphs(failure: Failure, step: Step, variables: dict[str, Any]) -> Outcome:
    """Find how the step gets to a graph that has been used: through a variable, or in a backward pass of its own."""
    held = [(name, tensor.grad_fn) for name, tensor in _named_tensors(failure.loop, variables) if tensor.grad_fn]
    passes: list[tuple[CallSite, set[Node]]] = []

    def in_place_of_backward(original: Function, /, *args: Any, **kwargs: Any) -> None:
        seen = {node for _, node in held}  # The walk stops at these.
        starts = [output.grad_fn for output in compat.tensors_in(args[:1], kwargs.get("tensors"))]
        parents = [parent for start in starts for node in nodes_from(start, seen) for parent, _ in node.next_functions]
        reached = {node for node in (*starts, *parents) if node and leaf_of(node) is None}
        passes.append((current_site(), reached))

    wrap(ExitStack(), Patch.BACKWARD, in_place_of_backward)
    _watch_error(failure, step, variables)
    if not passes:
        return Outcome()
    *earlier, (_, last) = passes
    if names := list(dict.fromkeys(name for name, node in held if node in last)):
        said = f"Probably it is the graph behind {listed(names)}, which the step takes over from before it."
    elif site := next((site for site, reached in reversed(earlier) if reached & last), None):
        said = f"Probably this earlier pass has freed the graph: {quoted(site.file, site.line)}"
    else:
        return Outcome()
    return Outcome(incident=failure.incident.with_details(said))


def _named_tensors(loop: LoopTracker, variables: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in the models' attributes and in the variables, and in small containers there."""
    members = [
        (f"{type(module).__name__}.{name}", value)
        for root in loop.models.roots
        for module in modules_in(root)
        for name, value in (*namespace_of(module).items(), *own_buffers(module))
    ]
    for name, value in (*members, *variables.items()):
        for member in value[-_MAX_MEMBERS:] if type(value) in (list, tuple) else [value]:
            if issubclass(type(member), Tensor):
                yield name, member
