"""A Slurm cluster of two nodes on this machine, each with two GPUs that are only names."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from support.commands import wait_until
from support.services import start_daemon, stop_daemon, unavailable

_CONFIGURATION = """\
ClusterName=lab
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
AuthType=auth/munge
# A requeued job waits until its old credential has expired, which takes two minutes by default.
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=256
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1,bf_interval=2
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
ReturnToService=2
KillWait=60
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=8 RealMemory=8000 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=8 RealMemory=8000 Gres=gpu:2
PartitionName=main Nodes=n1,n2 Default=YES MaxTime=60 PriorityTier=2 PreemptMode=OFF
PartitionName=spare Nodes=n1,n2 MaxTime=60 PriorityTier=1 GraceTime=120
PartitionName=abrupt Nodes=n1,n2 MaxTime=60 PriorityTier=1
"""


class Slurm:
    def __init__(self, network):
        if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
            unavailable("Slurm is not installed")
        if not network.is_private or os.geteuid():
            unavailable("the test cluster needs root and iproute2, for a network namespace")
        self._folder = folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # Short: it holds sockets.
        for name in ("state", "n1", "n2"):
            (folder / name).mkdir()
        # Slurm sets CUDA_VISIBLE_DEVICES only for character devices.
        (folder / "gpu0").symlink_to("/dev/null")
        (folder / "gpu1").symlink_to("/dev/zero")
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-1]\n")
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\nCgroupAutomount=no\n")
        (folder / "slurm.conf").write_text(
            _CONFIGURATION.format(folder=folder, host=socket.gethostname().split(".")[0])
        )
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        self.variables = {"SLURM_CONF": str(folder / "slurm.conf"), "GLOO_SOCKET_IFNAME": "lo"}
        self._environment = {"PATH": os.environ["PATH"], **self.variables}
        self._daemons = []

    def start(self):
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        options = [f"--{option}={self._folder}/munge.{suffix}" for option, suffix in files.items()]
        self._start("munged", "--foreground", "--force", *options)
        wait_until((self._folder / "munge.socket").exists, "munge listens")
        self._start("slurmctld", "-D", "-c")
        self._controller = self._daemons[-1]
        self._start("slurmd", "-D", "-N", "n1")
        self._start("slurmd", "-D", "-N", "n2")
        _poll(self._is_idle, "both nodes are idle")

    def call(self, *command):
        words = [str(word) for word in command]
        return subprocess.run(words, env=self._environment, capture_output=True, text=True, check=True).stdout.strip()

    def impatient(self):
        """The variables with which Slurm's commands give up on a silent controller after two seconds, and not ten."""
        (self._folder / "impatient.conf").write_text(f"Include {self._folder}/slurm.conf\nMessageTimeout=2\n")
        return {"SLURM_CONF": str(self._folder / "impatient.conf")}

    @contextmanager
    def silent(self):
        """The controller takes requests meanwhile, and carries them out afterwards."""
        self._controller.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._controller.send_signal(signal.SIGCONT)

    def wait_for(self, job, value, field="State"):
        _poll(lambda: self.call("squeue", "-h", "-t", "all", "-j", job, "-O", field) == value, f"{job} has {value}")

    def empty(self):
        for job in self.call("squeue", "-h", "-o", "%A").split():
            subprocess.run(["scancel", job], env=self._environment, capture_output=True)
        self.wait_until_empty()

    def wait_until_empty(self):
        _poll(lambda: not self.call("squeue", "-h"), "the queue is empty")

    def stop(self):
        for daemon in reversed(self._daemons):
            stop_daemon(daemon)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _start(self, *command):
        self._daemons.append(start_daemon(command, self._folder / "log", self._environment))

    def _is_idle(self):
        assert all(daemon.poll() is None for daemon in self._daemons), (self._folder / "log").read_text()
        try:
            return self.call("sinfo", "-h", "-p", "main", "-t", "idle", "-o", "%D") == "2"
        except subprocess.CalledProcessError:
            return False


def _poll(condition, what):
    """Each look starts a process."""
    wait_until(lambda: condition() or time.sleep(0.25), what)
