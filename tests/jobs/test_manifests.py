"""What is sent to Kubernetes, and answers that the test cluster cannot give."""

import pytest
import yaml

import relight
from relight.jobs.backends.kubernetes.reasons import ClusterView, Pod

TEMPLATE = """
    apiVersion: v1
    kind: Pod
    metadata: {name: mine, annotations: {a: b}}
    spec:
      terminationGracePeriodSeconds: 600
      restartPolicy: Always
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms: [{matchExpressions: [{key: zone, operator: Exists}]}]
      initContainers: [{name: fetch, env: [{name: GIT_TOKEN, value: planted-in-another-container}]}]
      containers:
        - name: main
          env: [{name: DATASET, value: "1e3"}, {name: HF_TOKEN, value: planted-in-the-template}]
          resources: {limits: {memory: 1Gi, rdma/ib: 1}}
"""


def test_a_dry_run_needs_no_cluster_and_lays_the_options_over_the_template(jobs, project, monkeypatch, capsys):
    monkeypatch.setenv("PATH", str(project.path / "absent"))
    monkeypatch.setenv("WANDB_API_KEY", "planted-in-a-variable")
    options = {"image": "a:1", "volume": "shared:/absent", "namespace": "lab", "label": ["queue=y"], "nodes": 3}
    options |= {"gpus": "a100:2", "memory": "8G", "pod_template": project.write(TEMPLATE, "pod.yaml"), "dry_run": True}
    text = relight.submit(project.write(""), "$(HOME)", "--token=planted-in-an-argument", on="kubernetes", **options)
    assert "planted" not in text
    assert "there is no /absent here" in capsys.readouterr().err
    service, job = yaml.safe_load_all(text)
    pod, name = job["spec"]["template"], job["metadata"]["name"]
    (container,) = pod["spec"]["containers"]
    assert (service["metadata"], service["spec"]["clusterIP"]) == (job["metadata"], "None")
    assert (job["metadata"]["namespace"], job["spec"]["completions"], pod["spec"]["subdomain"]) == ("lab", 3, name)
    assert (pod["metadata"]["labels"]["queue"], pod["metadata"]["annotations"]) == ("y", {"a": "b"})
    assert (pod["spec"]["terminationGracePeriodSeconds"], pod["spec"]["restartPolicy"]) == (600, "Never")
    assert container["args"][-4:] == ["--nproc=2", "train.py", "$$(HOME)", "$(_RELIGHT_ARGUMENT_4_SECRET)"]
    assert container["resources"]["limits"] == {"memory": "8192Mi", "rdma/ib": 1, "nvidia.com/gpu": "2"}
    assert 'value: "1e3"' in text
    assert pod["spec"]["initContainers"][0]["env"][0]["valueFrom"]["secretKeyRef"]["name"] == name
    (term,) = pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
        "nodeSelectorTerms"
    ]
    assert [each["key"] for each in term["matchExpressions"]] == ["zone", "nvidia.com/gpu.product"]
    assert "NVIDIA-A100-SXM4-80GB" in term["matchExpressions"][1]["values"]


def test_a_gpu_type_is_added_to_a_template_whose_affinity_is_empty(jobs, project):
    options = {"image": "a:1", "volume": "shared:/absent", "pod_template": project.write("spec: {affinity: }", "p")}
    text = relight.submit(project.write(""), on="kubernetes", gpus="h100:1", dry_run=True, **options)
    assert "NVIDIA-H100-PCIe" in text


def ended(**fields):
    return {"containerStatuses": [{"name": "relight", "state": {"terminated": fields}}]}


@pytest.mark.parametrize(
    ("status", "has_failed", "words", "cause"),
    [
        (ended(reason="OOMKilled", exitCode=137), True, "more memory than its limit", "host-out-of-memory"),
        (ended(reason="OOMKilled", exitCode=137), False, "(OOMKilled). Kubernetes replaces it", "killed"),
        (ended(reason="OOMKilled", exitCode=1), True, "ended with exit code 1.", "killed"),
        ({"reason": "Evicted", "message": "The node was low on memory."}, False, "low on memory. (Evicted)", "killed"),
    ],
)
def test_pods_that_their_node_has_ended(status, has_failed, words, cause):
    pod = Pod(
        {"metadata": {"name": "a-0", "creationTimestamp": "1"}, "spec": {}, "status": status | {"phase": "Failed"}}
    )
    conditions = [{"type": "Failed", "status": "True"}] * has_failed
    job = {"metadata": {"name": "a"}, "spec": {"completions": 1}, "status": {"conditions": conditions}}
    found = ClusterView(job, [pod]).status(list)
    assert (found.phase, words in found.reason, found.cause) == ("over" if has_failed else "waiting", True, cause)
