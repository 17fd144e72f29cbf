"""Explaining a stall from where each rank stands: which rank is at fault, and the likely reason."""

import linecache
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace

from relight.incidents.incident import Incident
from relight.record.events.ranks import UNEVEN_ADVICE
from relight.record.heartbeat import Heartbeat, StackSample
from relight.util.format import counted, listed, samples_named

_MAX_GROUPS_NAMED = 6
_SKIPPED_ADVICE = (
    "Let every rank skip the same batches. `relight run --on-bad-batch skip` does that for bad indices and NaN; for a "
    "condition of your own, all_reduce a flag first, or multiply the loss by 0."
)
_BRANCH_ADVICE = "Look for a collective under `if rank == 0`. A forward pass of a DDP or FSDP model is one too."
_LOADER_ADVICE = (
    "Look at what that line waits for. A read from a network file system or a server may never return: give it a "
    "timeout, or leave the sample out."
)
_FORK_ADVICE = (
    "A forked worker inherits the locks that other threads held, but not those threads or their pools: make locks, "
    'pools and connections inside the worker, or pass multiprocessing_context="spawn". num_workers=0 tells whether '
    "that is the cause."
)
_COUNT_ADVICE = (
    "Let every rank call the same collectives in the same order. Look for a loop or a branch that depends on the data, "
    "such as one over the keys of a dict of metrics or the classes seen: reduce a fixed set, with zeros for the rest."
)
_NETWORK_ADVICE = (
    "Compare the sizes and dtypes that the ranks pass (TORCH_DISTRIBUTED_DEBUG=DETAIL does), then check the network "
    "between them (NCCL_DEBUG=INFO)."
)
_ADVICE_BY_STATE = {
    "stopped": "Find what stopped it: a debugger, Ctrl-Z, or a batch system that suspends jobs.",
    "lost": "Its machine has gone down, or can no longer reach the run folder.",
}
_STATE_PHRASES = {  # for one rank, and for several
    "stopped": ("is stopped by a signal such as SIGSTOP", "are stopped by a signal such as SIGSTOP"),
    "finished": ("has ended its script", "have ended their script"),
    "dead": ("is dead", "are dead"),
    "lost": ("gives no sign of life", "give no sign of life"),
}


def explain_stall(heartbeats: Sequence[Heartbeat], quiet_s: float) -> Incident:
    """Return the incident of a stall. `heartbeats` has one for each rank, in order."""
    waiting = [heartbeat for heartbeat in heartbeats if heartbeat.sample.collective]
    outside = [heartbeat for heartbeat in heartbeats if not heartbeat.sample.collective]
    groups = _grouped(waiting + outside, lambda heartbeat: (*_location(heartbeat).values(), heartbeat.state))
    culprit = _blamed_outsider(outside) if outside else _outvoted(groups)
    uneven = bool(outside) and all(heartbeat.state == "finished" for heartbeat in outside)
    mismatch = uneven or (not outside and len(groups) > 1)
    shown = (culprit if culprit and culprit.sample.file else groups[0][0]).sample
    clauses = [_describe(group, alone=len(heartbeats) == 1, first=group is groups[0]) for group in groups]
    incident = Incident(
        cause="collective-mismatch" if mismatch else "hang",
        step=heartbeats[0].steps,
        phase="data" if culprit and culprit.sample.doing == "loader" else None,
        rank=culprit.rank if culprit else None,
        ranks=[{"rank": heartbeat.rank, **_location(heartbeat)} for heartbeat in heartbeats],
        summary=f"No progress for {quiet_s:.0f} s: {'; '.join(clauses[:_MAX_GROUPS_NAMED])}.",
    )
    incident = _at(incident, shown.file, shown.line)
    if mismatch:
        return _explain_mismatch(incident, heartbeats, uneven=uneven)
    if culprit:
        return _explain_culprit(incident, culprit)
    return incident if outside else incident.with_advice(_NETWORK_ADVICE)


def _location(heartbeat: Heartbeat) -> dict[str, object]:
    return {"collective": heartbeat.sample.collective, "file": heartbeat.sample.file, "line": heartbeat.sample.line}


def _grouped(heartbeats: Iterable[Heartbeat], key: Callable[[Heartbeat], Hashable]) -> list[list[Heartbeat]]:
    groups = defaultdict(list)
    for heartbeat in heartbeats:
        groups[key(heartbeat)].append(heartbeat)
    return list(groups.values())


def _blamed_outsider(outside: list[Heartbeat]) -> Heartbeat | None:
    """Return the rank to blame among those outside every collective. A rank that cannot run explains the others."""
    suspects = [heartbeat for heartbeat in outside if heartbeat.state in ("stopped", "dead", "lost")]
    suspects = suspects or [heartbeat for heartbeat in outside if heartbeat.state == "running"] or outside
    return suspects[0] if len(suspects) == 1 else None


