"""What the guard's kernels and the compiled graphs share within the training of one thread."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

from torch import Tensor

from relight.attribution.incidents import IncidentBuilder
from relight.attribution.violation import OpContext, Violation
from relight.guard.advice import NO_SKIP_ADVICE, SKIP_ADVICE
from relight.guard.compiled.checks import FINE, GraphChecks
from relight.guard.compiled.sites import GraphSites
from relight.guard.errors import error_for
from relight.guard.gate.gate import Gate
from relight.guard.ops.evaluation import EvaluationChecks
from relight.guard.ops.step_heuristic import StepHeuristic
from relight.incidents.incident import Incident
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.torch_utils import compat, cuda
from relight.torch_utils.callsite import current_site
from relight.torch_utils.warn_once import WarnOnce


class CpuError(NamedTuple):
    """What the guard knows of an exception that a CPU kernel has raised by itself."""

    incident: Incident
    in_training_step: bool


class OpGuard(LoopListener):
    """Decides who answers for a check: the gate, the end of a model's call, or the op itself."""

    def __init__(self, loop: LoopTracker, gate: Gate, builder: IncidentBuilder) -> None:
        self.loop, self.gate, self.builder = loop, gate, builder
        self.heuristic = StepHeuristic(loop)
        self.warn_once = WarnOnce("The check of an op's arguments")
        self.last_cpu_error: CpuError | None = None
        self.evaluation = EvaluationChecks(self.stop_outside_step)

    def on_cell_end(self) -> None:
        self.last_cpu_error = None

    def gate_will_answer(self) -> bool:
        """Return whether a check of the gate's is to come before anything learns from the present op."""
        return self.gate.is_working and self.heuristic.in_training_step(self.gate.policy)

    def context(self, op: str) -> OpContext:
        site, loop = current_site(), self.loop
        if compat.in_backward():
            site.phase = "backward"
        return OpContext(op, site, loop.step, loop.batches.candidates(), compat.next_node_number() - 1)

    def stop_outside_step(self, violation: Violation) -> NoReturn:
        self.gate.settle()  # An earlier step may be the cause.
        self.gate.stop_outside_step(self.builder.of_violation(violation))

    @cuda.may_sync
    def answer_for_graph(self, results: Tensor, sites: GraphSites, descriptions: str, sizes: Sequence[int]) -> None:
        """Deal with the checks of a compiled graph that has just run, as with those of an eager op."""
        numbers = results.tolist() if results.is_cpu else None
        if numbers and max(numbers) == FINE:
            return
        checks = GraphChecks(self.context(""), results.clone() if numbers else results, sites, descriptions, sizes)
        may_swap = not numbers or (self.gate.policy == "skip" and not self.loop.batches.fetching)
        if may_swap and self.gate_will_answer():
            self.gate.pending().append(checks)
        elif not numbers and (pending := self.evaluation.pending()) is not None:
            pending.append(checks)
        elif violation := checks.violation(iter(numbers or results.tolist())):
            if not numbers:
                self.stop_outside_step(violation)
            raise error_for(self.explain_cpu_error(violation))

    def explain_cpu_error(self, violation: Violation) -> Incident:
        """Return the incident behind an exception that is raised on the CPU, where the script may catch it."""
        incident = self.builder.of_violation(violation)
        in_step = incident.phase != "data" and self.heuristic.in_training_step(self.gate.policy)
        if self.gate.policy == "skip":
            incident = incident.with_advice(NO_SKIP_ADVICE)
        elif in_step:
            incident = incident.with_advice(SKIP_ADVICE)
        self.last_cpu_error = CpuError(incident, in_step)
        return incident
