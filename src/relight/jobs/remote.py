"""Follows a Kubernetes job from a machine that does not mount its volume, by what the cluster knows."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from relight.incidents.incident import Incident
from relight.jobs.backends.kubernetes.backend import KubernetesBackend, delete_job, warning_events
from relight.jobs.backends.kubernetes.kubectl import Kubectl
from relight.jobs.backends.kubernetes.reasons import ClusterView
from relight.jobs.backends.kubernetes.template import CONTAINER
from relight.jobs.finalize import job_incident, pauses_of_cancel
from relight.record.events.reader import RunState
from relight.record.folder import RunFolder
from relight.report.report import Report
from relight.report.text import ending_text
from relight.util.console import say
from relight.util.errors import CommandError

NAME_PATTERN = rf"(?:([a-z0-9-]+)/)?({KubernetesBackend.id_pattern})"


class RemoteClient:
    """Stands in for `JobClient`. The name is `ID` or `NAMESPACE/ID`. Every method may raise CommandError."""

    poll_interval_s = KubernetesBackend.poll_interval_s

    def __init__(self, name: str) -> None:
        found = re.fullmatch(NAME_PATTERN, name)
        assert found
        self._kubectl, self.id = Kubectl(found[1]), found[2]
        if (job := self._view().job) is None:
            hint = "" if found[1] else f" One in another namespace goes by NAMESPACE/{name}."
            raise CommandError(f"there is no job {name}: its run folder is not here, nor its Job in the cluster.{hint}")
        (container,) = (each for each in job["spec"]["template"]["spec"]["containers"] if each["name"] == CONTAINER)
        self._run = RunFolder(Path(container["args"][2].replace("$$", "$")).parents[1])

    def status_json(self) -> dict[str, Any]:
        """Return the fields of `JobStatus.to_json`. Those that only the run folder has are empty."""
        view = self._view()
        scheduler = view.status(lambda: warning_events(self._kubectl))
        status = {"waiting": "queued", "running": "running"}.get(scheduler.phase)
        status = status or ("interrupted" if scheduler.cause is None else "failed" if scheduler.reason else "finished")
        run_state = RunState()
        if status == "failed":
            run_state.incidents.append(job_incident(scheduler.cause or "", scheduler.reason or ""))
        report = Report(folder=self._run, status=status, run_state=run_state, checkpoint=None, damaged_checkpoints=[])
        fields = report.to_json() | {"job": self.id, "on": "kubernetes", "reason": scheduler.reason}
        fields |= {"nodes": scheduler.nodes, "requeues": None, "workers": [], "protection": None}
        fields |= {"mirror": None, "git": None, "code": None}
        fields["warnings"] = [f"This is only what the cluster knows, since {self._run.path} is not on this machine."]
        final_report = next(filter(None, (pod.final_report for pod in view.pods)), None)
        return fields | ({"reason": None} | final_report if final_report else {})

    def status_text(self) -> str:
        fields = self.status_json()
        lines = [f"job {self.id}: {fields['status']} (kubernetes)"]
        lines += [f"  {line}" for line in (fields["reason"], *fields["warnings"]) if line]
        saved = f"Saved: step {fields['checkpoint']['step']}" if fields["checkpoint"] else ""
        with suppress(KeyError, TypeError):
            if not fields["reason"] and (incidents := list(map(Incident.from_json, fields["incidents"]))):
                saved = ending_text(incidents, saved)
        return "\n\n".join(filter(None, ["\n".join(lines), saved]))

    def logs(self, rank: int | None, *, follow: bool) -> Iterator[bytes]:
        """Yield the output of each pod 0 that the cluster still has, which holds that of all ranks."""
        if rank is not None:
            say(f"relight: this is the output of all ranks. Only {self._run.path} has them apart.")
        seen: set[str] = set()
        while True:
            view = self._view()
            scheduler = view.status(lambda: warning_events(self._kubectl))
            pods = [pod for pod in view.pods if pod.has_output]
            is_over = scheduler.phase == "over" or not follow
            for pod in [pod for pod in pods if pod.index == 0] or (pods if is_over and not seen else []):
                if pod.name not in seen:
                    seen.add(pod.name)
                    yield from self._kubectl.output_of("logs", pod.name, "-c", CONTAINER, *["--follow"] * follow)
            if is_over:
                if not seen:
                    say(f"relight: no pod of job {self.id} has output. {scheduler.reason or ''}".rstrip())
                return
            time.sleep(self.poll_interval_s)

    def cancel(self, progress: Callable[[str], None], *, force: bool) -> bool:
        """Delete the Job, and wait for its pods to save and end. Returns False if it had ended already."""
        if self._view().status(list).phase == "over":
            return False
        delete_job(self._kubectl, self.id, force=force)
        pauses = pauses_of_cancel(self.id, progress)
        while self._view().status(list).phase != "over":
            next(pauses)
        return True

    def saved_text(self) -> str:
        return ""

    def _view(self) -> ClusterView:
        return ClusterView.of_each(self._kubectl, [self.id])[0]
