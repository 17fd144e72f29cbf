"""How long doctor and the check before a run take, as multiples of a bare interpreter's start in the same run."""

import statistics
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

_ROUNDS = 15
_REPORT = """PyTorch version: 1.4.0
CUDA used to build PyTorch: 10.1
Python version: 3.6
GPU models and configuration: GPU 0: Tesla K40c
Nvidia driver version: 418.87.01
"""


def seconds(arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *arguments], stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch, "report.txt")
        report.write_text(_REPORT)
        commands = {
            "python -c pass": ["-c", "pass"],
            "start_warning()": ["-c", "from relight.report.start_warning import start_warning; start_warning()"],
            "doctor": ["-m", "relight", "doctor"],
            "doctor --python": ["-m", "relight", "doctor", "--python", sys.executable],
            "doctor --from": ["-m", "relight", "doctor", "--from", str(report)],
        }
        if find_spec("torch"):  # doctor then imports it in a child
            commands["import torch"] = ["-c", "import torch"]
        # Interleaved, so that a change in the machine's load falls on all alike.
        rounds = [[seconds(arguments) for arguments in commands.values()] for _ in range(_ROUNDS)]
    medians = [statistics.median(column) for column in zip(*rounds, strict=True)]
    for name, median in zip(commands, medians, strict=True):
        print(f"{name:<18}{median:6.3f} s {median / medians[0]:6.1f}x")


if __name__ == "__main__":
    main()
