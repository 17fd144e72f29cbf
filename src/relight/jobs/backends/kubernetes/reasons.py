"""Says in plain words what the cluster knows of a job: why it waits, or why it has ended."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from relight.jobs.backends.base import SchedulerStatus
from relight.jobs.backends.kubernetes.kubectl import Kubectl, Resource
from relight.jobs.backends.kubernetes.manifests import EXIT_CODE_OF_A_KILL, EXIT_CODE_TO_RESTART, NAME_LABEL
from relight.jobs.backends.kubernetes.template import CONTAINER
from relight.util.format import listed

_NO_IMAGE = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "RegistryUnavailable")
_QUOTED_CHARACTERS = 600


class Pod:
    """Reads the fields of a pod that tell how it is doing."""

    def __init__(self, resource: Resource) -> None:
        self._metadata, self._status = resource["metadata"], resource.get("status", {})
        self.name, self.created = self._metadata["name"], self._metadata["creationTimestamp"]
        self.index = int(self._metadata.get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))
        self.node, self.phase = resource["spec"].get("nodeName"), self._status.get("phase", "Pending")
        states = (each["state"] for each in self._status.get("containerStatuses", []) if each["name"] == CONTAINER)
        self._state: Resource = next(states, {})
        self._end: Resource = self._state.get("terminated", {})

    @property
    def is_active(self) -> bool:
        return self.phase in ("Pending", "Running")

    @property
    def has_output(self) -> bool:
        return "running" in self._state or bool(self._end)

    @property
    def is_oom_killed(self) -> bool:
        """Kubernetes gives that reason too if one process was killed, and the pod went on."""
        return (self._end.get("reason"), self._end.get("exitCode")) == ("OOMKilled", EXIT_CODE_OF_A_KILL)

    @property
    def final_report(self) -> dict[str, Any] | None:
        """The chief fields of the report, which relight has left as the pod's termination message."""
        with suppress(ValueError):
            return fields if isinstance(fields := json.loads(self._end.get("message", "")), dict) else None
        return None

    def why_leaving(self) -> str | None:
        if disruption := _condition(self._status, "DisruptionTarget", "True"):
            return f"Pod {self.index} is being evicted ({disruption.get('message') or disruption.get('reason')})."
        return f"Pod {self.index} is being deleted." if "deletionTimestamp" in self._metadata else None

    def why_pending(self) -> str | None:
        if unplaced := _condition(self._status, "PodScheduled", "False"):
            said = unplaced.get("message", "").partition(" preemption:")[0]
            return f"No node can take pod {self.index} now: {said} ({unplaced.get('reason')})"
        waiting = self._state.get("waiting", {})
        if "message" not in waiting:
            return None
        what = "cannot pull its image" if waiting.get("reason") in _NO_IMAGE else "cannot start"
        return f"Pod {self.index} {what}: {_quoted(waiting['message'])} ({waiting.get('reason')})"

    def why_failed(self) -> str:
        if self.is_oom_killed:
            return f"Pod {self.index} was killed for using more memory than its limit (OOMKilled)."
        if self._status.get("reason"):
            return f"Pod {self.index} was ended by its node: {self._status.get('message')} ({self._status['reason']})"
        if self._end.get("exitCode") == EXIT_CODE_TO_RESTART:
            return f"Pod {self.index} has given up its node."
        said = "" if self.final_report else _quoted(self._end.get("message", ""))
        return f"Pod {self.index} ended with exit code {self._end.get('exitCode')}" + (f": {said}" if said else ".")


