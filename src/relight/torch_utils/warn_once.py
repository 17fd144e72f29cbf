"""Keeping relight's own faults from stopping the training."""

import torch

from relight.util.console import say
from relight.util.errors import RecordError, reason
from relight.util.gaps import note_gap
from relight.util.own_faults import is_for_script, own_line

_CIRCUMSTANCES = (OSError, RecordError, MemoryError, torch.OutOfMemoryError)


class WarnOnce:
    """A context that swallows an error, and says the first time that the feature named by `part` has failed."""

    def __init__(self, part: str) -> None:
        self._part = part
        self._said = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        return error is not None and self.swallows(error)

    def swallows(self, error: BaseException) -> bool:
        """Return whether the error is to be kept from the script, and report it if it is the first."""
        # A device fault that surfaces here is the script's: relight's call was only the next one.
        if not isinstance(error, Exception) or isinstance(error, torch.AcceleratorError) or is_for_script(error):
            return False
        if not self._said:
            self._said = True
            note_gap(self._part, why := f"{type(error).__name__}: {reason(error).rstrip('.')}")
            message = f"relight: {self._part} failed ({why})."
            if not isinstance(error, _CIRCUMSTANCES):
                message += f" That is relight's fault, not the script's ({own_line(error)})."
            say(f"{message} The run goes on without it.")
        return True
