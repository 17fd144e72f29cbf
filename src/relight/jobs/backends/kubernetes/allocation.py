"""Follows a Kubernetes job from inside pod 0."""

import math
import os
import time

from relight.jobs.backends.base import Allocation, StopReason
from relight.jobs.backends.kubernetes.manifests import ADDRESS_VARIABLE
from relight.jobs.backends.kubernetes.roster import PodFiles
from relight.jobs.job import Job
from relight.jobs.request import margin_s


class KubernetesAllocation(Allocation):
    """The `Allocation` of a job's pods. Pod 0 starts a job without an outcome again, so a requeue does nothing."""

    def __init__(self, job: Job) -> None:
        self._files, limit_s = PodFiles(job), job.spec.request.time_s
        self._deadline = time.monotonic() + (limit_s - margin_s(limit_s) if limit_s else math.inf)

    def first_node(self) -> str:
        """Return pod 0's address. For a while, DNS may still give its name that of the pod before it."""
        return os.environ[ADDRESS_VARIABLE]

    def launcher_options(self, role: str) -> list[str]:
        return [role]

    def is_time_up(self, *, signalled: bool) -> bool:
        return time.monotonic() > self._deadline

    def stop_reason(self) -> StopReason:
        roster = self._files.roster()
        return "evicted" if roster.is_broken or self._files.missing(roster) else "none"
