"""Seeded properties: how a log was pasted, saved or padded does not change its cause."""

import html
import io
import json
import random
import tracemalloc

import pytest

from relight.diagnose.logs.explain import explain_stream, explain_text
from relight.diagnose.logs.source import BLOCK_SIZE, UnreadableLog
from support.logs import INDEX_ASSERT, MESSAGES, PROGRESS, traceback

KNOWN = {name: message for name, message in MESSAGES.items() if message and name != "exception"}
PREFIXES = ("[rank3]: ", "12: ", "> ", "2025-03-01T04:00:00.123Z ", "(Worker pid=41) ", "gpu-04: ", "[1,3]<stderr>:")
ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252", "gb18030")


def wrapped(text, draw):
    width = draw.randrange(40, 130)
    return "\n".join(line[at : at + width] for line in text.split("\n") for at in range(0, len(line), width))


def prefixed(text, draw):
    prefix = draw.choice(PREFIXES)
    return "\n".join(prefix + line for line in text.split("\n"))


def coloured(text, draw):
    return " ".join(f"\x1b[1;31m{word}\x1b[0m" if draw.random() < 0.2 else word for word in text.split(" "))


# In the order in which they befall a log.
MANGLINGS = (
    lambda text, draw: "Epoch 2:  40%|████      | 4/10 [00:02<00:03,  1.9it/s]" + text,
    lambda text, draw: text.replace("\n", " "),
    lambda text, draw: text.replace("'", "\u2019").replace('"', "\u201d"),
    wrapped,
    prefixed,
    lambda text, draw: html.escape(text),
    coloured,
    lambda text, draw: f"训练时报错了\n{text}\n助けて",
    lambda text, draw: text.replace("\n", draw.choice(["\r\n", "\r", "\n\n"])),
)


@pytest.mark.parametrize("seed", range(10))
def test_mangling_keeps_the_cause(seed):
    draw = random.Random(seed)
    for name, message in [*KNOWN.items(), (None, None)]:
        text = traceback(message) if message else PROGRESS
        for mangle in MANGLINGS:
            text = mangle(text, draw) if draw.random() < 0.4 else text
        data = text.encode(draw.choice(ENCODINGS), errors="replace")
        assert explain_stream(io.BytesIO(data)).cause == name, text


@pytest.mark.parametrize("seed", range(10))
def test_scraps_of_logs_never_raise_and_evidence_is_from_the_log(seed):
    draw = random.Random(seed)
    whole = "".join(traceback(message) for message in KNOWN.values())
    for _ in range(20):
        starts = [draw.randrange(len(whole)) for _ in range(draw.randrange(1, 9))]
        text = draw.choice(["", " ", "\n"]).join(whole[start : start + draw.randrange(400)] for start in starts)
        found = explain_text(text)
        assert all(quote and quote in text for quote in found.evidence), text
        assert bool(found.advice) == bool(found.evidence)


@pytest.mark.parametrize("seed", range(5))
def test_random_bytes_are_refused(seed):
    with pytest.raises(UnreadableLog, match="binary"):
        explain_stream(io.BytesIO(random.Random(seed).randbytes(5000)))


@pytest.mark.parametrize("seed", range(4))
def test_a_failure_is_found_anywhere_in_a_long_log(seed):
    draw = random.Random(seed)
    name = draw.choice(sorted(KNOWN))
    filler = "reading another shard of the training data" + "." * 200 + "\n"
    before = draw.randrange(8000)
    found = explain_text(filler * before + traceback(KNOWN[name]) + filler * (8000 - before))
    assert (found.cause, found.line) == (name, before + 8)


def test_a_wording_may_straddle_two_blocks_of_one_long_line():
    text = "x" * (40 * BLOCK_SIZE - 20) + " an illegal memory access was encountered " + "x" * (40 * BLOCK_SIZE)
    found = explain_text(text)
    assert found.cause == "illegal-memory-access"
    assert len(found.evidence[0]) <= 300


def test_memory_does_not_grow_with_the_log():
    def peak(megabytes):
        stream = io.BytesIO((INDEX_ASSERT + " " * 900 + "\n").encode() * 1000 * megabytes)
        tracemalloc.start()
        try:
            assert explain_stream(stream).cause == "index-out-of-range"
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    short = peak(1)
    assert peak(20) < 1.5 * short


def test_a_hole_of_zeros_does_not_make_a_log_binary():
    data = PROGRESS.encode() + bytes(9000) + MESSAGES["disk-full"].encode()
    assert explain_stream(io.BytesIO(data)).cause == "disk-full"


@pytest.mark.parametrize(
    ("before", "after"),
    [(b"\x96\x88\n", b"\xe2\x96"), (b"caf\xe9 \xff\x80\n", b""), (bytes(999), b"")],
    ids=["cut in mid-character", "stray bytes", "rotated while open"],
)
def test_damage_to_a_utf_8_log_leaves_the_rest_of_its_text_alone(before, after):
    message = MESSAGES["disk-full"] + " 训练"
    found = explain_stream(io.BytesIO(before + traceback(message).encode() + after))
    assert (found.cause, found.evidence) == ("disk-full", [message])


def test_a_traceback_inside_a_json_record():
    found = explain_text(json.dumps({"level": "error", "message": traceback("KeyError: 3")}))
    assert (found.cause, found.frame.line) == ("exception", 22)
