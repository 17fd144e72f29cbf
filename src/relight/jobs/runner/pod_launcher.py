"""Does for the controller in pod 0 what srun does under Slurm: runs a role on every node, and gathers the output."""

import signal
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from relight.jobs.backends.kubernetes.manifests import EXIT_CODE_OF_A_KILL
from relight.jobs.backends.kubernetes.roster import POLL_S, PodFiles, Task
from relight.jobs.job import Job
from relight.jobs.logs import LogCopier
from relight.jobs.runner import node_agent


def main(arguments: Sequence[str]) -> int:
    """Take the job's folder and the role. The command that follows is passed over: each pod knows its own."""
    files, role = PodFiles(Job(Path(arguments[0]))), arguments[1]
    roster = files.roster()
    task = Task(start=roster.start, id=uuid.uuid4().hex, role=role)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    if role == "train":
        task.orders = node_agent.next_order().decode()
        node_agent.when_told_to_stop(stop.set)
    files.write("task", task)
    outputs = [LogCopier(files.output(index, task.id)) for index in range(files.count)]
    codes: dict[int, int] = {}
    while len(codes) < files.count:
        time.sleep(POLL_S)
        for index, pod in enumerate(files.pods()):
            if pod.task == task.id and pod.exit_code is not None:
                codes.setdefault(index, pod.exit_code)
            elif files.is_lost(roster, index, pod) or (pod.is_leaving and pod.task != task.id):
                codes.setdefault(index, EXIT_CODE_OF_A_KILL)
            outputs[index].copy(is_last=index in codes)
        task.is_stopped = stop.is_set() or any(codes.values())  # The others would wait for a node that has failed.
        if files.task() != task:
            files.write("task", task)
    for output in outputs:
        with suppress(OSError):
            output.path.unlink()
    return next(filter(None, codes.values()), 0)
