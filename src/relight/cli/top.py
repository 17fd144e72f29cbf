"""`relight top`."""

import contextlib
import shutil
import sys
import time

import click

from relight.cli.output import show
from relight.report.top import screen
from relight.util.nvml import read_nvml

_EVERY_S = 1.0
_DRIVER_TIMEOUT_S = 10.0
_OWN_SCREEN, _FORMER_SCREEN = "\x1b[?1049h\x1b[?25l", "\x1b[?25h\x1b[?1049l"
_HOME, _CLEAR_LINE, _CLEAR_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"


@click.command()
def top() -> None:
    """Show the GPUs, the memory and the live runs, until Ctrl-C.

    Each run has its step rate and the trend of its memory. When the output is piped, it is printed once.

    \b
    Example:
      relight top
    """
    gpus = read_nvml(_DRIVER_TIMEOUT_S, with_use=True)
    if not sys.stdout.isatty():
        show(screen(gpus))
        return
    with contextlib.ExitStack() as leaving, contextlib.suppress(KeyboardInterrupt):
        leaving.callback(click.echo, _FORMER_SCREEN, nl=False)
        click.echo(_OWN_SCREEN, nl=False)
        while True:
            _draw(screen(gpus))
            time.sleep(_EVERY_S)
            if gpus.failure != "no-answer":  # Each question to a driver that hangs would cost a thread.
                gpus = read_nvml(_DRIVER_TIMEOUT_S, with_use=True)


def _draw(text: str) -> None:
    width, height = shutil.get_terminal_size()
    width, height = width or 80, height or 24  # Python 3.10 passes on the zeros of a terminal with no size.
    lines = [line[: width - 1] + _CLEAR_LINE for line in text.splitlines()[:height]]
    show(_HOME + "\n".join(lines) + _CLEAR_BELOW, nl=False)
