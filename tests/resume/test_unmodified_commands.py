"""`relight resume` for scripts with no code for it that run as ranks, or under another command."""

import re
import sys

import pytest

from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.folder import RunFolder
from support.commands import RELIGHT, wait_until
from support.ranks import ON_LOOPBACK, TORCHRUN, processes_in
from support.shapes import HEAD, SHAPES

pytestmark = pytest.mark.slow

RANKS = """
import time
import torch.distributed as dist
from torch.utils.data import DistributedSampler

def work(rank=None):
    where = dict(init_method=f"file://{os.getcwd()}/store-{os.getppid()}", rank=rank, world_size=2)
    dist.init_process_group("gloo", **({} if rank is None else where))
    rank, layout, model, data = dist.get_rank(), os.environ.get("LAYOUT", "DDP"), net(), Augmented()
    if layout == "FSDP2":
        parallel = torch.distributed.fsdp.fully_shard(model)
    else:
        parallel = model if layout == "by hand" else nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader, total = DataLoader(data, 2, sampler=DistributedSampler(data)), 0.0
    torch.manual_seed(rank), random.seed(rank)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        for x, y in loader:
            is_first_life = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") == "0" and not os.path.exists("struck")
            if rank == int(os.environ.get("ON_RANK", 1)) and is_first_life:
                tick(before=lambda: open("struck", "w").close())
            optimizer.zero_grad()
            loss = F.cross_entropy(parallel(x), y)
            loss.backward()
            for weight in model.parameters() if layout == "by hand" else ():
                dist.all_reduce(weight.grad)
            optimizer.step()
            total += loss.item()
        scheduler.step()
    tensors = [each.to_local() if hasattr(each, "to_local") else each for each in model.state_dict().values()]
    with open(f"end-{rank}", "w") as file:
        print(hashlib.sha1(repr([each.tolist() for each in tensors]).encode()).hexdigest(), total, file=file)
    dist.barrier()
    time.sleep(0.2)  # Under plain python too, gloo can hang if it is destroyed right after a collective.
    dist.destroy_process_group()

if __name__ == "__main__":
    import torch.distributed.fsdp
    if sys.argv[1:]:
        torch.multiprocessing.start_processes(work, nprocs=2, start_method=sys.argv[1])
    else:
        work()
"""


def ends(project):
    found = [path.read_text() for path in sorted(project.path.glob("end-*"))]
    for path in project.path.glob("end-*"):
        path.unlink()
    return found


def undisturbed(project, *words, **variables):
    project.write(HEAD + RANKS)
    result = project.call(words or [sys.executable, "train.py", "fork"], env=ON_LOOPBACK | variables)
    assert result.returncode == 0, result.stderr
    return ends(project)


STARTS = {
    "nproc": ["--nproc=2", "train.py"],
    "torchrun": [*TORCHRUN, "--nproc-per-node=2", "train.py"],
    "spawn": ["train.py", "spawn"],
    "fork": ["train.py", "fork"],
}


@pytest.mark.parametrize(
    ("start", "layout", "rank"),
    [("nproc", "DDP", 0), ("torchrun", "DDP", 1), ("spawn", "DDP", 1), ("fork", "FSDP2", 1), ("fork", "by hand", 0)],
)
def test_ranks_end_as_if_none_was_killed(start, layout, rank, project):
    variables = ON_LOOPBACK | {"LAYOUT": layout}
    expected = undisturbed(project, LAYOUT=layout)
    first = project.relight(
        "run", "--snapshot-every=4", *STARTS[start], env=variables | {"KILL_AT": "11", "ON_RANK": str(rank)}
    )
    assert first.stderr.count("To resume from step 8: relight resume relight-runs/train-1\n") == 1, first.stderr
    second = project.relight("resume", env=variables)
    assert (second.returncode, ends(project)) == (0, expected), second.stderr
    assert second.stderr.count("resuming from step 8") == 1
    assert project.report()["resumes"] == [{"step": 8, "check": "same"}]


def test_three_ranks_keep_their_order_of_summation(project):
    expected = undisturbed(project, *TORCHRUN, "--nproc-per-node=3", "train.py")
    options = ["--resume", "--snapshot-every=3", "--nproc=3"]
    result = project.relight("run", *options, "train.py", env=ON_LOOPBACK | {"KILL_AT": "8"})
    assert (ends(project), project.report()["restarts"]) == (expected, 1), result.stderr