def _outvoted(by_line: list[list[Heartbeat]]) -> Heartbeat | None:
    """Return the only rank that waits at another line than the rest, or else in another kind of collective."""
    by_kind = _grouped((rank for group in by_line for rank in group), lambda rank: rank.sample.collective)
    for groups in (sorted(by_line, key=len), sorted(by_kind, key=len)):
        if len(groups) == 2 and len(groups[0]) == 1 < len(groups[1]):
            return groups[0][0]
    return None


def _describe(group: list[Heartbeat], *, alone: bool, first: bool) -> str:
    """Return a clause that says where these ranks are, such as "ranks 0 and 2 wait in all_reduce at train.py:14"."""
    heartbeat, sample, several = group[0], group[0].sample, len(group) > 1
    who = "the script" if alone else f"{'ranks' if several else 'rank'} {listed([member.rank for member in group])}"
    if heartbeat.state in _STATE_PHRASES:
        return f"{who} {_STATE_PHRASES[heartbeat.state][several]}"
    verb, at = "are" if several else "is", f" at {sample.file}:{sample.line}" if sample.file else ""
    if sample.collective:
        return f"{who} {('wait' if several else 'waits') if first else verb} in {sample.collective}{at}"
    if sample.doing == "loader":
        return f"{who} {verb} stuck in {'their' if several else 'its'} loader{at}"
    if heartbeat.sight is None:
        return f"{who} {verb} stuck in a call that holds Python's lock"
    return f"{who} {verb} stuck{at}" if alone else f"{who} {verb} outside every collective{at}"


def _explain_mismatch(incident: Incident, heartbeats: Sequence[Heartbeat], *, uneven: bool) -> Incident:
    by_steps = defaultdict(list)
    for heartbeat in heartbeats:
        by_steps[heartbeat.steps or 0].append(heartbeat.rank)
    if len(by_steps) > 1:
        taken = [f"{counted(steps, 'step')} on rank {listed(ranks)}" for steps, ranks in sorted(by_steps.items())]
        incident = incident.with_details(f"Taken so far: {'; '.join(taken[:_MAX_GROUPS_NAMED])}.")
    if len(by_steps) == 1 and not any(heartbeat.sample.in_step for heartbeat in heartbeats):
        guess = "All have taken as many steps, so probably the number of collectives that the script calls differs."
        return incident.with_details(guess).with_advice(_COUNT_ADVICE, _BRANCH_ADVICE, UNEVEN_ADVICE)
    if uneven:
        return incident.with_details("The ranks probably have different numbers of batches.").with_advice(UNEVEN_ADVICE)
    guess = "Probably one rank skipped a batch, or its shard of the data is shorter, and it left the loop first."
    return incident.with_details(guess).with_advice(_SKIPPED_ADVICE, UNEVEN_ADVICE, _BRANCH_ADVICE)


def _explain_culprit(incident: Incident, culprit: Heartbeat) -> Incident:
    if last := culprit.sample.last_collective:
        number = f", number {culprit.sample.collectives} of its group" if culprit.sample.collectives else ""
        incident = incident.with_details(f"The last collective of rank {culprit.rank} was {last}{number}.")
    if culprit.sample.doing == "loader":
        return _explain_loader(incident, culprit.sample)
    advice = _ADVICE_BY_STATE.get(culprit.state)
    return incident.with_advice(advice) if advice else incident


def _explain_loader(incident: Incident, sample: StackSample) -> Incident:
    if sample.worker_file and sample.worker_line:
        incident = _at(incident, sample.worker_file, sample.worker_line)
    return explain_wait(incident, sample.samples, sample.worker, has_line=bool(sample.worker_file))


def explain_wait(incident: Incident, samples: list[int] | None, worker: int | None, *, has_line: bool) -> Incident:
    """Add what is known of a loader that gives no batch. If it `has_line`, the incident is at the worker's line."""
    loading = ""
    if samples:
        incident = replace(incident, samples=samples, samples_exact=len(samples) == 1)
        loading = f"{'loading' if len(samples) == 1 else 'at work on'} {samples_named(samples)}"
    if worker is None:
        return incident.with_details(*[f"It is {loading}."] * bool(loading)).with_advice(_LOADER_ADVICE)
    where = ", ".join(filter(None, ["at that line" * has_line, loading]))
    waits = f"It waits for worker {worker}{f', which is {where}' if where else ''}."
    return incident.with_details(waits).with_advice(_FORK_ADVICE, _LOADER_ADVICE)


def _at(incident: Incident, file: str | None, line: int | None) -> Incident:
    source = linecache.getline(file, line).strip() if file and line else None
    return replace(incident, file=file, line=line, source=source or None)
