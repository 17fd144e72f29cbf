"""The check on a real GPU, in two parts that each end within eight minutes and leave a file of results.

    python tests/gpu_check.py tests [PYTEST_OPTION ...]
    python tests/gpu_check.py benchmarks

It installs nothing, and uses the checkout's source. A part goes on after a failure, and then exits with 1. The results
go to $OUT, or else to build/gpu-check. tests/cuda/requirements.txt lists the packages that it needs.
"""

import argparse
import contextlib
import os
import platform
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).resolve().parents[1]
LIMIT_S, GRACE_S = 450, 20
PYTEST = [
    "-m",
    "pytest",
    "-m",
    "accelerator",
    "-v",
    "-rfEs",
    "--tb=short",
    "--dist=worksteal",
    "-p",
    "no:cacheprovider",
]
# What only CUDA can show comes first, in case the time runs out.
TESTS = ["cuda", "resume", "guard", "run", "state/test_rescue.py", "memory", "frameworks"]
OVERHEAD = "benchmarks/overhead.py --device cuda --scales 8 --launches 1"
BENCHMARKS = [
    "benchmarks/snapshot.py --device cuda --megabytes 500 --rounds 3",
    *(f"{OVERHEAD} --models {model}" for model in ("Transformer", "ConvNet", "GraphNet", "Compiled")),
    f"{OVERHEAD} --models Tiny --least-step-ms 0",
]
# Both programs, at sizes for the stand-in, whose times mean nothing.
REHEARSAL = [f"{BENCHMARKS[0]} --megabytes 2 --rounds 2", f"{BENCHMARKS[-1]} --turns 2"]
NAME_THE_CARD = "import torch; print(torch.cuda.get_device_name(), 'with torch', torch.__version__)"


def end(process):
    """End the process and its descendants. Ctrl-C comes first, at which pytest tells why tests have failed so far."""
    family = [process, *process.children(recursive=True)]
    process.send_signal(signal.SIGINT)
    with contextlib.suppress(psutil.TimeoutExpired):
        process.wait(GRACE_S)
    for each in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()


class Check:
    """Runs commands one after the other, and writes their output to the result file as it comes."""

    def __init__(self, part, limit_s):
        folder = Path(os.environ.get("OUT") or CHECKOUT / "build" / "gpu-check")
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self._started, self._limit_s = folder / f"{part}.txt", time.monotonic(), limit_s
        self.path.write_text(f"The GPU check's {part}, with Python {platform.python_version()}\n")
        self.verdicts = []

    @property
    def left_s(self):
        return self._limit_s - (time.monotonic() - self._started)

    def run(self, title, arguments, limit_s):
        """Run python with the arguments, and return whether it has succeeded in time."""
        paths = [os.environ.get("PYTHONPATH", ""), str(CHECKOUT / "src"), str(CHECKOUT / "tests")]
        variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "PYTHONUNBUFFERED": "1"}
        variables |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "AWS_EC2_METADATA_DISABLED": "true"}
        with self.path.open("a") as results:
            print(f"\n## {title}", file=results, flush=True)
            streams = {"stdin": subprocess.DEVNULL, "stdout": results, "stderr": results}
            process = psutil.Popen([sys.executable, *arguments], cwd=CHECKOUT, env=os.environ | variables, **streams)
        try:
            verdict = "failed" if process.wait(limit_s) else "passed"
        except psutil.TimeoutExpired:
            verdict = f"was ended after {limit_s:.0f} s"
            end(process)
        self.verdicts.append((title, verdict))
        return verdict == "passed"

    def finish(self):
        """Add the verdicts, show the results without the tests that have passed, and return the exit code."""
        with self.path.open("a") as results:
            print(f"\n## Verdicts, after {self._limit_s - self.left_s:.0f} s", file=results)
            print(*(f"{title}: {verdict}" for title, verdict in self.verdicts), sep="\n", file=results)
        lines = self.path.read_text(errors="replace").splitlines()
        print(*(line for line in lines if line.strip() and not line.startswith(("[gw", "tests/"))), sep="\n")
        print(f"The results are in {self.path}")
        return int(any(verdict != "passed" for _, verdict in self.verdicts))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["tests", "benchmarks"])
    parser.add_argument("--limit-s", type=float, default=LIMIT_S)
    args, for_pytest = parser.parse_known_args()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it, as would its children.
    check = Check(args.part, args.limit_s)
    if not check.run("The card", ["-c", NAME_THE_CARD], check.left_s):
        return check.finish()
    if args.part == "tests":
        workers = min(len(os.sched_getaffinity(0)) + 1, 12)  # Many tests wait.
        paths = [f"tests/{path}" for path in TESTS]
        check.run(
            "The tests",
            [*PYTEST, f"-n{workers}", "--durations=10", "-ofaulthandler_timeout=150", *for_pytest, *paths],
            check.left_s,
        )
    else:
        commands = REHEARSAL if "CUDA_HOST" in os.environ else BENCHMARKS
        for done, command in enumerate(commands):
            check.run(command, command.split(), check.left_s / (len(commands) - done))
    return check.finish()


if __name__ == "__main__":
    sys.exit(main())
