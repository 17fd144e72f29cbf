"""Submits jobs to Kubernetes, and follows them there. The role `edit` in one namespace is enough."""

import functools
import itertools
import json
import os
import re
import socket
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from relight.jobs.backends.base import LOST_A_POD, SchedulerStatus
from relight.jobs.backends.kubernetes.allocation import KubernetesAllocation
from relight.jobs.backends.kubernetes.kubectl import Kubectl, Resource
from relight.jobs.backends.kubernetes.manifests import NAME_LABEL, Manifests
from relight.jobs.backends.kubernetes.reasons import ClusterView
from relight.jobs.backends.kubernetes.roster import PodFiles
from relight.jobs.backends.kubernetes.template import CONTAINER, as_yaml, read_template
from relight.jobs.backends.kubernetes.variables import pod_variables
from relight.jobs.backends.kubernetes.volume import library_copy
from relight.jobs.index import register
from relight.jobs.job import Handle, Job, Spec
from relight.jobs.request import PodOptions, Resources
from relight.util.console import say
from relight.util.errors import CommandError
from relight.util.files import replace_file
from relight.util.format import listed
from relight.util.secrets import known_secrets, scrubbed

_OWN_OPTIONS = ("image", "volume", "namespace", "label", "pod_template")
_MAX_TITLE = 30  # A pod's host name, `NAME-INDEX`, has 63 characters at most.


class KubernetesBackend:
    """The `Backend` for a Kubernetes cluster. A job's id is the name of its Job."""

    id_pattern = r"relight-[a-z0-9-]*[0-9a-f]{6}"
    options: tuple[str, ...] = ("nodes", "cores", "memory", "time", *_OWN_OPTIONS)
    poll_interval_s = 2.0

    def has_gpus(self, partition: str | None) -> bool:
        return False  # Only an administrator may list the nodes.

    def check(self, request: Resources) -> None:
        if request.pods and request.pods.template:
            read_template(request.pods.template)

    def script(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> str:
        manifests = Manifests(_new_name(job), job, spec, run_arguments)
        return "# The pods' variables and any credentials go into a Secret, which is not shown.\n" + _shown(manifests)

    def submit(self, job: Job, spec: Spec, run_arguments: Sequence[str]) -> None:
        assert spec.request.pods
        name, variables = _new_name(job), pod_variables(spec)
        kubectl = Kubectl(find_namespace(spec.request.pods), Kubectl().current_context())
        manifests = Manifests(name, job, spec, run_arguments)
        others, own = [manifests.secret(variables), manifests.service()], [f"secret/{name}", f"service/{name}"]
        kubectl.create([manifests.job(), *others], "--dry-run=server")
        library_copy(job, spec).make()
        replace_file(job.manifests, scrubbed(_shown(manifests), known_secrets(run_arguments)))
        job.write_handle(Handle(id=name, namespace=kubectl.namespace, context=kubectl.context))
        try:
            kubectl.create(others)
            (uid,) = kubectl.create([manifests.job()])
            owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}  # They go when it does.
            kubectl.call("patch", *own, f"--patch={json.dumps({'metadata': {'ownerReferences': [owner]}})}")
        except BaseException:
            try:
                kubectl.call("delete", f"job/{name}", *own, "--ignore-not-found", "--wait=false")
            except CommandError:
                say(f"relight: parts of it may be left. To remove them: kubectl delete job,service,secret {name}")
            raise
        register(job, name)

    def statuses(self, jobs: Sequence[Job]) -> list[SchedulerStatus]:
        """Ask only about jobs that have recorded no end: a list of old jobs must not wait for a cluster."""
        statuses: dict[Job, SchedulerStatus] = {}
        for kubectl, neighbours in itertools.groupby((job for job in jobs if not job.read_state().ended), _kubectl_of):
            kubectl, own = kubectl.usable_here(), list(neighbours)
            warnings = functools.cache(functools.partial(warning_events, kubectl))
            views = ClusterView.of_each(kubectl, [job.id for job in own])
            statuses |= {job: _with_history(job, view.status(warnings)) for job, view in zip(own, views, strict=True)}
        return [statuses.get(job, SchedulerStatus(phase="over")) for job in jobs]

    def stop(self, job: Job, scheduler: SchedulerStatus, *, force: bool) -> None:
        if force:
            PodFiles(job).mark_killed()
        delete_job(_kubectl_of(job).usable_here(), job.id, force=force)

    def on_node(self, job: Job, node: str | None, *, terminal: bool) -> list[str]:
        kubectl = _kubectl_of(job).usable_here()
        pods = [pod for pod in ClusterView.of_each(kubectl, [job.id])[0].pods if pod.phase == "Running"]
        for pod in pods:
            if (node or "0") in (str(pod.index), f"{job.id}-{pod.index}", pod.name, pod.node):
                return kubectl.command("exec", "--stdin", *["--tty"] * terminal, "-c", CONTAINER, pod.name, "--")
        raise CommandError(f"job {job.id} has no node {node}: its pods are {listed(sorted(pod.index for pod in pods))}")

    def allocation(self, job: Job) -> KubernetesAllocation:
        return KubernetesAllocation(job)

    def this_node(self) -> tuple[int, str]:
        return int(os.environ.get("JOB_COMPLETION_INDEX", 0)), socket.gethostname()


def find_namespace(pods: PodOptions) -> str:
    """Return the namespace in which the claim is. Raises CommandError without kubectl, the claim or the right."""
    claims = Kubectl(pods.namespace).get("persistentvolumeclaims")
    by_name = {claim["metadata"]["name"]: claim for claim in claims}
    if pods.claim not in by_name:
        where = f"namespace {pods.namespace}" if pods.namespace else "kubectl's namespace"
        others = f"It has {listed(list(by_name))}." if by_name else "It has none. --namespace names another."
        raise CommandError(f"there is no volume claim {pods.claim} in {where}. {others}")
    return str(by_name[pods.claim]["metadata"]["namespace"])


def warning_events(kubectl: Kubectl) -> list[Resource]:
    with suppress(CommandError):
        return kubectl.get("events", "--field-selector=type=Warning")
    return []


def delete_job(kubectl: Kubectl, name: str, *, force: bool) -> None:
    """Delete the Job, whose pods then get SIGTERM. With `force` they get next to no time to save."""
    if force:
        kubectl.call("delete", "pods", f"--selector={NAME_LABEL}={name}", "--grace-period=1", "--wait=false")
    kubectl.call("delete", "job", name, "--ignore-not-found", "--wait=false")


def _with_history(job: Job, status: SchedulerStatus) -> SchedulerStatus:
    """Add why the job has to wait again. The cluster forgets an evicted pod at once."""
    if status.phase == "waiting" and job.read_state().stop_reason == "evicted":
        return replace(status, reason=f"It has {LOST_A_POD}. {status.reason}")
    return status


def _shown(manifests: Manifests) -> str:
    return as_yaml([manifests.service(), manifests.job()])


def _kubectl_of(job: Job) -> Kubectl:
    handle = job.read_handle()
    return Kubectl(handle.namespace, handle.context)


def _new_name(job: Job) -> str:
    title = re.findall(r"[a-z0-9]+", job.run.path.name.lower()[:_MAX_TITLE])
    return "-".join(["relight", *title, os.urandom(3).hex()])
