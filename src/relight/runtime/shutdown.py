"""The end of a training process, whatever brings it about: explain, record, save, and then close."""

import signal
import threading
import weakref
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Protocol

from relight.incidents.incident import Incident, Outcome
from relight.record.checkpoint.manifest import SaveResult
from relight.record.checkpoint.room import before_divergence
from relight.record.config import Program
from relight.record.events.writer import EventWriter, Role
from relight.record.launchers import is_launchers_error, is_launchers_stop
from relight.report.reporter import Reporter
from relight.report.text import AFTER_DIVERGENCE, ending_text, resume_advice, save_result_text
from relight.runtime.mode import Mode
from relight.runtime.signals import patient_with_ctrl_c, workers_may_die
from relight.runtime.tracebacks import incident_without_torch
from relight.supervisor.watchdog.watchdog import abort
from relight.util.console import say
from relight.util.errors import RecordError, chain_of, reason
from relight.util.files import display_path

if TYPE_CHECKING:
    from relight.runtime.stalled_device import Stall
    from relight.runtime.wiring import Training


@dataclass(frozen=True, kw_only=True)
class ExitReason:
    """Why the training ends early. Hooks and signal handlers only build one of these."""

    error: BaseException | None = None  # an uncaught one, or a SystemExit with a code of failure
    signal: int | None = None  # a request to stop
    aborted: bool = False  # by the watchdog: the script hangs, or another rank has failed
    was_caught: bool = False  # the script has dealt with the signal or with a stopped incident, and exits with code 0

    @property
    def interrupted(self) -> bool:
        chain = chain_of(self.error) if self.error else ()
        stops = (isinstance(link, KeyboardInterrupt) or is_launchers_stop(type(link).__name__) for link in chain)
        return self.signal is not None or any(stops)

    @property
    def causes(self) -> list[BaseException]:
        """The errors that need explaining, the last raised first."""
        chain = chain_of(self.error) if self.error and not self.interrupted else ()
        return [link for link in chain if not isinstance(link, SystemExit)]


@dataclass(frozen=True)
class ExitReport:
    """What a shutdown has found and saved. The caller prints `message`, since it may have to follow a traceback."""

    incidents: Sequence[Incident] = ()
    saved: SaveResult = field(default_factory=SaveResult)
    message: str = ""


class Origin(Protocol):
    """What the last message depends on. Both may change when the process takes its place under a command."""

    @property
    def reports_itself(self) -> bool: ...
    @property
    def is_supervised(self) -> bool: ...
    @property
    def typed_program(self) -> Program: ...


