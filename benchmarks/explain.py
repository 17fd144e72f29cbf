"""Speed and memory of `relight explain`, as ratios within one run. Linux only.

python benchmarks/explain.py [MEGABYTES]
"""

import gzip
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

EXPLAIN = [sys.executable, "-m", "relight", "explain", "--json"]
READ_LINES = [sys.executable, "-c", "import sys\nfor line in open(sys.argv[1], errors='replace'): pass"]
FAILURE = b"\nRuntimeError: CUDA error: an illegal memory access was encountered\n"
ASSERT = b"Indexing.cu:1290: block: [%d,0,0], thread: [%d,0,0] Assertion `srcIndex < srcSelectDimSize` failed.\n"
PROGRESS = b"2025-01-01 10:00:00 INFO step %d | loss %.4f | lr 3.0e-04 | request %x\n"

KINDS: dict[str, Callable[[random.Random], bytes]] = {
    "progress lines": lambda draw: PROGRESS % (draw.randrange(10**6), draw.random(), draw.getrandbits(64)),
    "a flood of asserts": lambda draw: ASSERT % (draw.randrange(999), draw.randrange(128)),
    "JSON lines": lambda draw: b'{"log":"%s\\n","stream":"stderr"}\n' % KINDS["progress lines"](draw).strip(),
    "CSV": lambda draw: b'1760000000000,"%s"\n' % KINDS["progress lines"](draw).strip(),
    "gzip": lambda draw: KINDS["progress lines"](draw),
    "one line": lambda draw: b"%x " % draw.getrandbits(256),
}


def write(path: Path, kind: str, megabytes: int) -> None:
    draw = random.Random(0)
    piece = bytearray()
    while len(piece) < 1_000_000:
        piece += KINDS[kind](draw)
    with gzip.open(path, "wb", compresslevel=1) if kind == "gzip" else path.open("wb") as file:
        file.write(b"timestamp,message\n" if kind == "CSV" else b"")
        for _ in range(megabytes):
            file.write(piece)
        file.write(FAILURE)


def measure(command: list[str], path: Path) -> tuple[float, float]:
    """Seconds of CPU time, which a busy machine disturbs less than the clock, and peak megabytes."""
    child = subprocess.Popen([*command, str(path)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        sys.exit(f"{command} exited with {child.returncode}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1000


def main(megabytes: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "train.log")
        path.write_bytes(FAILURE)
        short_s, short_mb = min(measure(EXPLAIN, path) for _ in range(5))
        bare_s, _ = min(measure(READ_LINES, path) for _ in range(5))
        print(f"a short log: {short_s:.2f} s, {short_s / bare_s:.1f}x the start of Python; {short_mb:.0f} MB")
        for kind in KINDS:
            write(path, kind, megabytes // 4)
            quarter_s, _ = measure(EXPLAIN, path)
            write(path, kind, megabytes)
            whole_s, peak_mb = measure(EXPLAIN, path)
            has_lines = kind not in ("one line", "gzip")
            reading = f", {whole_s / measure(READ_LINES, path)[0]:.1f}x a loop over lines" if has_lines else ""
            print(
                f"{megabytes} MB, {kind}: {whole_s:.1f} s, {whole_s / quarter_s:.1f}x a quarter of it{reading}; "
                f"{peak_mb:.0f} MB, {peak_mb / short_mb:.1f}x a short log"
            )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
