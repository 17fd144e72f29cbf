"""Changing relight's private settings, in ways that fail once a name is gone. A plain assignment would do nothing."""

import functools
import pkgutil
from pathlib import Path

import relight


def assign(owner, name, value):
    """Set an attribute that exists already. `owner` is an object, or a module's dotted name."""
    owner = pkgutil.resolve_name(owner) if isinstance(owner, str) else owner
    assert hasattr(owner, name), f"{owner!r} no longer has {name}"
    setattr(owner, name, value)


def snapshot_at_every_step():
    """Do for a script under plain python what `relight run --snapshot-every 1` does."""
    assign("relight.runtime.schedule", "_SHARE_OF_TIME", 1e9)


def saving_every(seconds):
    """Return the environment variables that make a run write its snapshots to disk that often."""
    name = "_RELIGHT_SAVE_EVERY_S"
    assert f'"{name}"' in _source(), f"relight no longer reads {name}"
    return {name: str(seconds)}


@functools.cache
def _source():
    return "".join(file.read_text() for file in Path(relight.__file__).parent.rglob("*.py"))
