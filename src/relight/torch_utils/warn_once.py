"""Keeping relight's own faults from stopping the training."""

import torch

from relight.util.console import say
from relight.util.errors import reason


class WarnOnce:
    """A context that swallows an error, and says the first time that the feature named by `part` has failed."""

    def __init__(self, part: str) -> None:
        self._part = part
        self._said = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        # A device fault that surfaces here is the script's: relight's call was only the next one.
        if not isinstance(error, Exception) or isinstance(error, torch.AcceleratorError):
            return False
        if not self._said:
            self._said = True
            say(f"relight: {self._part} failed ({type(error).__name__}: {reason(error)}). The run goes on without it.")
        return True
