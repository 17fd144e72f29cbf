"""Says in plain words why a job waits, and whether it can ever start."""

import re
from collections.abc import Sequence

from relight.jobs.backends.slurm.commands import SinfoRow, SqueueRow
from relight.jobs.request import Resources, duration_text
from relight.util.format import counted, format_bytes, listed

NEVER = "It can never start"
_AS_IT_IS = f"{NEVER} as it is:"
# Slurm's reason codes, as patterns. The first that matches is taken.
_REASONS = {
    r"None|": "Slurm has not looked at it yet.",
    r"Resources": "It is next in line, and waits for other jobs to free the nodes, GPUs or memory that it asked for.",
    r"Priority": "Other jobs with a higher priority are ahead of it.",
    r"BeginTime": "It may not start before a set time.",
    r"Dependency": "It waits for another job to end.",
    r"DependencyNeverSatisfied": f"{NEVER}: the job that it depends on has not ended as required.",
    r"JobHeldUser": "You have put it on hold. `scontrol release {id}` lets it go.",
    r"JobHeldAdmin": "An administrator has put it on hold.",
    r"JobHoldMaxRequeue": "It is on hold, because it was requeued as often as the site allows.",
    r".*requeued.held.*|.*requeued in held.*": "It is on hold after a requeue. `scontrol release {id}` lets it go.",
    r"PartitionTimeLimit": f"{_AS_IT_IS} it asks for more time than its partition allows.",
    r"PartitionNodeLimit": f"{_AS_IT_IS} its partition does not allow that many nodes, or does not have them up.",
    r"PartitionConfig|BadConstraints|MaxMemPerLimit": f"{_AS_IT_IS} no nodes of its partition fit what it asks for.",
    r"Partition(Down|Inactive)": "Its partition is closed for now.",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed": f"{_AS_IT_IS} its account or QOS is not valid in that partition.",
    r".*Reserved for maintenance.*": "It would run into maintenance. With a shorter --time it may start before that.",
    r"ReqNodeNotAvail.*|NodeDown|Nodes required for job are DOWN.*": (
        "Nodes that it needs are down, drained, or kept for a reservation or a partition of higher priority."
    ),
    r"Reservation": "It waits for its reservation to begin.",
    r"Licenses": "It waits for a licence.",
    r"Cleaning": "It was requeued, and its last start is still being cleared away.",
    r"Prolog": "Its nodes are being set up.",
    r"(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?": f"{_AS_IT_IS} it asks for more than your account or QOS allows one job.",
    r"QOSMin\w*": f"{_AS_IT_IS} it asks for less than its QOS requires.",
    r"(QOS|Assoc)Grp(?!\w*Run)\w*(Minutes\w*|Wall\w*)": "Your account has too little of its time left for it.",
    r"(QOS|Assoc|Max)\w*": "You or your account are at a limit on what may run at once, until other jobs end.",
}


def reason_in_words(job: SqueueRow) -> str:
    words = next((words for code, words in _REASONS.items() if re.fullmatch(code, job.reason)), "Slurm holds it back.")
    if job.restarts and job.reason in ("BeginTime", "None"):
        words = "It was requeued, and Slurm lets it start again after a pause."
    estimate = f" Slurm expects it to start at {job.start.replace('T', ' ')}." if job.start else ""
    return f"{words.format(id=job.id)}{estimate}{reason_code(job)}"


def reason_code(job: SqueueRow) -> str:
    """Return Slurm's own code for the wait, in brackets, to follow a sentence."""
    return "" if job.reason == "None" else f" ({job.reason})"


def in_partition(nodes: Sequence[SinfoRow], partition: str | None) -> list[SinfoRow]:
    return [node for node in nodes if (node.partition in partition.split(",") if partition else node.is_default)]


def why_impossible(request: Resources, nodes: Sequence[SinfoRow]) -> str | None:
    """Return why none of the request's partitions can serve it, or None if one can or that is unknown."""
    partitions = sorted({node.partition for node in nodes})
    named = list(dict.fromkeys(node.partition for node in in_partition(nodes, request.partition)))
    if not named:
        return f"there is no partition {request.partition}, only {listed(partitions)}" if request.partition else None
    misfits = {name: _misfit(request, name, in_partition(nodes, name)) for name in partitions}
    if not all(misfits[name] for name in named):
        return None
    fitting = [name for name in partitions if not misfits[name]]
    return f"{misfits[named[0]]}. It would fit partition {listed(fitting)}" if fitting else misfits[named[0]]


def _misfit(request: Resources, partition: str, nodes: Sequence[SinfoRow]) -> str | None:
    limit_s, max_nodes = nodes[0].time_limit_s, nodes[0].max_nodes
    if request.time_s and limit_s and request.time_s > limit_s:
        return (
            f"it asks for {duration_text(request.time_s)} of time, and partition {partition} allows "
            f"{duration_text(limit_s)}. Ask for that: a script with a relight.Run is requeued until it is done"
        )
    gpus, cores, memory_mib = request.gpus, request.cores or 0, request.memory_mib or 0
    asks = "it asks for {} on a node, and those of partition {} have at most {}"
    if gpus > (most := max(node.gpus for node in nodes)):
        return asks.format(counted(gpus, "GPU"), partition, most)
    if cores > (most := max(node.cores for node in nodes)):
        return asks.format(counted(cores, "core"), partition, most)
    if memory_mib > (most := max(node.memory_mib for node in nodes)):
        asked, offered = (format_bytes(mib << 20, largest_unit="GiB") for mib in (memory_mib, most))
        return asks.format(f"{asked} of memory", partition, offered)
    fitting = [node for node in nodes if node.gpus >= gpus and node.cores >= cores and node.memory_mib >= memory_mib]
    if request.nodes > len(fitting):
        that_fit = " of that size" if len(fitting) < len(nodes) else ""
        return f"it asks for {counted(request.nodes, 'node')}, and partition {partition} has {len(fitting)}{that_fit}"
    if max_nodes and request.nodes > max_nodes:
        return f"it asks for {counted(request.nodes, 'node')}, and partition {partition} allows a job {max_nodes}"
    return None
