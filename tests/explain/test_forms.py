"""A traceback is read in every form that a collector, a logger or a compressor gives it."""

import bz2
import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tracemalloc

import pytest
from xopen import xopen

from relight.diagnose.logs.explain import explain_stream, explain_text
from relight.diagnose.logs.tracebacks import Frame
from support.logs import ASSERT, OUT_OF_MEMORY, PROGRESS, traceback

LOG = PROGRESS + traceback("KeyError: 'labels'")


def each(form):
    return lambda text: "".join(form(line, number) + "\n" for number, line in enumerate(text.splitlines(), start=7))


def docker(line, number=0):
    record = json.dumps({"log": line + "\n", "stream": "stderr", "time": f"2026-03-01T10:00:00.{number}Z"})
    return record.replace("<", "\\u003c").replace(">", "\\u003e").replace("&", "\\u0026")


def table(header, messages, delimiter=","):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *((17, message, "pod-1") for message in messages)])
    return out.getvalue()


BY_LINE = {
    "CRI": each(lambda line, number: f"2026-03-01T10:00:00.{number}Z stderr F {line}"),
    "journald": each(lambda line, _: f"Mar 01 10:00:00 gpu01 python[42]: {line}"),
    "journald, ISO": each(lambda line, _: f"2026-03-01T10:00:00+0000 gpu01 python3.11[42]: {line}"),
    "Airflow": each(lambda line, _: f"[2026-03-01, 10:00:00 UTC] {{pod_manager.py:93}} INFO - [base] {line}"),
    "Compose": each(lambda line, _: f"trainer  | {line}"),
    "Docker": each(docker),
    "JSON inside Docker's": each(lambda line, _: docker(json.dumps({"level": "error", "msg": line}))),
    "JSON behind CRI": each(lambda line, _: f"2026-03-01T10:00:00Z stdout F {json.dumps({'message': line})}"),
    "JSON with metadata first": each(lambda line, _: json.dumps({"metadata": {"pod": "a"}, "message": line})),
    "CSV": lambda text: table(["timestamp", "message", "pod"], text.splitlines()),
    "CSV with semicolons": lambda text: table(["Time", "@message", "log"], text.splitlines(), ";"),
    "CSV under a title": lambda text: "Export\n\n" + table(["Date", "Content", "Host"], text.splitlines()),
}
FORMS = {
    **BY_LINE,
    "logging": each(lambda line, number: f"2026-03-01 10:00:00,{number} - trainer - INFO - {line}"),
    "logging's default": each(lambda line, _: f"INFO:root:{line}"),
    "loguru": each(lambda line, number: f"2026-03-01 10:00:00.{number} | ERROR    | __main__:write:9 - {line}"),
    "columns": each(lambda line, number: f"gpu tests\tRun training\t2026-03-01T10:00:00.{number}Z {line}"),
    "one JSON record": lambda text: json.dumps({"message": "it failed", "exc_info": text}),
    "one CSV field": lambda text: table(["timestamp", "message", "pod"], [text]),
    "a notebook with much metadata": lambda text: json.dumps(
        {"metadata": {"widgets": "x" * 40_000}, "cells": [{"source": OUT_OF_MEMORY, "outputs": [{"text": text}]}]}
    ),
}


def explain(text):
    return explain_stream(io.BytesIO(text.encode()))


@pytest.mark.parametrize("form", FORMS)
def test_an_unknown_error_keeps_its_frame(form):
    found = explain(FORMS[form](LOG))
    assert (found.cause, found.frame) == ("exception", Frame("train.py", 22, "loss = model(batch)"))
    assert found.evidence[0].endswith("KeyError: 'labels'")


@pytest.mark.parametrize("form", FORMS)
def test_a_healthy_log_stays_healthy(form):
    assert explain(FORMS[form](PROGRESS)).evidence == []


@pytest.mark.parametrize("form", BY_LINE)
def test_a_shells_last_word_is_found(form):
    assert explain(FORMS[form](PROGRESS + "Killed")).cause == "host-out-of-memory"


@pytest.mark.parametrize("form", ["Docker", "CSV"])
def test_an_assert_in_the_middle_of_a_long_export(form):
    filler = ("reading a shard" + "." * 200 + "\n") * 3000
    found = explain(FORMS[form](filler + ASSERT.format("t >= 0 && t < n_classes") + "\n" + filler))
    assert (found.cause, found.certain) == ("label-out-of-range", True)


def test_indented_json():
    found = explain(json.dumps([{"textPayload": line, "severity": "ERROR"} for line in LOG.splitlines()], indent=2))
    assert (found.evidence, found.frame.file, found.frame.line) == (["KeyError: 'labels'"], "train.py", 22)


def test_the_level_of_a_json_record_counts():
    record = {"level": "warning", "message": "CUDA out of memory in the probe"}
    assert explain_text(json.dumps(record)).cause is None
    assert explain_text(json.dumps({**record, "level": "error"})).cause == "gpu-out-of-memory"


def test_a_plain_log_with_commas_is_not_taken_for_csv():
    assert explain("columns: id, text, label\nid, text, label\n" + LOG).frame.line == 22


def test_an_error_beside_the_message_of_a_record():
    assert explain(json.dumps({"event": "crash", "detail": OUT_OF_MEMORY})).cause == "gpu-out-of-memory"
    assert explain(table(["time", "trace", "message"], [LOG])).frame.line == 22


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst"])
def test_a_compressed_file(tmp_path, suffix):
    with xopen(path := tmp_path / f"train.log.{suffix}", "w", threads=0) as file:
        file.write(FORMS["Docker"](LOG))
    with path.open("rb") as stream:
        assert explain_stream(stream).line == 13


@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_a_compressed_pipe(codec):
    command = [sys.executable, "-m", "relight", "explain", "--json"]
    done = subprocess.run(command, input=codec.compress(OUT_OF_MEMORY.encode()), capture_output=True, check=True)
    assert json.loads(done.stdout)["cause"] == "gpu-out-of-memory"


def test_a_compressed_export_is_never_held_whole():
    rows = (b"17," + b"." * 996 + b"\n") * 40_000
    stream = io.BytesIO(gzip.compress(b"time,message\n" + rows + b"18," + OUT_OF_MEMORY.encode()))
    tracemalloc.start()
    try:
        assert explain_stream(stream).cause == "gpu-out-of-memory"
        assert tracemalloc.get_traced_memory()[1] < len(rows) / 4
    finally:
        tracemalloc.stop()
