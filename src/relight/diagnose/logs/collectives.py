"""What the ranks were waiting in when NCCL's watchdog timed them out."""

import re
from collections import defaultdict
from typing import NamedTuple

from relight.diagnose.logs.log import Log

_WORK = r"Rank (\d{1,6})\] Watchdog caught [^(]{0,60}\(SeqNum=(\d{1,12}), OpType=(\w+)(?:, NumelIn=(\d+))?"
_SAME_SIZE_EVERYWHERE = ("ALLREDUCE", "BROADCAST")


class CollectiveWait(NamedTuple):
    """The collective that one rank was in when it timed out."""

    line_index: int
    rank: int
    sequence: int
    call: str


def disagreeing_waits(log: Log) -> list[CollectiveWait]:
    """Return one wait for each of the different calls that share a sequence number, or none if the ranks agree."""
    calls: dict[int, dict[str, CollectiveWait]] = defaultdict(dict)
    seen = set()
    for index, line in enumerate(log.lines):
        if (work := re.search(_WORK, line.text)) and work[1] not in seen:
            rank, sequence, op, size = work.groups()
            seen.add(rank)
            call = f"{op} of {size} elements" if size and op in _SAME_SIZE_EVERYWHERE else op
            if op not in ("SEND", "RECV", "COALESCED"):
                calls[int(sequence)].setdefault(call, CollectiveWait(index, int(rank), int(sequence), call))
    return next((list(waits.values()) for waits in calls.values() if len(waits) > 1), [])
