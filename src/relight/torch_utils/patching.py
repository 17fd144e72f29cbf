"""Installing a patch once torch has been imported."""

from contextlib import ExitStack

from relight.torch_utils.compat import dynamo_skip
from relight.util.patches import Function, Patch


def wrap(undo: ExitStack, patch: Patch, around: Function) -> None:
    """Install a row of the table of patches, with a wrapper that `torch.compile` does not trace."""
    patch.install(undo, around, dynamo_skip)