@dataclass(frozen=True)
class ClusterView:
    """A Job and its pods, the oldest first. The Job is None once it has been deleted."""

    job: Resource | None
    pods: list[Pod]

    @classmethod
    def of_each(cls, kubectl: Kubectl, names: Sequence[str]) -> list["ClusterView"]:
        found = kubectl.get("jobs,pods", f"--selector={NAME_LABEL} in ({','.join(names)})")
        views = []
        for name in names:
            own = [each for each in found if each["metadata"]["labels"][NAME_LABEL] == name]
            pods = sorted((Pod(each) for each in own if each["kind"] == "Pod"), key=lambda pod: pod.created)
            views.append(cls(next((each for each in own if each["kind"] == "Job"), None), pods))
        return views

    @property
    def is_complete(self) -> bool:
        return bool(self.job and _condition(self.job.get("status", {}), "Complete", "True"))

    def status(self, warnings: Callable[[], list[Resource]]) -> SchedulerStatus:
        """Return the job's status. `warnings` gives the namespace's events, and is asked only if they are needed."""
        active = [pod for pod in self.pods if pod.is_active]
        running = [pod for pod in active if pod.phase == "Running"]
        nodes = ",".join(dict.fromkeys(pod.node for pod in running)) or None
        if self.job is None or "deletionTimestamp" in self.job["metadata"]:
            if running:
                return SchedulerStatus(phase="running", reason="Its Job is being deleted.", nodes=nodes)
            return SchedulerStatus(phase="over", cause=None, reason="Its Job is no longer in the cluster.")
        status = self.job.get("status", {})
        if failure := _condition(status, "Failed", "True") or _condition(status, "FailureTarget", "True"):
            return SchedulerStatus(phase="running", nodes=nodes) if running else self._failure(failure)
        done = sum(pod.phase == "Succeeded" for pod in self.pods)
        if self.is_complete or done == self.job["spec"]["completions"]:
            return SchedulerStatus(phase="over")
        if self.job["spec"].get("suspend"):
            reason = "Its Job is suspended, by you or by a queue such as Kueue. It goes on once that is lifted."
            return SchedulerStatus(phase="running" if running else "waiting", reason=reason, nodes=nodes)
        if (leaving := next(filter(None, map(Pod.why_leaving, running)), None)) or done:
            return SchedulerStatus(phase="running", reason=leaving, nodes=nodes)
        if len(running) >= self.job["spec"]["completions"]:
            return SchedulerStatus(phase="running", nodes=nodes)
        return SchedulerStatus(phase="waiting", reason=self._why_waiting(self.job, active, warnings))

    def _failure(self, condition: Resource) -> SchedulerStatus:
        failed = [pod for pod in self.pods if pod.phase == "Failed"]
        if not failed or condition.get("reason") == "DeadlineExceeded":
            return SchedulerStatus(phase="over", reason=f"Kubernetes has ended the Job: {condition.get('message')}")
        cause = "host-out-of-memory" if failed[-1].is_oom_killed else "killed"
        return SchedulerStatus(phase="over", cause=cause, reason=failed[-1].why_failed())

    def _why_waiting(self, job: Resource, active: list[Pod], warnings: Callable[[], list[Resource]]) -> str:
        pending = [pod for pod in active if pod.phase == "Pending"]
        if why := next(filter(None, map(Pod.why_pending, pending)), None):
            return why
        absent = sorted(set(range(job["spec"]["completions"])) - {pod.index for pod in active})
        subjects = {pod.name: f"Pod {pod.index} cannot start" for pod in pending}
        subjects |= {job["metadata"]["name"]: "Kubernetes refuses to create its pods"} if absent else {}
        events = [event for event in warnings() if event["involvedObject"].get("name") in subjects]
        latest = max(events, key=lambda event: event.get("lastTimestamp") or "", default=None)
        # An event stays for an hour, also when its cause has passed.
        if latest and (latest.get("lastTimestamp") or "") >= max((pod.created for pod in self.pods), default=""):
            subject = subjects[latest["involvedObject"]["name"]]
            return f"{subject}: {_quoted(latest.get('message', ''))} ({latest.get('reason')})"
        if not absent:
            return "Its pods are starting, which includes pulling the image."
        if failed := [pod for pod in self.pods if pod.phase == "Failed" and pod.index in absent]:
            return f"{failed[-1].why_failed()} Kubernetes replaces it after a pause."
        return f"Kubernetes has yet to create pod {listed(absent)}."


def _condition(status: Resource, kind: str, value: str) -> Resource | None:
    return next(
        (each for each in status.get("conditions", []) if (each["type"], each["status"]) == (kind, value)), None
    )


def _quoted(message: str) -> str:
    return " ".join(message.split())[-_QUOTED_CHARACTERS:]
