"""Telling the root cause from what follows from it."""

import re
from collections.abc import Sequence

from relight.diagnose.logs.findings import LogFinding
from relight.diagnose.logs.lines import timestamp
from relight.diagnose.logs.log import Log
from relight.incidents.causes.catalogue import CAUSES
from relight.incidents.causes.schema import Confidence

_ABOUT_THE_GPU = r"(?i)cuda|gpu|device|nccl|nvml|half|fp16|bf16|triton|accelerator"
_LAUNCHER_RANK = r"failed \(exitcode: *-?\d+\) local_rank: (\d{1,6})|\b[Pp]rocess (\d{1,6}) terminated with"


def root_of(findings: Sequence[LogFinding], log: Log) -> LogFinding:
    """Return the strongest finding that no other explains; among equals, the earliest."""
    firm = [finding for finding in findings if finding.confidence is not Confidence.WEAK]
    shown = {finding.cause.name for finding in firm if finding.pattern and not finding.outlived}
    root = _first([finding for finding in findings if shown.isdisjoint(finding.cause.follows)] or findings, log)
    # Any exception still outweighs the ranks that waited for it, and a warning about something else.
    errors = [finding for finding in firm if finding.raised and not finding.cause.secondary]
    errors = [finding for finding in errors if shown.isdisjoint(finding.cause.follows)]
    if root.cause.from_peer and not (root.raised and root.raised.superseded):
        waiting = {log.lines[finding.index].rank for finding in findings if finding.cause.bystander} - {None}
        errors = [finding for finding in errors if log.lines[finding.index].rank not in waiting]
    elif root.warning and not root.cause.secondary and not root.cause.asynchronous:
        errors = [finding for finding in errors if not re.search(_ABOUT_THE_GPU, _traceback_end(finding, log))]
    else:
        return root
    return _first(errors or [root], log)


def rank_at_fault(root: LogFinding, log: Log) -> int | None:
    """Return the rank that failed, if the log tells."""
    if root.cause.bystander:
        return None
    if log.lines[root.index].rank is not None:
        return log.lines[root.index].rank
    # A launcher names the rank on the line itself, above a traceback that it passes on, or in its summary.
    for line in reversed(log.around(root.index, 0 if root.raised is None else 2 * len(root.raised.frames) + 3, 0)):
        if match := re.search(_LAUNCHER_RANK, line.text):
            return int(match[1] or match[2])
    summary = " ".join(line.text for line in log.around(root.index, 4, 0))
    ranks = re.findall(r"\brank +: (\d{1,6}) \(local_rank", summary)
    return int(ranks[-1]) if ranks else None


def _first(findings: Sequence[LogFinding], log: Log) -> LogFinding:
    """Return the earliest finding of the best priority. Within one message, the catalogue's order decides."""
    best = min(map(_priority, findings))
    equals = [finding for finding in findings if _priority(finding) == best]
    # The output of several ranks may have been put together file by file, so timestamps outrank the order.
    times = {finding.index: timestamp(log.lines[finding.index]) or "" for finding in equals}
    if len({log.lines[index].rank for index in times}) == 1 or len(set(map(len, times.values()))) > 1:
        times = {}
    rows = list(CAUSES)
    return min(equals, key=lambda found: (times.get(found.index, ""), found.message, rows.index(found.cause.name)))


def _priority(finding: LogFinding) -> int:
    """Return 0 for the findings that weigh most, and 3 for those that weigh least."""
    if finding.confidence is Confidence.WEAK:
        return 3
    if finding.outlived:
        return 2
    decisive = finding.confidence is Confidence.SURE and not finding.cause.secondary and not finding.warning
    return 0 if decisive else 1


def _traceback_end(finding: LogFinding, log: Log) -> str:
    reach = 2 if finding.raised and finding.raised.frames else 0
    return " ".join(line.body for line in log.around(finding.index, reach, 0))
