"""Follows a Slurm job from inside: its time limit, a preemption, a requeue."""

import math
import os
import re
import socket
import time
from contextlib import suppress

from relight.jobs.backends.base import StopReason
from relight.jobs.backends.slurm.commands import SqueueRow, call, node_names, queued_jobs
from relight.jobs.backends.slurm.script import margin_s
from relight.jobs.request import Resources
from relight.util.errors import CommandError

# Slurm looks at the clock now and then, so its signal comes up to a minute early. A short job cannot spare that.
_SIGNAL_EARLY_S = 65
# A node that fails its check ends the others' staging. In training, the others need time to save.
_SRUN_OPTIONS = {"prepare": ["--kill-on-bad-exit=1", "--wait=0"], "train": ["--kill-on-bad-exit=0", "--wait=900"]}


class SlurmAllocation:
    """The `Allocation` of a Slurm job."""

    def __init__(self, request: Resources) -> None:
        self._request = request
        self._id = os.environ.get("SLURM_JOB_ID", "")
        self._next_check = 0.0

    def acquire(self) -> str | None:
        return None

    def variables(self) -> dict[str, str]:
        return {}

    def first_node(self) -> str:
        """Return the first node's address, since the network need not know Slurm's name for it."""
        if self._request.nodes > 1:
            with suppress(CommandError, IndexError):
                name = node_names(os.environ.get("SLURM_JOB_NODELIST", ""))[0]
                return str([*re.findall(r"NodeAddr=(\S+)", call(["scontrol", "show", "node", name])), name][0])
        return socket.gethostname()

    def launcher_options(self, role: str) -> list[str]:
        return _SRUN_OPTIONS[role]

    def is_time_up(self, *, signalled: bool) -> bool:
        if not signalled and time.monotonic() < self._next_check:
            return False
        job = self._own()  # Asked again, since an administrator may have raised the limit.
        if job is None or job.time_left_s is None or self._request.has_option("--signal"):
            self._next_check = math.inf
            return signalled
        spare_s = job.time_left_s - margin_s(job.time_limit_s)
        self._next_check = time.monotonic() + spare_s
        is_the_early_warning = job.time_left_s <= margin_s(self._request.time_s) + _SIGNAL_EARLY_S
        return spare_s <= 0 or (signalled and (job.is_preempted or not is_the_early_warning))

    def stop_reason(self) -> StopReason:
        job = self._own()
        if job is None:
            return "none"
        if job.restarts > int(os.environ.get("SLURM_RESTART_COUNT", 0)):
            return "requeued"
        if job.is_preempted:
            return "preempted"
        if job.state == "TIMEOUT" or job.reason == "TimeLimit":
            return "timed-out"
        return "cancelled" if job.state in ("COMPLETING", "CANCELLED") else "none"

    def requeue(self) -> None:
        call(["scontrol", "requeue", self._id])

    def withdraw(self) -> None:
        with suppress(CommandError):
            call(["scancel", self._id])

    def release(self) -> None:
        """Do nothing: Slurm takes the nodes back when the controller ends."""

    def _own(self) -> SqueueRow | None:
        with suppress(CommandError):
            return queued_jobs(self._id).get(self._id)
        return None
