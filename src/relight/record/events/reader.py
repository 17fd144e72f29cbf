"""Reading a run's state from its event log."""

import contextlib
import json
import re
import socket
import time
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from relight.incidents.incident import Incident, Outcome
from relight.record.config import Program
from relight.record.events.handovers import Handover
from relight.record.events.ranks import AttemptState
from relight.record.events.trainings import Trainings
from relight.record.events.writer import read_steps_passed
from relight.record.folder import OWN_PLACE, RunFolder
from relight.util.errors import RecordError, reason
from relight.util.file_times import modified_at
from relight.util.files import open_to_read
from relight.util.process import ProcessId
from relight.util.timeouts import SILENCE_LIMIT_S
from relight.util.validate import from_json

LARGEST_EVENTS_BYTES = 1 << 30
DAMAGED_EVENT = (ValueError, KeyError, TypeError, AttributeError, RecursionError)  # what reading one may raise
_MAX_RANKS = 1 << 20
_LATEST_TIME = 1e11
_FIELD_TYPES = {
    **dict.fromkeys(("text", "why", "policy", "outcome", "place", "key"), str),
    **dict.fromkeys(("rank", "size", "port", "step"), int),
    **dict.fromkeys(("exit_code", "dropping", "steps", "batch", "crc32"), int | None),
    "type": str | None,
    **dict.fromkeys(("time", "level"), float),
}
_STALLS = ("hang", "collective-mismatch")  # the causes that the watchdog reports
_CHECKS = (None, "same", "close", "different")
_DROPPED = "It came back after a restart, so the batch was dropped."


class Divergence(NamedTuple):
    """A loss that has blown up, and has not come back."""

    good_step: int  # the last whose weights gave a usual loss
    level: float  # up to which a loss is usual


@dataclass(kw_only=True)
class RunState:
    """The latest start in a run folder and what followed it, with the earlier starts that it resumed."""

    program: Program | None = None
    script_crc32: int | None = None
    started: float = 0.0
    steps: int | None = None
    processes: list[ProcessId] = field(default_factory=list)
    incidents: list[Incident] = field(default_factory=list)
    not_saved: str | None = None
    outcome: Outcome | None = None
    exit_code: int | None = None
    writer: ProcessId | None = None
    handovers: list[Handover] = field(default_factory=list)  # those of earlier starts too
    unwritten: tuple[int, str] | None = None  # the step of the last of them that has not reached the disk, and why
    device: str | None = None
    resumable: bool = False
    policy: str | None = None
    under_way: bool = False  # whether the latest attempt has got as far as its `Run`
    queued: bool = False
    restarts: int = 0
    resumes: list[tuple[int, str | None]] = field(default_factory=list)  # each one's step, and the result of its check
    options: list[str] = field(default_factory=list)  # those of `relight run` that a resume repeats
    dropped_batches: set[int] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)
    divergence: Divergence | None = None
    group: AttemptState | None = None  # the latest attempt, if there are several ranks
    trainings: Trainings = field(default_factory=Trainings)
    stopped_at: float | None = None  # the time of the first stop
    last_heartbeat: float | None = None  # of a run that has a process on another machine
    earlier: "RunState | None" = None

    @property
    def stops(self) -> list[Incident]:
        """The incidents that ended the latest attempt, root cause first."""
        return [incident for incident in self.incidents if incident.action == "stopped"]

    @property
    def script(self) -> Program | None:
        """The program that has trained in this folder. Under a launcher or a shell that is not the command."""
        return next((trainer.program for trainer in self.trainings.trainers.values()), self.program)

    @property
    def training_outcome(self) -> Outcome | None:
        """How the training in this folder has ended. The command may have gone on since."""
        if self.group:
            outcome = self.group.outcome if self.live else self.group.outcome_of_those_seen
            return "failed" if outcome == "interrupted" and self.stops else outcome
        return self.trainings.outcome or self.outcome

    @property
    def live(self) -> bool:
        """Whether a process of the run may be alive. For one on another machine, the heartbeat decides."""
        if self.outcome is not None:
            return False
        silent = self.last_heartbeat is not None and time.time() - self.last_heartbeat > SILENCE_LIMIT_S
        candidates = (process for process in self.processes if not silent or process.host == socket.gethostname())
        return any(process.may_be_alive() for process in candidates)

    @property
    def is_inside_launcher(self) -> bool:
        """Whether the user's own launcher has started the ranks, so that the recorded command is that of one rank."""
        return self.group is not None and not self.group.supervised

    @property
    def ranks(self) -> int:
        return self.group.size if self.group else 1

    @property
    def writers(self) -> list[ProcessId]:
        """The checkpoint writers that may be at work: the latest attempt's, and those that have handed over."""
        of_ranks = [rank.writer for rank in self.group.ranks.values()] if self.group else []
        handing_over = [handover.process for handover in self.open_handovers]
        return list(dict.fromkeys(writer for writer in (self.writer, *of_ranks, *handing_over) if writer))

    @property
    def open_handovers(self) -> list[Handover]:
        """Those whose slots can still be read. All are of one attempt, since a writer waits for the earlier ones."""
        return [handover for handover in self.handovers if handover.process.runs_here()]


