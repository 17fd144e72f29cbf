"""A file's checksum is zlib's CRC-32, however it is computed."""

import os
import random
import zlib

import pytest

from relight.record.checkpoint import checksum


@pytest.mark.parametrize("is_borrowed", [False, True], ids=["zlib-ng", "zlib"])
@pytest.mark.parametrize("size", [0, 1, 1 << 18, 1_000_003])
def test_in_one_thread_or_several(size, is_borrowed, tmp_path, monkeypatch):
    monkeypatch.setattr(checksum, "_MIN_THREAD_BYTES", 300_000)
    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    if is_borrowed:
        monkeypatch.setattr(checksum, "_library", lambda: zlib)
    (file := tmp_path / "file").write_bytes(content := random.Random(size).randbytes(size))
    assert checksum.checksum_of(file) == zlib.crc32(content)