class Shutdown:
    """Owns the outcome of the process. `run` deals with a reason to end early, and `close` records the end.

    They are two calls because the script's own `finally` blocks, threads and exit handlers run in between.
    """

    def __init__(self, origin: Origin, events: EventWriter, reporter: Reporter, mode: Mode) -> None:
        self._origin, self._events, self._reporter, self._mode = weakref.proxy(origin), events, reporter, mode
        self.is_closed = False
        self._reason: ExitReason | None = None
        self.outcome: Outcome | None = None

    def run(self, why: ExitReason, training: "Training | None") -> ExitReport:
        """Explain, record and save, once for each reason. Never raises."""
        self.wait_if_aborted()
        if why.error and self._reason and why.error is self._reason.error:
            return ExitReport()
        self._reason, self.outcome = why, "interrupted" if why.interrupted else "failed"
        is_refusal = isinstance(next(iter(why.causes), None), RecordError)  # It may have been turned into an exit.
        if is_refusal and not (training and training.checkpointer.has_trained):
            return ExitReport()  # A refusal to start or resume. Its message says all, and there is nothing to save.
        try:
            if training and why.aborted:
                training.stop.freeze()
            bypass = training.stalled_device.bypassed() if training else nullcontext(None)
            with patient_with_ctrl_c(), workers_may_die(), bypass as stall:
                incidents = []
                with suppress(Exception) if why.signal else nullcontext():  # A requested stop saves in any case.
                    found = self._explain(why, training, stall)
                    if why.error and self._mode.takes_failure(found):
                        return ExitReport()
                    incidents = [self._reporter.report(incident) for incident in found]
                saved = self._save(why, incidents, training, stall) if training else SaveResult()
        except (Exception, KeyboardInterrupt) as own_error:
            if why.causes and not self._reporter.last_stop:  # The decision on a restart needs an incident.
                self._reporter.report(incident_without_torch(why.causes[0]))
            problem = f"the rescue did not finish ({reason(own_error)})."
            if why.signal:  # The run would otherwise look like one that has stopped in good order.
                self._events.not_saved(problem)
            return ExitReport(message=f"relight: {problem}")
        is_at_fault = (
            not all(incident.is_secondary for incident in incidents) and self._events.role is not Role.BYSTANDER
        )
        if is_at_fault and not (why.interrupted or why.was_caught):
            abort(self._events)
            if training and why.causes and len(incidents) == 1:
                incidents = [self._looked_into(found[0], why.causes[0], training) or incidents[0]]
        is_passed_on = self._events.role is Role.BYSTANDER and any(
            is_launchers_error(incident.error_type) for incident in incidents
        )
        if training is None or why.aborted or is_passed_on or not self._origin.reports_itself:
            return ExitReport(incidents, saved)
        return ExitReport(incidents, saved, self._message(why, incidents, saved, training))

    def wait_if_aborted(self) -> None:
        """Block for good if another thread is saving after an abort. That thread ends the process."""
        if self._reason and self._reason.aborted:
            threading.Event().wait()

    def close(self, training: "Training | None") -> None:
        """Record the end and do the last writing. The supervisor would too, but it may be dead or never have been."""
        outcome = self.outcome = self.outcome or "finished"
        self.is_closed = True
        if training is None or self._events.role is Role.BYSTANDER:
            self._events.ended(outcome, None)
            return
        request = training.stop.request
        with request.postponed(), workers_may_die():
            saved = training.last_save.finalize(outcome, in_step=bool(request.agreed))
        if saved.problem:
            say(f"relight: {saved.problem}")

    def _explain(self, why: ExitReason, training: "Training | None", stall: "Stall | None") -> list[Incident]:
        if training is None:
            return [incident_without_torch(error) for error in why.causes[:1]]
        # After an abort this is not the training thread, and the supervisor has the incident.
        found = [] if why.aborted else training.explain([] if why.was_caught else why.causes, device_waits=bool(stall))
        caught = self._reporter.last_stop if why.was_caught and not why.signal else None
        return [caught] if caught and not found else found

    def _looked_into(self, incident: Incident, error: BaseException, training: "Training") -> Incident | None:
        """Return a better incident, if trials find one. They come after the save, which nothing may put at risk."""
        with suppress(Exception, KeyboardInterrupt), workers_may_die():
            if (better := training.look_closer(incident, error)) != incident:
                return self._reporter.revise(better)
        return None

    def _save(
        self, why: ExitReason, incidents: list[Incident], training: "Training", stall: "Stall | None"
    ) -> SaveResult:
        loop = training.loop
        if self._events.role is Role.BYSTANDER:
            return SaveResult()
        if not (loop.may_have_trained if why.aborted else incidents or why.interrupted or loop.step):
            return SaveResult()
        if stall:
            training.checkpointer.drop_unfinished_copy()
            if stall.in_update:  # The slots are written once this process has gone.
                return SaveResult()
        with training.stop.request.postponed():
            if training.last_save.leave_to_writer(has_lost_a_rank=any(each.is_secondary for each in incidents)):
                return SaveResult()
            non_finite = any(incident.has_non_finite_weights for incident in incidents)
            saved = training.last_save.save_now(why.error, non_finite_weights=non_finite)
            if (good := before_divergence(self._events.folder)) and saved.checkpoint not in (None, good):
                earlier = f"The snapshot of step {good.step}, from before, is in {display_path(good.path)}"
                saved = replace(saved, remarks=[*saved.remarks, f"{AFTER_DIVERGENCE} {earlier}"])
            if why.error and incidents and not stall and (batch := training.builder.blamed):
                training.batch_notes.keep_failed(incidents[0], batch, is_latest=batch is loop.batches.latest)
        return saved

    def _message(self, why: ExitReason, incidents: list[Incident], result: SaveResult, training: "Training") -> str:
        saved = save_result_text(result)
        if why.signal:
            if self._events.rank:
                return ""
            name = signal.Signals(why.signal).name
            what = f"the script has handled {name}, and exits with code 0" if why.was_caught else f"stopped by {name}"
        elif incidents:
            is_anothers = self._events.rank_info and all(incident.is_secondary for incident in incidents)
            if why.was_caught:
                saved = (
                    f"The script caught that error and exits with code 0, so the run counts as failed.\n{saved}".strip()
                )
            return "" if is_anothers else ending_text(incidents, saved, self._events.ranks)
        elif saved:
            what = "interrupted" if why.interrupted else "the script exited with an error"
        else:
            return ""  # The traceback has said all there is to say.
        resumable = training.checkpointer.declared and self._mode.advises_resume and not self._origin.is_supervised
        advice = resume_advice(self._origin.typed_program, self._events.folder) if resumable else ""
        return "\n".join(filter(None, [f"relight: {what} at step {training.loop.step}", saved, advice]))
