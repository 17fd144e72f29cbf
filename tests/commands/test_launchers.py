"""Two ranks under each real launcher, in a network that has only loopback."""

import os
import signal
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from support.commands import CHECKOUT, RELIGHT, Project, is_gone, wait_until
from support.ranks import TORCHRUN, processes_in
from support.services import free_port, unavailable
from support.services.slurm import Slurm

pytestmark = [pytest.mark.slow, pytest.mark.cold]

PROGRAMS = Path(sys.executable).parent
MPI, DEEPSPEED = CHECKOUT / "build" / "mpi", CHECKOUT / "build" / "deepspeed"
VARIABLES = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1", "DS_ACCELERATOR": "cpu"}

COMMON = """
import os, sys, time
import torch, torch._dynamo  # Forks then need not.
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

task = os.environ["TASK"]

def make():
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(64, 4), torch.randint(3, (64,)))
    if task == "bad":
        data.tensors[1][41] = 7  # rank 1, step 5
    return nn.Linear(4, 3), DataLoader(data, 4, sampler=DistributedSampler(data, shuffle=False))

def after_step(step):
    if task == "long" and step == 5:
        open(f"pid-{dist.get_rank()}", "w").write(f"{os.getpid()}\\n")
    if task == "hang" and step == 5 and dist.get_rank() == 1:
        time.sleep(600)
    time.sleep(0.01)

def show(model):
    if dist.get_rank() == 0:
        print("weights", model.weight.tolist(), flush=True)

epochs = 10_000 if task == "long" else 1
"""
DDP = f"""{COMMON}
def work(rank=None):
    tells = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ.get("SLURM_PROCID") or rank
    where = {{}} if tells is None else dict(init_method=f"file://{{os.getcwd()}}/store", rank=int(tells), world_size=2)
    dist.init_process_group("gloo", **where)
    model, loader = make()
    parallel, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    for epoch in range(epochs):
        for step, (x, y) in enumerate(loader, 1):
            optimizer.zero_grad()
            nn.functional.cross_entropy(parallel(x), y).backward()
            optimizer.step()
            after_step(step)
    show(model)
    dist.barrier()
    dist.destroy_process_group()

if __name__ == "__main__":
    if sys.argv[1:] in (["spawn"], ["fork"]):
        torch.multiprocessing.start_processes(work, nprocs=2, start_method=sys.argv[1])
    else:
        work()
"""
LIGHTNING = f"""{COMMON}
import lightning

class Module(lightning.LightningModule):
    def setup(self, stage):
        self.layer, self.loader = make()
    def train_dataloader(self):
        return self.loader
    def training_step(self, batch):
        return nn.functional.cross_entropy(self.layer(batch[0]), batch[1])
    def on_train_batch_end(self, *_):
        after_step(self.global_step)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)

module = Module()
lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=epochs, barebones=True).fit(module)
show(module.layer)
"""


class Launch:
    """Starts the script under one launcher, with relight before the launcher or inside it."""

    def __init__(self, name, project, request):
        self.project, self._variables, python = project, dict(VARIABLES), sys.executable
        project.write(LIGHTNING if name == "lightning" else DDP)
        launcher, _, where = name.partition(" ")
        before, after = [], [python, "train.py"]
        match launcher:
            case "torchrun":
                before, after = [PROGRAMS / "torchrun", *TORCHRUN[3:], "--nproc-per-node=2"], ["train.py"]
            case "spawn" | "fork":
                after = ["train.py", launcher]
            case "accelerate":
                self._variables["ACCELERATE_USE_CPU"] = "0"
                options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
                before, after = [PROGRAMS / "accelerate", "launch", *options], ["train.py"]
            case "deepspeed":
                self._need(DEEPSPEED, "DeepSpeed")
                self._variables["PYTHONPATH"] = str(DEEPSPEED)
                options = ["--num_accelerators=2", f"--master_port={free_port()}", "--no_local_rank"]
                before, after = [DEEPSPEED / "bin" / "deepspeed", *options], ["train.py"]
            case "mpirun":
                self._need(MPI, "Open MPI")
                before = [
                    MPI / "bin" / "mpirun",
                    "--allow-run-as-root",
                    "--oversubscribe",
                    "--bind-to",
                    "none",
                    "-n",
                    "2",
                ]
            case "srun":
                self._variables |= request.getfixturevalue("cluster").variables
                before = ["srun", "--ntasks=2", "--mem=2G"]
        self._is_inside, self._before, self._after = where == "inside", before, after

    def start(self, task, *options):
        relight = [*RELIGHT, "run", *options]
        command = [*self._before, *relight] if self._is_inside else [*relight, *self._before]
        return self.project.start([*command, *self._after], env={**self._variables, "TASK": task})

    def run(self, task, *options):
        return self.project.finish(self.start(task, *options))

    def ranks_under_way(self):
        files = [self.project.path / f"pid-{rank}" for rank in (0, 1)]
        wait_until(lambda: all(file.exists() and file.read_text() for file in files), "both ranks train")
        return [psutil.Process(int(file.read_text())) for file in files]

    def report(self):
        """Returns the report, once it has checked that there is one run, one training, and no process left."""
        wait_until(lambda: not processes_in(self.project), "every process has ended")
        report = self.project.report()
        assert len(list(self.project.path.glob("relight-runs/**/run.json"))) == 1
        assert [training["ranks"] for training in report["trainings"]] == [2]
        return report

    def _need(self, folder, what):
        if not folder.exists():
            unavailable(f"{what} is not installed")


