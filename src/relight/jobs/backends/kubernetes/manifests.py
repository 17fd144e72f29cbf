"""Writes a job's Job, Service and Secret. Whatever the user wrote stands in them as text."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from relight.jobs.backends.kubernetes.kubectl import Resource
from relight.jobs.backends.kubernetes.template import CONTAINER, merged, read_template, variables_in
from relight.jobs.job import Job, Spec
from relight.jobs.request import TIME_TO_SAVE_S, PodOptions, Resources
from relight.util.errors import CommandError
from relight.util.secrets import known_secrets, without_secrets

PYTHON = "python3"  # the image's own
NAME_LABEL = "relight/job"
ADDRESS_VARIABLE = "_RELIGHT_POD_IP"
EXIT_CODE_TO_RESTART = 75  # "Saved: start me again." After 0, Kubernetes would count the pod's work as done.
EXIT_CODE_OF_A_KILL = 137
_MAX_KILLS = 3
_KEPT_AFTER_THE_END_S = 7 * 86400
_GPU, _GPU_LABEL = "nvidia.com/gpu", "nvidia.com/gpu.product"
# The label has the card's whole name, and a selector matches no part of one.
_GPU_PRODUCTS = {
    "v100": ["Tesla-V100-SXM2-16GB", "Tesla-V100-SXM2-32GB", "Tesla-V100-PCIE-16GB", "Tesla-V100-PCIE-32GB"],
    "a100": ["NVIDIA-A100-SXM4-40GB", "NVIDIA-A100-SXM4-80GB", "NVIDIA-A100-PCIE-40GB", "NVIDIA-A100-80GB-PCIe"],
    "h100": ["NVIDIA-H100-80GB-HBM3", "NVIDIA-H100-PCIe", "NVIDIA-H100-NVL"],
    "h200": ["NVIDIA-H200", "NVIDIA-H200-NVL"],
}


class Manifests:
    """The objects of one job. Credentials among the arguments and the template's variables go into the Secret alone."""

    def __init__(self, name: str, job: Job, spec: Spec, run_arguments: Sequence[str]) -> None:
        assert spec.request.pods
        self._name, self._request, self._pods = name, spec.request, spec.request.pods
        self._hidden: dict[str, str] = {}
        self._labels = {**self._pods.labels, "app.kubernetes.io/managed-by": "relight", NAME_LABEL: name}
        words = [*map(_text, [spec.runtime.entry, "pod", str(job.path), "--"]), *self._arguments(run_arguments)]
        self._pod = self._pod_template(words)

    def job(self) -> Resource:
        def on_exit(action: str, operator: str, *codes: int) -> dict[str, Any]:
            exits = {"containerName": CONTAINER, "operator": operator, "values": codes}
            return {"action": action, "onExitCodes": exits}

        rules = [
            {"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]},
            on_exit("Ignore", "In", EXIT_CODE_TO_RESTART),
            on_exit("FailJob", "NotIn", EXIT_CODE_OF_A_KILL),
        ]
        spec = {
            "completionMode": "Indexed",
            "completions": self._request.nodes,
            "parallelism": self._request.nodes,
            "backoffLimit": _MAX_KILLS,
            "podFailurePolicy": {"rules": rules},
            "ttlSecondsAfterFinished": _KEPT_AFTER_THE_END_S,
            "template": self._pod,
        }
        return {"apiVersion": "batch/v1", "kind": "Job", "metadata": self._metadata(), "spec": spec}

    def service(self) -> Resource:
        """Return the Service, by which pod N has the name `JOB-N.JOB`."""
        spec = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {NAME_LABEL: self._name}}
        return {"apiVersion": "v1", "kind": "Service", "metadata": self._metadata(), "spec": spec}

    def secret(self, variables: Mapping[str, str]) -> Resource:
        """Return the Secret that holds the pods' variables. It is never printed or written to a file."""
        data = {**variables, **self._hidden}
        return {"apiVersion": "v1", "kind": "Secret", "metadata": self._metadata(), "stringData": data}

    def _metadata(self) -> dict[str, Any]:
        fields = {"name": self._name, "namespace": self._pods.namespace, "labels": self._labels}
        return {key: value for key, value in fields.items() if value}

    def _arguments(self, arguments: Sequence[str]) -> list[str]:
        words = []
        for number, (argument, shown) in enumerate(zip(arguments, without_secrets(arguments), strict=True)):
            words.append(_text(argument))
            if shown != argument:
                self._hidden[variable := f"_RELIGHT_ARGUMENT_{number}_SECRET"] = argument
                words[-1] = f"$({variable})"
        return words

    def _pod_template(self, words: list[str]) -> Resource:
        container = {
            "name": CONTAINER,
            "image": self._pods.image,
            "command": [PYTHON],
            "args": words,
            "env": [{"name": ADDRESS_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}],
            "envFrom": [{"secretRef": {"name": self._name}}],
            "resources": _resources(self._request),
            "volumeMounts": [{"name": "relight-volume", "mountPath": path} for path in self._pods.mount_paths],
            "terminationMessagePolicy": "FallbackToLogsOnError",
        }
        volume = {"name": "relight-volume", "persistentVolumeClaim": {"claimName": self._pods.claim}}
        spec = {"restartPolicy": "Never", "subdomain": self._name, "containers": [container], "volumes": [volume]}
        pod: Resource = merged(self._users_template(self._pods), {"metadata": {"labels": self._labels}, "spec": spec})
        if kind := self._request.gpu_type:
            _require_gpu_type(pod["spec"], kind)
        return pod

    def _users_template(self, pods: PodOptions) -> Any:
        """Return the defaults that `--pod-template` may change, with its changes."""
        template = read_template(pods.template) if pods.template else {}
        for entry in variables_in(template):
            if known_secrets(variables={entry["name"]: (value := str(entry.get("value", "")))}):
                self._hidden[key := f"_RELIGHT_TEMPLATE_{len(self._hidden)}_SECRET"] = value
                entry["valueFrom"] = {"secretKeyRef": {"name": self._name, "key": key}}
                del entry["value"]
        spec = {
            "terminationGracePeriodSeconds": TIME_TO_SAVE_S,
            # The run folder is private to its owner, and the submitter has to read what the pods write.
            "securityContext": {"runAsUser": os.getuid(), "runAsGroup": os.getgid()},
            "enableServiceLinks": False,
            # Loaders pass their batches through /dev/shm, which would have 64 MiB.
            "containers": [{"name": CONTAINER, "volumeMounts": [{"name": "relight-shm", "mountPath": "/dev/shm"}]}],
            "volumes": [{"name": "relight-shm", "emptyDir": {"medium": "Memory"}}],
        }
        return merged({"spec": spec}, template)


