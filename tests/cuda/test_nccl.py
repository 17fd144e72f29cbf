"""Ranks over NCCL, whose collectives wait on the device and not on the host. Two ranks need the stand-in."""

import json
import signal

import pytest
import torch
from safetensors.torch import load_file

from support import ranks
from support.commands import RELIGHT, wait_until
from support.protected import assert_same

pytestmark = pytest.mark.slow

SCRIPT = """
    import torch.distributed as dist
    rank = int(os.environ["RANK"])
    torch.cuda.set_device(rank)
    dist.init_process_group("nccl")
    model = nn.Sequential(nn.Embedding(9, {width}), nn.Linear({width}, {width}), nn.BatchNorm1d({width})).cuda()
    if {sharded}:
        from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
        parallel = fully_shard(model, **({{"offload_policy": CPUOffloadPolicy()}} if {sharded} == 2 else {{}}))
    else:
        parallel = nn.parallel.DistributedDataParallel(model, [rank])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches, run = DataLoader((torch.arange(24) + rank) % 9, 2), None
    if {resumable}:
        import relight
        run = relight.Run(model=parallel, optimizer=optimizer)
    for step, ids in enumerate(run.batches(batches) if run else batches):
        step = run.step if run else step
        if step == 7 and not run and not rank:
            bias = model[1].bias.detach()
            torch.save(getattr(bias, "_local_tensor", bias).cpu(), "bias.pt")
        {each_step}
        parallel(ids.cuda(non_blocking=True)).pow(3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    bias = model[1].bias.detach()
    os.write(1, f"{{getattr(bias, '_local_tensor', bias).sum().item()!r}}\\n".encode())
    dist.destroy_process_group()
"""
SETTINGS = {"CUDA_HOST_GPUS": "2", **ranks.ON_LOOPBACK}
two_ranks = pytest.mark.stand_in
either_wrapper = pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])


@pytest.fixture
def command(write):
    def written(each_step="pass", *options, nproc=2, sharded=False, resumable=False, width=4):
        script = write(SCRIPT.format(**locals()))
        return [*RELIGHT, "run", "--nproc", nproc, "--snapshot-every", 5, *options, script]

    return written


def assert_step_7_was_saved(project, result):
    checkpoint = project.report()["checkpoint"]
    assert checkpoint["step"] == 7, result.stderr
    own_part = torch.load(project.path / "bias.pt")
    assert_same(load_file(checkpoint["weights"])["1.bias"][: len(own_part)], own_part)


@either_wrapper
def test_one_rank_is_killed_and_goes_on(sharded, project, command):
    options = {"nproc": 1, "sharded": sharded, "resumable": True}
    whole = project.call(command(**options), env=SETTINGS)
    kill = "step == 7 and once('killed') and os.kill(os.getpid(), signal.SIGKILL)"
    killed = project.call(command(kill, **options), env=SETTINGS)
    assert "restarting from step 5" in killed.stderr
    assert (killed.returncode, killed.stdout) == (0, whole.stdout), killed.stderr


@two_ranks
@pytest.mark.parametrize("sharded", [0, 1, 2], ids=["DDP", "FSDP2", "FSDP2 offloaded"])
def test_the_ranks_skip_a_bad_batch_together(sharded, project, command):
    bad_batch = "ids += 9 * (step == 7 and rank == 1)"
    result = project.call(command(bad_batch, "--on-bad-batch", "skip", sharded=sharded), env=SETTINGS)
    assert result.returncode == 0, result.stderr
    (incident,) = project.report()["incidents"]
    assert (incident["rank"], incident["step"], incident["action"]) == (1, 7, "skipped")
    assert sharded or len(set(result.stdout.split())) == 1


@two_ranks
@either_wrapper
def test_an_error_on_another_rank_loses_no_step(sharded, project, command):
    result = project.call(command("assert (step, rank) != (7, 1)", sharded=sharded), env=SETTINGS)
    assert (result.returncode, project.report()["incidents"][0]["rank"]) == (1, 1), result.stderr
    assert_step_7_was_saved(project, result)


@two_ranks
@either_wrapper
def test_a_hang_names_the_rank_and_loses_no_step(sharded, project, command):
    hang = "time.sleep(1000 * ((step, rank) == (7, 1)))"
    result = project.call(command(hang, "--hang-timeout", 3, sharded=sharded), env=SETTINGS)
    incident = project.report()["incidents"][0]
    assert (result.returncode, incident["cause"], incident["rank"]) == (124, "hang", 1), result.stderr
    assert ("all_gather" if sharded else "broadcast") in json.dumps(incident)
    assert_step_7_was_saved(project, result)


@two_ranks
def test_ctrl_c_finds_a_rank_whose_device_waits_for_the_other(project, command):
    waits = "dist.all_reduce(torch.zeros(1).cuda()) if not rank else None; open(f'at-{rank}', 'x'); time.sleep(1000)"
    process = project.start(command(f"if step == 7: {waits}"), env=SETTINGS)
    wait_until(lambda: len(list(project.path.glob("at-*"))) == 2, "both ranks have reached step 7")
    process.send_signal(signal.SIGINT)
    result = project.finish(process)
    assert project.report()["status"] == "interrupted", result.stderr
    assert_step_7_was_saved(project, result)


@two_ranks
def test_an_update_that_is_stuck_on_the_device_is_not_saved(project, command):
    in_update = "optimizer.register_step_post_hook(lambda *_: dist.all_reduce(torch.zeros(1).cuda()))"
    each_step = f"(step, rank) == (6, 0) and {in_update}; assert (step, rank) != (7, 1)"
    result = project.call(command(each_step), env=SETTINGS)
    assert project.report()["checkpoint"]["step"] == 5, result.stderr
    assert "That is the last snapshot: not all ranks could save their present state." in result.stderr


@two_ranks
def test_sharded_state_resumes_within_the_memory_of_the_training(project, command):
    peak = "os.write(2, f'peak {torch.cuda.max_memory_allocated()}\\n'.encode())"
    each_step = f"if step == 7: {peak}; dist.barrier(); once(f'killed-{{rank}}') and os.kill(os.getpid(), 9)"
    result = project.call(command(each_step, sharded=True, resumable=True, width=512), env=SETTINGS)
    assert (result.returncode, "restarting from step 5" in result.stderr) == (0, True), result.stderr
    trained, *_, resumed = (int(line.split()[1]) for line in result.stderr.splitlines() if line.startswith("peak"))
    assert resumed <= 1.02 * trained
