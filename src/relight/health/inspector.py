"""Running the checks for a run that does not learn, and saying what they find."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor
from torch.optim import Optimizer

from relight.health.checks.base import Check, Finding, Observed
from relight.health.checks.randomness import SameRandomness
from relight.health.checks.table import CHECKS
from relight.health.worker_seeds import WorkerSeeds
from relight.incidents.incident import Incident
from relight.loop.data.batches import LoaderState
from relight.loop.engine_optimizer import EngineOptimizer
from relight.loop.hand_update import HandUpdate
from relight.loop.listener import LoopListener, Verdict
from relight.loop.tracker import LoopTracker
from relight.record.events.reader import run_state_if_readable
from relight.record.events.writer import EventWriter
from relight.record.switches import VARIABLE, is_on
from relight.torch_utils import compat
from relight.torch_utils.distributed import own_rank
from relight.torch_utils.warn_once import WarnOnce
from relight.util.weak import WeakMap

_MAX_OPTIMIZERS = 32
_UPDATES_BEFORE_WARNING, _UPDATES_BEFORE_NOTE = 16, 128  # A shorter run is a smoke test; a note may be refuted.
_UPDATES_TO_CONFIRM = 3
_PASSES_WITH_WORKER_REPORTS = 4


@dataclass
class _Watched:
    """The checks of one optimizer, and when they next inspect it."""

    checks: list[Check]
    in_every_update: list[Check] = field(default_factory=list)
    updates: int = 0
    passes: int = 0
    loader: weakref.ref[LoaderState] | None = None
    confirm_at: int = 0


class Inspector(LoopListener):
    """Inspects each optimizer's updates 1, 2, 4, 8 and so on, and the first of its passes 1, 2, 4, 8 over a loader."""

    def __init__(
        self, loop: LoopTracker, events: EventWriter, report: Callable[[Incident], object], *, is_replay: bool
    ) -> None:
        self._loop, self._events, self._report = loop, events, report
        self._kinds = [] if is_replay else [kind for kind in CHECKS if is_on(kind.name)]
        self._observed = Observed(loop=loop, worker_seeds=WorkerSeeds(), attempt=lambda: events.attempt_name)
        self._by_optimizer: WeakMap[Optimizer, _Watched] = WeakMap()
        self._all: list[_Watched] = []
        self._just_inspected: WeakMap[Optimizer, _Watched] = WeakMap()
        self._was_skipped = False

    def in_worker(self) -> None:
        """Have a loader's worker that has just been forked report its random streams, unless that is settled."""
        is_early = not self._all or self._all[-1].passes <= _PASSES_WITH_WORKER_REPORTS
        if is_early and not own_rank() and any(kind is SameRandomness for kind in self._kinds):
            self._observed.worker_seeds.report_first_batch(self._loop.step)

    def on_backward(self, outputs: Sequence[Tensor]) -> None:
        for optimizer, watched in self._just_inspected.items() if self._just_inspected else ():
            self._call(watched, watched.checks, "on_backward", optimizer)

    def on_verdict(self, verdict: Verdict) -> None:
        self._was_skipped = verdict.skip
        if not verdict.is_open:
            self._observed.verdict = verdict

    def on_late_verdict(self, verdict: Verdict) -> None:
        self._observed.verdict = None if verdict.skip else verdict

    def on_pass_end(self) -> None:
        for watched in self._all:  # With persistent workers, one iterator serves every pass.
            watched.loader = None

    def on_update(self, optimizer: Optimizer) -> None:
        watched = self._by_optimizer[optimizer] if optimizer in self._by_optimizer else self._watch(optimizer)
        if watched is None or self._was_skipped:
            return
        watched.updates += 1
        self._call(watched, watched.in_every_update, "on_update", optimizer)
        if self._just_inspected:
            self._just_inspected.discard(optimizer)
        if self._is_due(watched):
            with torch.no_grad():
                self._call(watched, watched.checks, "inspect", optimizer)
            self._just_inspected[optimizer] = watched

    def on_resume(self, step: int) -> None:
        said = {incident.cause for incident in run_state_if_readable(self._events.folder).incidents}
        self._kinds = [kind for kind in self._kinds if kind.name not in said]

    def final_check(self) -> None:
        """Say what is still unsaid, for a script that has ended well."""
        for watched in self._all:
            self._call(watched, watched.checks, "on_end")
            for check in watched.checks:
                if check.finding:
                    self._say(check, check.finding, as_warning=watched.updates >= _UPDATES_BEFORE_WARNING)

    def _watch(self, optimizer: Optimizer) -> _Watched | None:
        # An optimizer that steps inside the backward pass has one parameter, and sees the others half done.
        if len(self._all) >= _MAX_OPTIMIZERS or isinstance(optimizer, HandUpdate) or compat.in_backward():
            return None
        kinds = [
            kind for kind in self._kinds if not (kind.needs_all_gradients and isinstance(optimizer, EngineOptimizer))
        ]
        watched = _Watched([kind(self._observed) for kind in kinds if kind.on_all_ranks or not own_rank()])
        watched.in_every_update = [check for check in watched.checks if type(check).on_update is not Check.on_update]
        self._by_optimizer[optimizer] = watched
        self._all.append(watched)
        return watched

    def _is_due(self, watched: _Watched) -> bool:
        is_due = watched.updates.bit_count() == 1 or watched.updates == watched.confirm_at
        batch = self._loop.batches.latest
        if batch and not (watched.loader and watched.loader() is batch.loader):
            watched.loader, watched.passes = weakref.ref(batch.loader), watched.passes + 1
            is_due |= watched.passes.bit_count() == 1 or watched.passes <= _PASSES_WITH_WORKER_REPORTS
        return is_due

    def _call(self, watched: _Watched, checks: list[Check], method: str, *arguments: object) -> None:
        for check in checks:
            try:
                getattr(check, method)(*arguments)
            except Exception as error:
                if not WarnOnce(f"The check {check.name}").swallows(error):
                    raise
                self._drop(check)
                continue
            if check.has_suspect and watched.confirm_at <= watched.updates:
                check.has_suspect, watched.confirm_at = False, watched.updates + _UPDATES_TO_CONFIRM
            finding = check.finding
            if finding and watched.updates >= (_UPDATES_BEFORE_WARNING if finding.is_bug else _UPDATES_BEFORE_NOTE):
                self._say(check, finding, as_warning=True)

    def _say(self, check: Check, finding: Finding, *, as_warning: bool) -> None:
        if type(check) not in self._kinds:
            return
        self._drop(check)
        if not (finding.is_bug and as_warning):
            self._events.noted(f"{finding.summary} {finding.cure}")
            return
        advice = [finding.cure, f"To switch this check off: {VARIABLE}={check.name}"]
        step = self._loop.step - 1 if finding.step is None else finding.step
        incident = Incident(cause=check.name, action="warned", step=step, rank=None, module=finding.module)
        self._report(replace(incident, summary=finding.summary, advice=advice))

    def _drop(self, check: Check) -> None:
        """End a kind of check for all optimizers, so that each fault is said only once."""
        self._kinds = [kind for kind in self._kinds if kind is not type(check)]
        for watched in self._all:
            watched.checks = [each for each in watched.checks if type(each) in self._kinds]
            watched.in_every_update = [each for each in watched.in_every_update if type(each) in self._kinds]