def _text(word: str) -> str:
    """Escape a word for a container's command, in which Kubernetes would expand `$(NAME)`."""
    if re.search(r"[\ud800-\udfff]", word):
        raise CommandError(f"Kubernetes takes only UTF-8 in a command, and {without_secrets([word])[0]!a} is not")
    return word.replace("$", "$$")


def _resources(request: Resources) -> dict[str, Any]:
    amounts = {"cpu": request.cores, "memory": request.memory_mib and f"{request.memory_mib}Mi", _GPU: request.gpus}
    asked = {name: str(amount) for name, amount in amounts.items() if amount}
    return {"requests": asked, "limits": asked} if asked else {}


def _require_gpu_type(spec: Resource, kind: str) -> None:
    """Add the type to each of the alternatives that the template may have."""
    products = _GPU_PRODUCTS.get(kind.lower(), [f"NVIDIA-{kind.upper()}", f"Tesla-{kind.upper()}"])
    for key in ("affinity", "nodeAffinity", "requiredDuringSchedulingIgnoredDuringExecution"):
        spec[key] = spec.get(key) or {}  # A key with nothing under it is None.
        spec = spec[key]
    is_of_type = {"key": _GPU_LABEL, "operator": "In", "values": [kind, *products]}
    spec["nodeSelectorTerms"] = [
        term | {"matchExpressions": [*(term.get("matchExpressions") or ()), is_of_type]}
        for term in spec.get("nodeSelectorTerms") or [{}]
    ]
