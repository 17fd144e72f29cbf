"""Asking the accelerator's devices how they are, without starting one that the script does not use."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from relight.torch_utils import cuda


def started_devices() -> list[torch.device]:
    """Return the devices that this process has used. Each costs hundreds of MB, on a card that may be another's."""
    if (accelerator := torch.accelerator.current_accelerator()) is None:
        return []
    backend = torch.get_device_module(accelerator)
    if not getattr(backend, "is_initialized", backend.is_available)():
        return []
    if accelerator.type != "cuda":
        return [torch.device(accelerator.type, torch.accelerator.current_device_index())]
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count()) if cuda.has_context(index)]


def backend_of(device: torch.device) -> Any:
    """Return the module with the device's streams and events, such as `torch.cuda`.

    The general `torch.Event` starts whichever device is current, each time that it is recorded, waited for or freed.
    """
    return torch.get_device_module(device.type)


def join(stream: torch.Stream) -> None:
    """Make the current stream of that stream's device wait for it."""
    if stream != (current := torch.accelerator.current_stream(stream.device_index)):
        with torch.accelerator.device_index(stream.device_index):
            current.wait_stream(stream)


@contextmanager
def on_stream(stream: torch.Stream) -> Iterator[None]:
    """Make the stream current. `with stream` alone would start the device that was current before, as it ends."""
    with torch.accelerator.device_index(stream.device_index), stream:
        yield


def device_fault(*, wait: bool = False) -> RuntimeError | None:
    """Return the error that every call now raises, if a device is lost. With `wait`, its queued work counts too.

    An exception does not tell: not every AcceleratorError lasts, and a lasting fault may first show in cuBLAS.
    """
    try:
        for device in [] if cuda.is_capturing() else started_devices():  # A capture would refuse the question.
            with torch.accelerator.device_index(device.index):
                torch.accelerator.synchronize() if wait else torch.accelerator.current_stream().query()
    except RuntimeError as error:
        return error
    return None
