"""What the event log says of checkpoint writers that lend a dead trainer's slots to the next one."""

from dataclasses import dataclass

from relight.util.process import ProcessId


@dataclass(kw_only=True)
class Handover:
    """A checkpoint writer's offer of its slots, which holds for as long as it lives. The fields are the event's."""

    process: ProcessId
    descriptors: list[int]
    size: int  # the number of ranks
    rank: int = 0
    is_written: bool = False  # whether it has finished its own writing
    is_earlier: bool = False  # whether the training has been started again since