def read_run_state(folder: RunFolder) -> RunState:
    """Replay the event log, passing over damaged lines. Raises RecordError if the log exists but cannot be read."""
    run_state = RunState()
    try:
        with open_to_read(folder.events, LARGEST_EVENTS_BYTES) as lines:
            for line in lines:  # A kill or a full disk can leave half a line.
                with contextlib.suppress(*DAMAGED_EVENT):
                    run_state = _apply(parsed_event(line), run_state)
    except FileNotFoundError:
        pass
    except OSError as error:
        raise RecordError(f"cannot read {folder.events}: {reason(error)}") from error
    run_state.steps = read_steps_passed(folder)
    with contextlib.suppress(OSError):
        is_elsewhere = any(process.host != socket.gethostname() for process in run_state.processes)
        if is_elsewhere and (written := modified_at(folder.heartbeat(0), folder.path)) >= run_state.started:
            run_state.last_heartbeat = written
    if run_state.group:
        _conclude(run_state, run_state.group)
    elif run_state.trainings.outcome and not run_state.outcome and not run_state.live:
        run_state.outcome = run_state.trainings.outcome
    return run_state


def run_state_if_readable(folder: RunFolder) -> RunState:
    """Return the run's state, or an empty one. The run's own processes go on without their record."""
    try:
        return read_run_state(folder)
    except RecordError:
        return RunState()


class ChangingRunState:
    """Reads a run's events again only if their log has grown, for those who look often."""

    def __init__(self) -> None:
        self._version: tuple[RunFolder, int] | None = None
        self._run_state = RunState()

    def of(self, folder: RunFolder) -> RunState:
        with contextlib.suppress(OSError):
            if (version := (folder, folder.events.stat().st_size)) != self._version:
                self._version, self._run_state = version, run_state_if_readable(folder)
        return self._run_state


def trainings_in(root: RunFolder, run_state: RunState | None = None) -> list[RunFolder]:
    """Return the folders of the trainings under the run's latest command, in the order in which they began."""
    return [root.of_training(place) for place in (run_state or run_state_if_readable(root)).trainings.places]


def parsed_event(line: bytes) -> dict[str, Any]:
    event: dict[str, Any] = json.loads(line)
    for name in event.keys() & _FIELD_TYPES.keys():
        from_json(_FIELD_TYPES[name], event[name])
    if not 0 < event.get("size", 1) <= _MAX_RANKS or not 0 <= event.get("time", 0) < _LATEST_TIME:
        raise ValueError("no run has that many ranks, or that date")
    return event


