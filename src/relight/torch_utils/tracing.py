"""Tracing single frames."""

from relight.torch_utils.compat import dynamo_skip


@dynamo_skip
def ignore_frames(*_: object) -> None:
    """Trace no new frame. While this is a thread's trace function, Python calls the `f_trace` of its frames."""