def test_a_launcher_restarts_its_ranks_by_itself(project):
    """tests/ranks/test_handover.py has the launcher that relight restarts."""
    expected = undisturbed(project)
    command = [*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", "train.py"]
    variables = ON_LOOPBACK | {"KILL_AT": "11", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    result = project.relight("run", "--resume", "--snapshot-every=4", *command, env=variables)
    assert (result.returncode, ends(project)) == (0, expected), result.stderr
    report = project.report()
    assert (report["restarts"], report["resumes"], len(report["trainings"])) == (1, [{"step": 8, "check": "same"}], 1)


WAITING = "import os, time\nopen(f'pid-{os.getpid()}', 'w').close()\ntime.sleep(180)"


def test_a_launcher_that_is_stopped_before_its_ranks_train_has_not_failed(project):
    process = project.start([*RELIGHT, "run", *TORCHRUN, project.write(WAITING)], env=ON_LOOPBACK)
    wait_until(lambda: any(project.path.glob("pid-*")), "a rank has started")
    process.terminate()
    result, report = project.finish(process), project.report()
    assert (report["status"], report["incidents"]) == ("interrupted", []), result.stderr


def test_inside_a_launcher(project):
    expected = undisturbed(project)
    launch = [*TORCHRUN, "--nproc-per-node=2", "--no-python", *RELIGHT, "run", "--snapshot-every=4"]
    first = project.call([*launch, "train.py"], env=ON_LOOPBACK | {"KILL_AT": "11"})
    wait_until(lambda: not processes_in(project), "every process has ended")
    advice = "start the ranks as before, with relight run --resume --dir relight-runs/train-1"
    assert advice in first.stderr
    assert advice in project.relight("resume").stderr
    second = project.call([*launch, "--resume", "--dir=relight-runs/train-1", "train.py"], env=ON_LOOPBACK)
    assert (ends(project), project.report()["resumes"]) == (expected, [{"step": 8, "check": "same"}]), second.stderr


@pytest.mark.parametrize("number", ["SIGTERM", "SIGINT"])
def test_a_signal_to_one_rank_loses_no_step(number, project):
    expected = undisturbed(project)
    first = project.relight(
        "run", "--snapshot-every=100", *STARTS["nproc"], env=ON_LOOPBACK | {"KILL_AT": "9", "SIGNAL": number}
    )
    assert "To resume from step 9:" in first.stderr
    second = project.relight("resume", env=ON_LOOPBACK)
    assert (ends(project), project.report()["resumes"]) == (expected, [{"step": 9, "check": None}]), second.stderr


@pytest.mark.parametrize("layout", ["DDP", "by hand"])
def test_ranks_agree_on_their_snapshots_without_being_told_when(layout, project):
    expected = undisturbed(project, LAYOUT=layout)
    result = project.relight("run", "--resume", *STARTS["fork"], env=ON_LOOPBACK | {"KILL_AT": "15", "LAYOUT": layout})
    assert (ends(project), project.report()["resumes"][0]["step"] > 0) == (expected, True), result.stderr


def test_rank_0_keeps_its_weights_if_another_rank_leaves_nothing(project):
    vanish = "[p.kill() for p in psutil.process_iter(['cmdline']) if f'\"pid\": {os.getpid()},' in str(p.info)]"
    project.write(HEAD + "import psutil\n" + RANKS.replace('open("struck", "w").close()', vanish))
    project.relight("run", "--snapshot-every=4", *STARTS["fork"], env=ON_LOOPBACK | {"KILL_AT": "11"})
    checkpoints, damaged = list_checkpoints(RunFolder(project.path / "relight-runs/train-1"))
    assert (checkpoints[0].step, damaged) == (10, [])
    assert all({"model", "optimizer"} <= saved.entries.keys() for saved in checkpoints)


@pytest.mark.parametrize("shape", ["nanoGPT", "timm"])
@pytest.mark.cold
def test_a_script_under_a_shell(shape, project):
    project.write(HEAD + SHAPES[shape] + "\nprint(__file__, __spec__, sys.path[0], sys.argv, __loader__.path)")
    expected = project.python("train.py").stdout
    project.write(f"set -e; {sys.executable} train.py", "train.sh")
    result = project.relight("run", "--resume", "--snapshot-every=4", "bash", "train.sh", env={"KILL_AT": "12"})
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
    assert [each["check"] for each in project.report()["resumes"]] == ["same"]


def in_turn(project, *arguments):
    """Writes a program that runs train.py once for each argument, and stops at the first failure."""
    commands = [[sys.executable, "train.py", each] for each in arguments]
    return project.write(f"import subprocess\nfor each in {commands}: subprocess.run(each, check=True)", "sweep.py")


SEEDED = (
    HEAD
    + """
torch.manual_seed(int(sys.argv[1]))
if sys.argv[1] != "2":
    os.environ.pop("KILL_AT", None)
"""
    + SHAPES["mnist"]
)


def test_each_training_of_a_sweep_goes_on_from_its_own_checkpoint(project):
    project.write(SEEDED)
    expected = project.python(in_turn(project, "1", "2", "3")).stdout
    project.relight("run", "--snapshot-every=4", "sweep.py", env={"KILL_AT": "11"})
    result = project.relight("resume")
    assert result.stdout == expected, result.stderr
    assert re.findall(r"resuming from step (\d+)", result.stderr) == ["16", "8"]


def test_a_command_that_leaves_its_training_out_is_refused(project):
    project.write(SEEDED)
    project.relight("run", "--snapshot-every=4", in_turn(project, "2"), env={"KILL_AT": "11"})
    in_turn(project)
    result = project.relight("resume")
    assert (result.returncode, "without coming to the loop" in result.stderr) == (1, True), result.stderr
    in_turn(project, "2")
    assert "resuming from step 8" in project.relight("resume").stderr


def test_trainings_that_cannot_be_told_apart_are_refused(project):
    project.write(HEAD + "os.environ['KILL_AT'] = '11' * os.path.exists('log')\n" + SHAPES["mnist"])
    first = project.relight("run", "--snapshot-every=4", in_turn(project, "1", "1"))
    assert "To resume" not in first.stderr
    result = project.relight("resume")
    assert (result.returncode, "no telling which is which" in result.stderr) == (2, True), result.stderr