def incident_in(event: dict[str, Any]) -> Incident:
    """Return an event's incident. For a log that lacks the fields that decide a restart, derive them from the text."""
    incident = Incident.from_json(event["incident"])
    if "error_type" in event["incident"]:
        return incident
    summary = incident.summary
    return replace(
        incident,
        error_type=named[0] if (named := re.match(r"\w+Error\b", summary)) else None,
        worker_died="DataLoader worker (pid" in summary,
        device_error="CUDA error" in summary or "cuDNN" in summary,
    )


def _apply(event: dict[str, Any], run_state: RunState) -> RunState:
    """Update the state with one event and return it. A `start` event begins a new state."""
    if run_state.group and "rank" in event and _apply_to_rank(event, run_state.group):
        return run_state
    match event["event"]:
        case "start":
            _infer_root(run_state)
            program, first = Program.from_record(event), from_json(ProcessId, event["process"])
            earlier = run_state if run_state.program else None
            return RunState(
                program=program,
                script_crc32=event.get("crc32"),
                started=event["time"],
                processes=[first],
                trainings=run_state.trainings.next_start(run_state.program.cwd if run_state.program else None),
                handovers=[replace(handover, is_earlier=True) for handover in run_state.handovers],
                unwritten=run_state.unwritten,
                earlier=earlier,
            )
        case "queued":
            run_state.queued = True
        case "group":
            run_state.group = from_json(AttemptState, event)
        case "port" if run_state.group:
            run_state.group.port = event["port"]
        case "note" if event["text"] not in run_state.notes:
            run_state.notes.append(event["text"])
        case "divergence":
            run_state.divergence = Divergence(event["step"], event["level"])
        case "recovery":
            run_state.divergence = None
        case "device":
            run_state.device = event["type"]
        case "keeper":
            run_state.writer = from_json(ProcessId, event["process"])
        case "handover":
            run_state.handovers.append(from_json(Handover, event))
        case "handover-failed":
            run_state.unwritten = event["step"], event["why"]
        case "resumable":
            run_state.resumable, run_state.under_way, run_state.policy = True, True, event["policy"]
        case "resume":
            _resume(run_state, event["step"])
            run_state.resumes += [(event["step"], None)] if event["step"] else []
        case "check" if run_state.resumes:
            step, before = run_state.resumes[-1]  # Each rank checks its own steps, and the worst result counts.
            run_state.resumes[-1] = step, max(before, event["result"], key=_CHECKS.index)
        case "options":
            run_state.options = from_json(list[str], event["words"])
        case "restart":
            _restart(run_state, event["dropping"])
        case "diagnosis":
            _replace_stop(run_state, incident_in(event))
        case "join":
            run_state.processes.append(from_json(ProcessId, event["process"]))
        case "incident":
            _add_incident(run_state, incident := incident_in(event))
            if incident.action == "stopped":
                run_state.stopped_at = run_state.stopped_at or event["time"]
        case "release" if event["place"] == OWN_PLACE:
            run_state.group, run_state.trainings.trainers = None, {}
        case "not-saved":
            run_state.not_saved = event["why"]
        case "end":
            run_state.outcome, run_state.exit_code = event["outcome"], event["exit_code"]
            run_state.queued = False
    run_state.trainings.apply(event)
    return run_state


def _apply_to_rank(event: dict[str, Any], group: AttemptState) -> bool:
    """Update the state of the event's rank, and return whether the event concerns that rank alone."""
    rank = group.ranks[number := event["rank"]]
    match event["event"]:
        case "keeper":
            rank.writer = from_json(ProcessId, event["process"])
        case "echo":
            group.secondary_failures.append(incident_in(event))
        case "rank-end":
            rank.outcome, rank.exit_code = event["outcome"], event["exit_code"]
            rank.steps, rank.batch = event["steps"], event["batch"]
            if rank.outcome != "finished" and not event["aborted"] and number not in group.left_early:
                group.left_early.append(number)
        case other:
            rank.joined |= other == "join"
            return False
    return True