@pytest.fixture(scope="module")
def cluster(loopback_only):
    with loopback_only.entered():
        (slurm := Slurm(loopback_only)).start()
    yield slurm  # Not from inside: this outlives the test that has entered before, and would end by going back in.
    with loopback_only.entered():
        slurm.stop()


@pytest.fixture
def launch(request, project, loopback_only):
    with loopback_only.entered():
        yield Launch(request.param, project, request)


def under(*names):
    return pytest.mark.parametrize("launch", names, indirect=True)


LAUNCHERS = ("torchrun", "spawn", "lightning", "accelerate", "deepspeed", "mpirun", "srun")


def printed_weights(result):
    return [line for line in result.stdout.splitlines() if line.startswith("weights")]


@pytest.fixture(scope="module")
def weights_without_relight(tmp_path_factory, loopback_only):
    """The same under every launcher."""
    project = Project(tmp_path_factory.mktemp("plain"))
    with loopback_only.entered():
        (line,) = printed_weights(project.python(project.write(DDP), "fork", env={**VARIABLES, "TASK": "healthy"}))
    return line


# Each launcher has a bad label, and one or two of the other tasks: a launch takes 10 to 20 seconds.
@under("torchrun", "spawn", "lightning", "srun inside")
def test_a_healthy_run_is_left_alone(launch, weights_without_relight):
    result = launch.run("healthy")
    assert (result.returncode, printed_weights(result)) == (0, [weights_without_relight]), result.stderr
    assert "relight:" not in result.stdout + result.stderr
    report = launch.report()
    assert (report["status"], report["steps"], report["incidents"], report["checkpoint"]) == ("finished", 8, [], None)
    assert report["protection"]["not_covered"] == []


@under(*LAUNCHERS, "fork", "mpirun inside")
def test_a_bad_label_on_the_last_rank(launch):
    result = launch.run("bad")
    assert result.returncode > 0
    assert result.stderr.count("relight: label out of range on rank 1 at step 5") == 1, result.stderr
    report = launch.report()
    (incident,) = report["incidents"]
    assert (incident["cause"], incident["rank"], incident["samples"]) == ("label-out-of-range", 1, [41])
    assert (report["status"], report["checkpoint"]["step"]) == ("failed", 5)
    assert len(load_file(report["checkpoint"]["weights"])) == 2


@under("torchrun", "lightning", "deepspeed", "mpirun", "srun")
def test_sigterm_to_the_command_saves_the_present_step(launch):
    process = launch.start("long", "--snapshot-every=1000")
    ranks = launch.ranks_under_way()
    process.terminate()
    result = launch.project.finish(process)
    assert all(map(is_gone, ranks))
    report = launch.report()
    assert (report["status"], report["incidents"]) == ("interrupted", []), result.stderr
    assert report["checkpoint"]["step"] == report["steps"] >= 5
    assert f"To resume from step {report['steps']}: relight resume" in result.stderr


@under("spawn", "accelerate", "mpirun", "srun")
def test_sigkill_of_a_rank(launch):
    process = launch.start("long", "--snapshot-every=2")
    os.kill(launch.ranks_under_way()[1].pid, signal.SIGKILL)
    result = launch.project.finish(process)
    assert result.returncode != 0
    report = launch.report()
    assert [(each["cause"], each["rank"]) for each in report["incidents"]] == [("killed", 1)], result.stderr
    assert report["status"] == "failed"
    assert report["checkpoint"]["step"] >= 2


@under("fork")
def test_ranks_agree_on_a_skip(launch):
    result = launch.run("bad", "--on-bad-batch=skip")
    assert result.returncode == 0, result.stderr
    report = launch.report()
    assert (report["steps"], [(each["action"], each["rank"]) for each in report["incidents"]]) == (8, [("skipped", 1)])


@under("fork")
def test_a_hang_names_its_rank(launch):
    result = launch.run("hang", "--hang-timeout=3")
    assert result.returncode == 124, result.stderr
    report = launch.report()
    assert [(each["cause"], each["rank"]) for each in report["incidents"]] == [("hang", 1)]
    assert report["checkpoint"]["step"] == 5


@pytest.mark.parametrize("is_shared", [True, False], ids=["one disk", "two disks"])
def test_two_nodes_each_with_its_own_command(is_shared, project, loopback_only):
    project.write(DDP)
    hidden = ["unshare", "--map-root-user", "--mount", "sh", "-ec", 'mount -t tmpfs none node-0; exec "$@"', "sh"]
    (project.path / "node-0").mkdir()
    with loopback_only.entered():
        variables = {**VARIABLES, "TASK": "bad", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"}
        variables["MASTER_PORT"] = str(free_port())
        nodes = []
        for node, before in enumerate([[], [] if is_shared else hidden]):
            command = [*RELIGHT, "run", f"--dir=node-{node}", "env", f"RANK={node}", sys.executable, "train.py"]
            nodes.append(project.start([*before, *command], env=variables))
    results = [project.finish(node) for node in nodes]
    assert all(result.returncode for result in results)
    assert ("cannot see rank 0's run folder" in results[1].stderr) != is_shared
    assert project.report("node-0")["checkpoint"]["step"] == 5
    for node in ("node-0", "node-1") if is_shared else ("node-1",):
        assert [(each["cause"], each["rank"]) for each in project.report(node)["incidents"]] == [
            ("label-out-of-range", 1)
        ]
