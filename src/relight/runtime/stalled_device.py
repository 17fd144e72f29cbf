"""Reading a rank's weights from a GPU that waits for other ranks.

NCCL's collectives wait on the device. Whatever is queued behind one that another rank never joins does not run, and a
copy of the weights would be. But a fresh stream is not held up, and the weights are whole if the last update has run.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

import torch
from torch.optim import Optimizer

from relight.loop.listener import LoopListener
from relight.torch_utils.devices import backend_of, on_stream, started_devices
from relight.torch_utils.distributed import world_size

_PATIENCE_S = 2.0
_POLL_S = 0.01


@dataclass(frozen=True)
class Stall:
    """A device has not finished the script's work, and may never."""

    in_update: bool  # so that the weights may be half written


class StalledDevice(LoopListener):
    """Marks the end of each update in a rank's stream, so that a rescue can tell whether the weights are whole."""

    def __init__(self) -> None:
        self._marks: dict[torch.device, tuple[torch.Stream, torch.Event]] = {}

    def on_update(self, optimizer: Optimizer) -> None:
        if world_size() > 1:
            for device in list(self._marks) or started_devices():
                stream = backend_of(device).current_stream(device)
                self._marks[device] = stream, stream.record_event()

    @contextmanager
    def bypassed(self) -> Iterator[Stall | None]:
        """Run the block on fresh streams, once the script's own are idle or have been waited for long enough."""
        stall = None
        with ExitStack() as stack:
            with suppress(torch.AcceleratorError):  # A lost device holds nothing up.
                stall = self._wait()
                for device in self._marks:
                    stack.enter_context(on_stream(torch.Stream(device)))
            yield stall

    def _wait(self) -> Stall | None:
        deadline, marks = time.monotonic() + _PATIENCE_S, list(self._marks.values())
        while not all(stream.query() for stream, _ in marks):
            if time.monotonic() > deadline:
                return Stall(in_update=not all(done.query() for _, done in marks))
            time.sleep(_POLL_S)
        return None
