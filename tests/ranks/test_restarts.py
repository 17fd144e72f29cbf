"""Ranks are really killed, and the run is compared with one that was left alone."""

import json
import os
import random
import signal

import pytest
import torch
from safetensors.torch import load_file

from support.commands import RELIGHT, Project, wait_until
from support.private import saving_every
from support.ranks import ON_LOOPBACK, TORCHRUN, digests, events, processes_in, script, undisturbed, wait_for_step

pytestmark = pytest.mark.slow

KILLS = (8, 4, 8) if "FAULTS" in os.environ else (2, 1, 2)  # `make campaign` makes it 20 restarts.


@pytest.fixture(scope="module")
def undisturbed_pair(tmp_path_factory):
    return undisturbed(Project(tmp_path_factory.mktemp("undisturbed")), 2)


@pytest.mark.parametrize(
    ("sharded", "ranks", "kills", "options"),
    [
        (False, 2, KILLS[0], []),
        (False, 3, KILLS[1], ["--snapshot-every", "3"]),
        (True, 2, KILLS[2], ["--snapshot-every", "1"]),
    ],
    ids=["DDP", "DDP of three", "FSDP2"],
)
def test_after_each_kill_the_ranks_reconnect_and_they_end_bit_identical(sharded, ranks, kills, options, project):
    seeded, steps = random.Random(kills * ranks + sharded), 3 * 60 // ranks
    moments = sorted(seeded.sample(range(2, steps - 8, 5), kills))
    plan = [(step, seeded.randrange(ranks), seeded.uniform(0, 0.01)) for step in moments]
    fault = f"""
        plan, attempt = {plan}, int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        if attempt < len(plan) and step >= plan[attempt][0] and rank == plan[attempt][1]:
            die(plan[attempt][2])
            time.sleep(0 if step < plan[attempt][0] + 2 else 60)
    """
    name = project.write(script(fault, sharded=sharded, epochs=3))
    running = project.start([*RELIGHT, "run", "--nproc", ranks, "--max-restarts", kills, *options, name])
    for attempt in range(kills + 1):
        wait_until(lambda n=attempt: len(events(project, "group")) > n or running.poll() is not None, "it restarts")
    result = project.finish(running)
    assert not processes_in(project)
    assert digests(result) == undisturbed(project, ranks, sharded=sharded, epochs=3)
    report = project.report()
    assert (report["status"], report["steps"], report["restarts"]) == ("finished", steps, kills)
    found = [(each["cause"], each["action"], each["rank"]) for each in report["incidents"]]
    assert found == [("killed", "restarted", rank) for _, rank, _ in plan]
    for resume, (step, _, _) in zip(events(project, "resume"), plan, strict=True) if options else ():
        assert resume["step"] >= step - 2 * int(options[1])
    assert (report["checkpoint"]["step"], report["checkpoint"]["exact"]) == (steps, True)
    assert not list(project.path.glob("relight-runs/*/checkpoints/.*"))
    weights = list(load_file(report["checkpoint"]["weights"]).values())
    for tensor in torch.load(project.path / "final.pt")[: len(weights)]:
        assert any(each.shape == tensor.shape and each.equal(tensor) for each in weights)


def test_a_preemption_stops_every_rank_at_one_step_and_replicas_are_stored_once(project, undisturbed_pair):
    name = project.write(script("time.sleep(0.05 * os.path.exists('slowly'))"))
    (project.path / "slowly").touch()
    running = project.start([*RELIGHT, "run", "--nproc", 2, "--dir", "run", name], env=saving_every(0.2))
    wait_for_step(project, 5)
    wait_until(lambda: list(project.path.glob("run/checkpoints/[1-9]*")), "the ranks have written one in passing")
    listening = [each for process in processes_in(project) for each in process.net_connections() if not each.raddr]
    assert listening
    assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    running.send_signal(signal.SIGTERM)
    result = project.finish(running)
    assert not processes_in(project)
    report = project.report("run")
    assert (result.returncode, report["status"], report["incidents"]) == (143, "interrupted", [])
    assert {each["steps"] for each in events(project, "rank-end")} == {report["checkpoint"]["step"]}
    assert result.stderr.count("To resume: relight run --nproc 2 --dir run train.py") == 1

    checkpoint = project.path / "run/checkpoints" / str(report["checkpoint"]["step"])
    assert set(load_file(checkpoint / "ranks/1/model.safetensors")) == {"2.running_mean", "2.running_var"}
    assert not (checkpoint / "ranks/1/optimizer.safetensors").exists()

    own = checkpoint / "ranks/1/model.safetensors"
    own.write_bytes(own.read_bytes()[:-1] + b"?")
    (project.path / "slowly").unlink()
    result = project.relight("run", "--nproc", 2, "--dir", "run", name)
    assert result.stderr.count("ranks/1/model.safetensors is damaged") == 1
    assert 0 < events(project, "resume")[-1]["step"] < report["checkpoint"]["step"]
    assert digests(result) == undisturbed_pair


