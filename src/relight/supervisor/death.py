"""Explaining a trainer that died without a word of its own."""

import signal
from typing import Any

from relight.diagnose.causes import CAUSES
from relight.record.incident import Incident

CRASHES = {signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL}


def death_by_signal(number: int, steps: int | None, output: str, oom_killed: bool | None) -> Incident:
    name = _signal_name(number)
    if number == signal.SIGKILL and oom_killed:
        return _out_of_memory("the process", steps)
    if number not in CRASHES:
        incident = Incident(cause="killed", step=steps, summary=f"The process was ended by {name}.")
        if number == signal.SIGKILL and oom_killed is None:
            incident.advice = ["The kernel sends SIGKILL when memory runs out, and `dmesg` shows whether it did."]
        elif number == signal.SIGKILL:
            incident.details = ["It was not the kernel's OOM killer: the cgroup's count of its kills did not rise."]
        return incident
    # Imported here, so that a healthy run does not pay for it.
    from relight.diagnose.logs.explain import explain_text

    found = explain_text(output)
    if found.cause not in (None, "exception", "killed"):
        return Incident(
            cause=str(found.cause),
            certain=found.certain,
            step=steps,
            summary=f"The process crashed with {name}, after it printed:",
            details=[*(f"> {line}" for line in found.evidence), *found.notes],
            advice=found.advice,
        )
    return Incident(
        cause="killed",
        step=steps,
        summary=f"The process crashed with {name}. The reason is unknown.",
        advice=["Run again with PYTHONFAULTHANDLER=1 to see which Python line it was on."],
    )


def name_batch(incident: Incident, number: int, batch: dict[str, Any]) -> bool:
    """After a crash, add the samples of the batch in hand. Returns whether that batch is of the incident's step."""
    fits = number in CRASHES and incident.step is not None and batch.get("step") == incident.step
    if fits:
        keys = batch.get("keys")
        incident.samples = [keys] if isinstance(keys, int) else keys
        incident.samples_exact = False if incident.samples else None
    return fits


def worker_out_of_memory(incident: Incident) -> Incident | None:
    """For a run in which the OOM killer has struck: the trainer sees only that a worker was killed."""
    return (
        _out_of_memory("a DataLoader worker", incident.step) if "DataLoader worker (pid" in incident.summary else None
    )


def _out_of_memory(victim: str, steps: int | None) -> Incident:
    cause = CAUSES["host-out-of-memory"]
    summary = f"The kernel's OOM killer ended {victim}."
    return Incident(cause=cause.name, step=steps, summary=summary, advice=list(cause.advice))


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
