"""A Kubernetes cluster of one node on this machine, which kubernetes.sh starts in namespaces of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.commands import CHECKOUT, wait_until
from support.services import start_daemon, stop_daemon, unavailable
from support.services.network import Network

IMAGE, CLAIM = "localhost/box:1", "shared"
_KUBERNETES, _CONTAINERD = (CHECKOUT / "build" / name for name in ("kubernetes", "containerd"))


class Kubernetes:
    """The user has the role `edit` in the namespaces `team` and `full`. Each has a claim on the folder `volume`."""

    def __init__(self, volume):
        if not (_KUBERNETES / "bin/kubelet").exists() or not (_CONTAINERD / "bin/busybox").exists():
            unavailable("Kubernetes is not installed")
        if os.geteuid() or not shutil.which("ip") or not os.path.isdir("/sys/fs/cgroup/memory"):
            unavailable("the test cluster needs root, iproute2 and cgroup v1")
        self.volume, self._process = volume, None
        self._folder = folder = Path(tempfile.mkdtemp(prefix="k8s-"))  # Short: it holds sockets.
        (folder / "bin").mkdir()
        (folder / "bin/kubectl").symlink_to(_KUBERNETES / "bin/kubectl")
        self.variables = {
            "KUBECONFIG": str(folder / "cluster/user.conf"),
            "KUBECACHEDIR": str(folder / "cache"),
            "PATH": f"{folder}/bin:{os.environ['PATH']}",
        }

    def start(self):
        own = [_KUBERNETES / "bin", *(_CONTAINERD / name for name in ("usr/bin", "usr/sbin", "bin"))]
        variables = {"PATH": os.pathsep.join([*map(str, own), os.environ["PATH"]]), "HOME": str(self._folder)}
        command = ["bash", Path(__file__).with_suffix(".sh"), self._folder / "cluster"]
        self._process = start_daemon(command, self._folder / "log", variables)
        wait_until(self._is_ready, "the cluster is ready")
        self.network = Network(of_process=int((self._folder / "cluster/pid").read_text()))
        with self.network.entered():
            self._furnish()

    def stop(self):
        if self._process:
            stop_daemon(self._process)
        shutil.rmtree(self._folder, ignore_errors=True)

    def kubectl(self, *words, user="user", given=None):
        command = [self._folder / "bin/kubectl", f"--kubeconfig={self._folder}/cluster/{user}.conf", *words]
        done = subprocess.run(command, env=self.variables, input=given, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def get(self, kinds, *options):
        return json.loads(self.kubectl("get", kinds, *options, "--output=json"))["items"]

    def pods(self, job, phase="Running"):
        """Return their names, in the order of their indices."""
        found = self.get("pods", f"--selector=job-name={job}", f"--field-selector=status.phase={phase}")
        return sorted(pod["metadata"]["name"] for pod in found)

    def evict(self, pod):
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}})
        self.kubectl("create", f"--raw=/api/v1/namespaces/team/pods/{pod}/eviction", "--filename=-", given=eviction)

    def suspend(self, job, is_suspended):
        self.kubectl("patch", "job", job, f"--patch={json.dumps({'spec': {'suspend': is_suspended}})}")

    def template(self, prefix):
        """Return a pod template that lends the image the Python environment at `prefix`, and nothing of relight's."""
        folders = dict.fromkeys(["/usr", *map(os.path.realpath, (sys.base_prefix, prefix))])
        container = {
            "name": "any",
            "env": [{"name": "PATH", "value": f"{os.path.realpath(prefix)}/bin:/bin:/usr/bin"}],
            "volumeMounts": [{"name": f"m{n}", "mountPath": path, "readOnly": True} for n, path in enumerate(folders)],
        }
        volumes = [{"name": f"m{n}", "hostPath": {"path": path}} for n, path in enumerate(folders)]
        return {"spec": {"containers": [container], "volumes": volumes}}

    def _furnish(self):
        for words in (
            "create namespace full",
            "create rolebinding team --namespace=full --clusterrole=edit --group=team",
            "create quota none-left --namespace=full --hard=pods=0",
            "create namespace watched",
            "create rolebinding team --namespace=watched --clusterrole=view --group=team",
        ):
            self.kubectl(*words.split(), user="admin")
        size, items = {"storage": "1Gi"}, []
        for namespace in ("team", "full", "watched"):
            volume = {"accessModes": ["ReadWriteMany"], "capacity": size, "hostPath": {"path": str(self.volume)}}
            claim = {"accessModes": ["ReadWriteMany"], "resources": {"requests": size}, "volumeName": namespace}
            items += [
                {"kind": "PersistentVolume", "metadata": {"name": namespace}, "spec": volume},
                {"kind": "PersistentVolumeClaim", "metadata": {"name": CLAIM, "namespace": namespace}, "spec": claim},
            ]
        for item in items:
            namespace = item["metadata"].get("namespace", "team")
            given = json.dumps({"apiVersion": "v1", **item})
            self.kubectl("create", f"--namespace={namespace}", "--filename=-", user="admin", given=given)

    def _is_ready(self):
        assert self._process.poll() is None, (self._folder / "log").read_text()
        return (self._folder / "cluster/ready").exists()