LOAD_ALONE = """
    import sys, torch, relight
    from train import build
    model = build()
    optimizer = torch.optim.AdamW(model.parameters())
    step = relight.restore(model=model, optimizer=optimizer, dir="run")
    state = [*model.state_dict().values(), *(each["exp_avg"] for each in optimizer.state.values())]
    print(step, all(one.equal(other) for one, other in zip(state, torch.load("final.pt"), strict=True)))
"""


def test_a_sharded_checkpoint_loads_in_one_process_and_in_three(project):
    project.relight("run", "--nproc", 2, "--dir", "run", project.write(script(sharded=True, epochs=1)))
    assert project.python(project.write(LOAD_ALONE, "alone.py")).stdout == "30 True\n"
    checkpoint = project.path / "run/checkpoints/30"
    assert len(list(checkpoint.glob("shards/optimizer/*.safetensors"))) == 2
    assert not any(path.suffix not in (".json", ".safetensors") for path in checkpoint.rglob("*.*"))

    log = project.path / "run/events.jsonl"
    log.write_text(log.read_text() + json.dumps({"event": "end", "outcome": "failed", "exit_code": 1}) + "\n")
    saved = torch.load(project.path / "final.pt")
    result = project.relight("run", "--nproc", 3, "--dir", "run", "train.py")
    assert result.stderr.count("not exact: it was saved by 2 ranks, and is resumed by 3") == 1, result.stderr
    assert all(one.equal(other) for one, other in zip(saved, torch.load(project.path / "final.pt"), strict=True))


@pytest.mark.cold
@pytest.mark.parametrize("through", [[], ["-m", "relight", "run"]], ids=["plain", "relight run"])
def test_the_users_own_torchrun_restarts_and_the_ranks_resume(through, project, undisturbed_pair):
    name = project.write(script("if (rank, step) == (1, 33) and once('killed'): die(); time.sleep(60)"))
    env = ON_LOOPBACK | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    result = project.call([*TORCHRUN, "--nproc-per-node=2", "--max-restarts=1", *through, name], env=env)
    assert digests(result) == undisturbed_pair
    assert len(list(project.path.glob("relight-runs/*/run.json"))) == 1
    report = project.report()
    assert (report["status"], report["steps"], report["restarts"]) == ("finished", 60, 1)
    assert [(each["cause"], each["rank"], each["step"]) for each in report["incidents"]] == [("killed", 1, 33)]
    assert 0 < events(project, "resume")[0]["step"] <= 33
    assert not processes_in(project)


def test_two_nodes_restart_together_after_a_hang_in_the_folder_that_they_share(project, undisturbed_pair):
    name = project.write(script("if (rank, step) == (1, 20) and once('hung'): os.kill(os.getpid(), signal.SIGSTOP)"))
    options = ["--nproc", 1, "--nodes", 2, "--launch-id", "job 7", "--dir", "run", "--hang-timeout", 3]
    nodes = [project.start([*RELIGHT, "run", *options, "--node", node, name], env=ON_LOOPBACK) for node in (1, 0)]
    found = {rank: each for node in nodes for rank, each in digests(project.finish(node)).items()}
    assert found == undisturbed_pair
    (incident,) = project.report("run")["incidents"]
    assert (incident["cause"], incident["rank"], incident["action"]) == ("hang", 1, "restarted")
    assert "rank 1 is stopped" in incident["summary"]
    assert not processes_in(project)


RANK_0_DOES_MORE = """
    import os, signal, time, torch, torch.distributed as dist, relight
    dist.init_process_group("gloo")
    rank, again = dist.get_rank(), os.path.exists("stopped")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    optimizer, seen = torch.optim.SGD(model.parameters(), lr=0.1), {"batches": 0}
    run = relight.Run(model=model, optimizer=optimizer, **({} if rank else {"seen": seen}))
    for epoch in run.epochs(3):
        for x in run.batches(torch.ones(2, 1)) if rank == 0 else ():
            model.module(x).detach()
        for x in run.batches(torch.ones(4, 1)):
            (model(x) * 0 if (rank, run.step) == (1, 1) else model(x)).abs().sqrt().sum().backward()
            optimizer.step(), optimizer.zero_grad()
            seen["batches"] += 1
        if (rank, epoch, again) == (0, 1, False):
            open("stopped", "w"), time.sleep(600)
    if rank == 0:
        alone = torch.optim.SGD(model.parameters(), lr=0.1)
        model.module(x).sum().backward(), alone.step()
        print(seen)
    dist.barrier()
    dist.destroy_process_group()
"""


def test_rank_0_may_validate_keep_an_object_and_take_a_step_alone(project):
    command = [*RELIGHT, "run", "--nproc", 2, "--dir", "run", "--snapshot-every", 1, "--on-bad-batch", "skip"]
    running = project.start([*command, project.write(RANK_0_DOES_MORE)])
    wait_until((project.path / "stopped").exists, "rank 0 works alone")
    running.terminate()
    project.finish(running)
    result = project.call([*command, "train.py"])
    assert (result.returncode, result.stdout) == (0, "{'batches': 12}\n"), result.stderr
    assert events(project, "resume")[0]["step"] == 7
    (incident,) = project.report("run")["incidents"]
    assert (incident["cause"], incident["step"], incident["rank"], incident["samples"]) == ("non-finite", 1, None, None)
