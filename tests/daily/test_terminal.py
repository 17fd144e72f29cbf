"""Colour, the progress bar and the shell's completion."""

import os
import sys
import threading
from contextlib import suppress

import pytest

from relight.util.progress import ProgressLine, polled_progress
from support.commands import RELIGHT


def on_terminal(project, *arguments, **variables):
    screen, terminal = os.openpty()
    environment = {"TERM": "xterm", "NO_COLOR": "", **variables}
    process = project.start([*RELIGHT, *arguments], env=environment, stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while data := os.read(screen, 4096):
            shown += data
    process.wait()
    os.close(screen)
    return shown.decode()


def test_only_a_terminal_gets_colour_and_only_if_it_is_wanted(project):
    assert "\x1b[1mrelight:\x1b[0m" in on_terminal(project, "run", "sh", "-c", "echo Killed >&2; exit 1")
    assert "\x1b[31mfailed\x1b[0m" in on_terminal(project, "runs")
    for variables in ({"NO_COLOR": "1"}, {"TERM": "dumb"}):
        assert "\x1b" not in on_terminal(project, "runs", **variables) + on_terminal(
            project, "replay", "x", **variables
        )
    assert "\x1b" not in on_terminal(project, "runs", "--json") + project.relight("runs", env={"TERM": "xterm"}).stdout


@pytest.mark.parametrize("is_terminal", [True, False])
def test_the_bar_is_drawn_on_a_terminal_and_wiped_at_the_end(capsys, monkeypatch, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    monkeypatch.setenv("COLUMNS", "40")
    with ProgressLine() as progress:
        progress("a long name of a file", 0.25)
    assert capsys.readouterr().err == "\r\x1b[K[#####---------------]  25% e of a file\r\x1b[K" * is_terminal


def test_work_that_reports_nothing_is_polled(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    asked = threading.Event()
    with polled_progress("reading", lambda: asked.set() or 0.5):
        asked.wait()
    assert "50% reading" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "offered"),
    [("ru", "run runs"), ("run --on-bad-batch s", "stop skip"), ("job submit --pin", "--pin-code")],
)
def test_bash_completes_as_the_manual_says(project, words, offered):
    project.write("[tool.relight.run\n", "pyproject.toml")
    script = f"""
        eval "$(_RELIGHT_COMPLETE=bash_source relight)"
        COMP_WORDS=(relight {words}); COMP_CWORD={len(words.split())}
        _relight_completion relight; echo "${{COMPREPLY[@]}}"
    """
    path = os.pathsep.join([os.path.dirname(RELIGHT[0]), os.environ["PATH"]])
    assert project.call(["bash", "-c", script], env={"PATH": path}).stdout.strip() == offered
