"""Follows a Slurm job from inside: its time limit, a preemption, a requeue."""

import math
import os
import re
import socket
import time
from collections.abc import Iterator
from contextlib import suppress

from relight.jobs.backends.base import Allocation, StopReason
from relight.jobs.backends.slurm.commands import SqueueRow, Unavailable, call, node_names, queued_jobs
from relight.jobs.request import Resources, margin_s
from relight.util.console import say
from relight.util.errors import CommandError

# Slurm looks at the clock now and then, so its signal comes up to a minute early. A short job cannot spare that.
_SIGNAL_EARLY_S = 65
# How long to wait for a controller that is silent. It can take the nodes back no sooner than it can answer.
_BEFORE_SAVING_S = 3.0
_FOR_STOP_REASON_S = 60.0
_FOR_REQUEUE_S = 1800.0
_PAUSE_S = 2.0
_CHECK_AGAIN_S = 60.0
# A node that fails its check ends the others' staging. In training, the others need time to save.
_SRUN_OPTIONS = {"prepare": ["--kill-on-bad-exit=1", "--wait=0"], "train": ["--kill-on-bad-exit=0", "--wait=900"]}


class SlurmAllocation(Allocation):
    """The `Allocation` of a Slurm job."""

    def __init__(self, request: Resources) -> None:
        self._request = request
        self._id = os.environ.get("SLURM_JOB_ID", "")
        self._next_check = 0.0
        self._save_at = math.inf  # by Slurm's last answer

    def variables(self) -> dict[str, str]:
        # A site's OOMKillStep would kill the supervisor and the snapshot along with the trainer.
        return {} if self._request.has_option("--oom-kill-step") else {"SLURM_OOM_KILL_STEP": "0"}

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
        try:
            job = self._own(_BEFORE_SAVING_S)  # Asked again, since an administrator may have raised the limit.
        except CommandError:
            self._next_check = min(self._save_at, time.monotonic() + _CHECK_AGAIN_S)
            return signalled or time.monotonic() >= self._save_at
        if job is None or job.time_left_s is None or self._request.has_option("--signal"):
            self._next_check = self._save_at = math.inf
            return signalled
        spare_s = job.time_left_s - margin_s(job.time_limit_s)
        self._next_check = self._save_at = time.monotonic() + spare_s
        is_the_early_warning = job.time_left_s <= margin_s(self._request.time_s) + _SIGNAL_EARLY_S
        return spare_s <= 0 or (signalled and (job.is_preempted or not is_the_early_warning))

    def stop_reason(self) -> StopReason:
        with suppress(CommandError):
            for _ in _attempts(_FOR_STOP_REASON_S):
                with suppress(Unavailable):
                    return self._ask_stop_reason()
        return "none"

    def _ask_stop_reason(self) -> StopReason:
        job = self._own(_FOR_STOP_REASON_S)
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
        """Ask until Slurm answers. An unanswered request may have been carried out, so look before each repeat."""
        failure = None
        for _ in _attempts(_FOR_REQUEUE_S):
            try:
                stop = self._ask_stop_reason() if failure else "none"
                if stop == "cancelled":
                    raise CommandError("it was cancelled meanwhile")
                if stop != "requeued":
                    call(["scontrol", "requeue", self._id])
                return
            except Unavailable as error:
                if not failure:
                    say(f"relight: Slurm does not answer, so the requeue is tried again. {error}")
                failure = error
            except CommandError:
                if failure and self.stop_reason() == "requeued":  # The earlier request has got through just now.
                    return
                raise
        raise CommandError(f"Slurm did not answer for {_FOR_REQUEUE_S / 60:.0f} minutes. {failure}")

    def withdraw(self) -> None:
        with suppress(CommandError):
            call(["scancel", self._id])

    def _own(self, timeout_s: float) -> SqueueRow | None:
        return queued_jobs(self._id, timeout_s=timeout_s).get(self._id)


def _attempts(patience_s: float) -> Iterator[None]:
    """Yield at once, and then after each pause until the time is over."""
    deadline = time.monotonic() + patience_s
    yield
    while time.monotonic() < deadline:
        time.sleep(_PAUSE_S)
        yield
