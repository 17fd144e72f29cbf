"""Starts `relight run` on one node, and passes on the controller's request to stop.

Orders come on standard input, which srun copies to every node. A signal through srun would reach torchrun and the
loaders' workers too, and srun takes a lone `:` among the script's arguments for its own.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from relight.jobs.job import Job
from relight.jobs.runner.node import Node
from relight.supervisor.output.relay import IN_JOB_VARIABLE
from relight.util.process import shell_exit_code

STOP = b"stop\n"


def orders(run_arguments: Sequence[str], first_node: str, launch: str) -> bytes:
    return json.dumps({"arguments": list(run_arguments), "first_node": first_node, "launch": launch}).encode() + b"\n"


def tell(agent: "subprocess.Popen[bytes]", order: bytes) -> None:
    """Send a line to an agent, or to the launcher that passes it on."""
    assert agent.stdin
    with suppress(BrokenPipeError):
        agent.stdin.write(order)
        agent.stdin.flush()


def next_order() -> bytes:
    # Unbuffered: a thread that waits inside a buffered read would abort the interpreter's exit.
    return os.fdopen(sys.stdin.fileno(), "rb", buffering=0, closefd=False).readline()


def when_told_to_stop(stop: Callable[[], None]) -> None:
    """Call `stop` from a thread. The end of the input, when the controller dies, is no reason to stop."""

    def wait() -> None:
        if next_order() == STOP:
            stop()

    threading.Thread(target=wait, daemon=True).start()


def main(arguments: Sequence[str]) -> int:
    node = Node(Job(Path(arguments[0])))
    spec = node.job.spec
    # Slurm signals every process of a job, so `relight run` has had these too. Unlike SIG_IGN, this is not inherited.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    order = json.loads(next_order())
    placement = {
        "nodes": spec.request.nodes,
        "node": node.index,
        "master": order["first_node"],
        "launch-id": order["launch"],
    }
    options = [f"--{name}={value}" for name, value in placement.items() if spec.request.nodes > 1]
    training = subprocess.Popen(
        node.inside(spec.runtime.relight("relight", "run", *options, *order["arguments"])),
        cwd=node.cwd,
        env=node.variables() | {IN_JOB_VARIABLE: "1"},
        stdin=subprocess.DEVNULL,
        stderr=subprocess.STDOUT,
    )
    when_told_to_stop(training.terminate)
    return shell_exit_code(training.wait())
