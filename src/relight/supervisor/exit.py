"""Working out how a trainer ended, and explaining a death that the process could not report itself.

The log reader is imported only after a failure, so that a healthy run does not pay for it.
"""

import signal
from dataclasses import replace
from typing import Any

from relight.incidents.causes.catalogue import CAUSES
from relight.incidents.incident import Incident, Outcome
from relight.record.events.reader import RunState
from relight.record.shm import SharedMemory
from relight.supervisor.exit_status import ExitStatus
from relight.util.signals import ORDERS_TO_STOP, REQUESTS_TO_STOP

CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}


def classify_exit(exit_code: int, recorded: Outcome | None) -> Outcome:
    """Return a process's outcome from its exit code (or minus the signal), and from what it has recorded itself."""
    if recorded in ("interrupted", "failed"):
        return recorded
    if -exit_code in REQUESTS_TO_STOP:
        return "interrupted"
    return "finished" if exit_code == 0 else "failed"


def outcome_of_silent_exit(run_state: RunState, memory: SharedMemory) -> Outcome:
    """Return the outcome of a trainer that has exited with code 0 and recorded no end, as through `os._exit`."""
    return "interrupted" if memory.signals() & set(ORDERS_TO_STOP) else "failed" if run_state.stops else "finished"


def explain_death(status: ExitStatus, steps: int | None, batch: dict[str, Any]) -> Incident:
    """Return the incident of a trainer that a signal has ended. After a crash it names the samples of `batch`."""
    number = -status.exit_code
    name = _SIGNAL_NAMES.get(number, f"signal {number}")
    if number == signal.SIGKILL and status.oom_killed:
        return _out_of_memory("the process", steps)
    if number in CRASHES:
        keys = batch.get("keys") if steps is not None and batch.get("step") == steps else None
        samples = [keys] if isinstance(keys, int) else keys
        crash = _crash(name, status.tail())
        return replace(crash, step=steps, samples=samples, samples_exact=False if samples else None)
    incident = Incident(cause="killed", step=steps, summary=f"The process was ended by {name}.")
    if number != signal.SIGKILL:
        return incident
    if status.oom_killed is None:
        return incident.with_advice("The kernel sends SIGKILL when memory runs out, and `dmesg` shows whether it did.")
    return incident.with_details("It was not the kernel's OOM killer: the cgroup's count of its kills did not rise.")


def explain_dead_worker(status: ExitStatus, stop: Incident) -> Incident | None:
    """Return a better incident than `stop` if the OOM killer has struck. The trainer sees only that a worker died."""
    if status.oom_killed and stop.worker_died:
        return replace(_out_of_memory("a DataLoader worker", stop.step), rank=stop.rank)
    return None


def explain_failed_launch(status: ExitStatus, steps: int | None, program: str = "torchrun") -> Incident:
    """Return the incident of a command that has failed although no process under it reported a failure."""
    from relight.diagnose.logs.explain import explain_text

    found = explain_text(status.tail())
    how = f"signal {-status.exit_code}" if status.exit_code < 0 else f"exit code {status.exit_code}"
    quoted = [f"> {line}" for line in found.evidence]
    incident = Incident(cause="killed", step=steps, rank=None, summary=f"{program} ended with {how}.", details=quoted)
    return replace(incident, cause=found.cause, certain=found.certain, advice=found.advice) if found.cause else incident


def _crash(signal_name: str, output: str) -> Incident:
    """Return the incident of a crash, with the cause that the process's last output shows, if it shows one."""
    from relight.diagnose.logs.explain import explain_text

    found, crashed = explain_text(output), f"The process crashed with {signal_name}"
    if found.cause is None or found.cause in ("exception", "killed"):
        advice = ["Run again with PYTHONFAULTHANDLER=1 to see which Python line it was on."]
        return Incident(cause="killed", summary=f"{crashed}. The reason is unknown.", advice=advice)
    summary, details = f"{crashed}, after it printed:", [*(f"> {line}" for line in found.evidence), *found.notes]
    return Incident(cause=found.cause, certain=found.certain, summary=summary, details=details, advice=found.advice)


def _out_of_memory(victim: str, steps: int | None) -> Incident:
    cause, summary = CAUSES["host-out-of-memory"], f"The kernel's OOM killer ended {victim}."
    return Incident(cause=cause.name, step=steps, summary=summary, advice=list(cause.advice))
