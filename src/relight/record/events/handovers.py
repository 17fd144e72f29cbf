"""What the event log says of checkpoint writers that lend a dead trainer's slots to the next one."""

import os
from contextlib import suppress
from dataclasses import dataclass

from relight.util.process import ProcessId

WRITING_MARK = "relight-writing"


@dataclass(frozen=True, kw_only=True)
class Handover:
    """A checkpoint writer's offer of its slots, which holds for as long as it lives. The fields are the event's."""

    process: ProcessId
    descriptors: list[int]
    mark: int  # a descriptor that it closes once it has done writing. An event might not fit on the disk.
    size: int  # the number of ranks
    rank: int = 0
    is_earlier: bool = False  # whether the training has been started again since

    @property
    def is_writing(self) -> bool:
        with suppress(OSError):
            return self.process.runs_here() and WRITING_MARK in os.readlink(f"/proc/{self.process.pid}/fd/{self.mark}")
        return False