def _add_incident(run_state: RunState, incident: Incident) -> None:
    """Add an incident, unless another rank has just reported the same, as for a bug in the script itself."""
    recent = run_state.incidents[-run_state.group.size :] if run_state.group and not incident.samples_exact else []
    same = ("cause", "action", "step", "file", "line", "summary")
    if not any(all(getattr(other, name) == getattr(incident, name) for name in same) for other in recent):
        run_state.incidents.append(incident)


def _replace_stop(run_state: RunState, better: Incident) -> None:
    """Replace the last incident, or with several ranks that rank's last stop: another rank's may have come since."""
    own = [stop for stop in run_state.stops if run_state.group and stop.rank == better.rank]
    position = next((index for index, old in enumerate(run_state.incidents) if own and old is own[-1]), -1)
    run_state.incidents[position : position + 1 or None] = [better]


def _conclude(run_state: RunState, group: AttemptState) -> None:
    """Derive the run's outcome and root cause from the ends of its ranks, where no supervisor will record them."""
    live = run_state.live
    outcome = group.outcome if live else group.outcome_of_those_seen
    if outcome and not run_state.outcome and not (group.supervised and live):
        run_state.outcome = "failed" if run_state.stops else outcome
    if outcome or not live:
        _infer_root(run_state)


def _infer_root(run_state: RunState) -> None:
    """Add an incident for an attempt of several ranks that failed without any rank reporting a cause of its own."""
    if (group := run_state.group) is None or run_state.stops:
        return
    if run_state.trainings.has_followed and not run_state.trainings.trainers:  # Their trainings are kept elsewhere.
        return
    last = run_state.incidents[-1] if run_state.incidents else None
    failed_steps = [failure.step for failure in group.secondary_failures]
    stall = last if last and last.action == "warned" and last.cause in _STALLS and last.step in failed_steps else None
    if root := group.inferred_root(stall):
        run_state.incidents = [*(run_state.incidents[:-1] if stall else run_state.incidents), root]


def _resume(run_state: RunState, step: int) -> None:
    """Take over the history of the earlier starts that this one resumes."""
    while earlier := run_state.earlier:
        _mark_restarted(earlier, dropped=False)
        run_state.started, run_state.restarts = earlier.started, earlier.restarts + run_state.restarts
        run_state.incidents[:0], run_state.resumes[:0] = earlier.incidents, earlier.resumes
        run_state.dropped_batches |= earlier.dropped_batches
        run_state.divergence = run_state.divergence or earlier.divergence
        # On past those that were refused, or that ended before their first snapshot.
        run_state.earlier = None if earlier.resumable and earlier.device else earlier.earlier
    if run_state.divergence and step <= run_state.divergence.good_step:
        run_state.divergence = None
    # The steps after the checkpoint are about to be taken again, and would report their incidents twice.
    run_state.incidents = [incident for incident in run_state.incidents if not _will_recur(incident, step)]


def _mark_restarted(run_state: RunState, *, dropped: bool) -> None:
    """Change what had stopped the run to restarted, or to skipped if its batch was `dropped`."""
    for position, incident in enumerate(run_state.incidents):
        if incident.action == "stopped" and dropped:
            run_state.incidents[position] = replace(incident.with_details(_DROPPED), action="skipped", dropped=True)
        elif incident.action == "stopped":
            run_state.incidents[position] = replace(incident, action="restarted")


def _will_recur(incident: Incident, step: int) -> bool:
    by_the_gate = incident.action in ("skipped", "warned", "rolled-back") and not incident.dropped
    return by_the_gate and incident.step is not None and incident.step >= step


def _restart(run_state: RunState, dropping: int | None) -> None:
    _infer_root(run_state)
    run_state.group = None
    _mark_restarted(run_state, dropped=dropping is not None)
    if dropping is not None:
        run_state.dropped_batches.add(dropping)
    run_state.restarts += 1
    run_state.handovers = [replace(handover, is_earlier=True) for handover in run_state.handovers]
    run_state.outcome = run_state.exit_code = run_state.not_saved = None
    run_state.under_way = False
    run_state.trainings.trainers, run_state.trainings.asides = {}, []
    run_state.trainings.outcome = run_state.stopped_at = None
