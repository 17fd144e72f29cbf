import gzip
import json
import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from relight.cli.main import main
from support.logs import INDEX_ASSERT, MESSAGES, OUT_OF_MEMORY, PROGRESS, on_rank, traceback, watchdog


def explain(*arguments, stdin=None):
    return CliRunner().invoke(main, ["explain", *map(str, arguments)], input=stdin)


def notebook(*outputs):
    cell = {"cell_type": "code", "source": ["print('CUDA out of memory')"], "outputs": list(outputs)}
    return json.dumps({"cells": [{"cell_type": "markdown", "source": OUT_OF_MEMORY}, cell], "nbformat": 4})


def test_an_error_that_a_notebook_shows_only_as_html_is_found(tmp_path):
    html = ["<style>.NaN {}</style><pre><span>torch.</span>", f"{OUT_OF_MEMORY.removeprefix('torch.')}&nbsp;</pre>"]
    data = {"text/html": html, "text/plain": ["<IPython.core.display.HTML object>"]}
    (path := tmp_path / "train.ipynb").write_text(notebook({"output_type": "display_data", "data": data}))
    assert explain(path).output.startswith("relight: GPU out of memory")


def test_the_message(tmp_path):
    log = tmp_path / "train.log"
    log.write_text(PROGRESS + on_rank(1, traceback(OUT_OF_MEMORY)) + watchdog(0))
    result = explain(log)
    assert result.exit_code == 0
    assert result.output.splitlines()[:7] == [
        "relight: GPU out of memory on rank 1 (line 13 of the log)",
        f"  > [rank1]: {OUT_OF_MEMORY}",
        "  train.py:22   loss = model(batch)",
        "  Likely consequences in the log: a collective timed out.",
        "",
        "Next:",
        "  1. Use a smaller batch, and accumulate gradients to keep the same effective size.",
    ]


@pytest.mark.parametrize(
    ("log", "start"),
    [
        (PROGRESS, "relight: no failure found\n"),
        ("", "relight: no failure found\n  The log is empty.\n"),
        ("Killed", "relight: probably host out of memory"),
        (traceback("KeyError: 3"), "relight: unknown error (line 8 of the log)\n  > KeyError: 3\n"),
        ("ChildFailedError:", "relight: something failed, and the cause is unknown"),
    ],
)
def test_headlines(log, start):
    assert explain("-", stdin=log).output.startswith(start)


def test_json_from_a_pipe():
    assert json.loads(explain("--json", stdin=PROGRESS).output) == {
        "cause": None,
        "certain": False,
        "evidence": [],
        "advice": [],
    }


def test_only_a_notebooks_outputs_count():
    error = {"output_type": "error", "ename": "IndexError", "evalue": "index out of range in self", "traceback": []}
    printed = {"output_type": "stream", "text": PROGRESS.splitlines(keepends=True)}
    assert explain(stdin=notebook(printed)).output == "relight: no failure found\n"
    assert explain(stdin=notebook(printed, error)).output.startswith("relight: index out of range\n")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (None, "No such file or directory"),
        (gzip.compress(PROGRESS.encode(), mtime=0)[:-20], "damaged compressed file"),
        pytest.param(b'time,message\n1,"' + b"text\n" * 300_000, "damaged CSV", id="an open quote"),
        (b"PK\x03\x04" + bytes(99), "a checkpoint"),
        (bytes(4096), "is binary"),
        (notebook().encode()[:-9], "damaged notebook"),
        (b'{"cells": [3]}', "not a notebook of format 4"),
    ],
)
def test_bad_input_is_named_and_exits_2(tmp_path, content, complaint):
    path = tmp_path / "input"
    if content is not None:
        path.write_bytes(content)
    result = explain(path)
    assert result.exit_code == 2
    assert str(path) in result.output
    assert complaint in result.output


def test_a_folder_is_refused(tmp_path):
    result = explain(tmp_path)
    assert result.exit_code == 2
    assert "is a folder" in result.output


def test_it_needs_neither_torch_nor_posix_nor_a_unicode_terminal():
    program = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(['torch', 'fcntl', 'termios']))\n"
        "from relight.cli.main import main\n"
        "main(['explain', '-'])"
    )
    log = f"{INDEX_ASSERT} 训练\n{traceback(MESSAGES['device-assert'])}".encode()
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}
    done = subprocess.run([sys.executable, "-c", program], input=log, capture_output=True, env=environment)
    assert done.stderr == b""
    assert done.stdout.startswith(b"relight: index out of range")
