"""Whole runs, in processes of their own."""

import json
import re
from pathlib import Path

import pytest
import torch

from relight.incidents.incident import Incident
from relight.record.folder import RunFolder
from relight.record.microbatch_hint import read_microbatch_hint
from relight.supervisor.restart import Fault, RestartPolicy
from support.commands import CHECKOUT

pytestmark = pytest.mark.slow

LIMIT = """
import os, resource, torch
from torch import nn
device = os.environ["DEVICE"]

def allow(mib):
    if device == "cpu":
        used = int(open("/proc/self/status").read().split("VmData:")[1].split()[0]) << 10
        resource.setrlimit(resource.RLIMIT_DATA, (used + (mib << 20), resource.RLIM_INFINITY))
    else:
        from support.devices import limit_memory
        limit_memory(mib)
"""

LONG_BATCH = f"""{LIMIT}
import relight

def batch(step):
    generator = torch.Generator().manual_seed(step)
    y = torch.randint(4, (32, 8192 if step == 500 else 4), generator=generator)
    y[torch.rand(y.shape, generator=generator) < torch.linspace(0, 1, 32)[:, None]] = -100
    return torch.randn(*y.shape, 2, generator=generator).to(device), y.to(device)

def start():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 4)).to(device)
    compute_loss = lambda x, y: nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten())
    return model, torch.optim.SGD(model.parameters(), lr=0.1), compute_loss

model, optimizer, compute_loss = start()
for step in range(600):
    compute_loss(*batch(step)).backward()
    optimizer.step(); optimizer.zero_grad()
whole = [each.detach().cpu() for each in model.parameters()]

model, optimizer, compute_loss = start()
run = relight.Run(model=model, optimizer=optimizer)
for step in run.batches(range(600)):
    if step == 499:
        allow(100)
    run.backward(compute_loss, *batch(step))
    optimizer.step(); optimizer.zero_grad()
torch.save([whole, [each.detach().cpu() for each in model.parameters()]], "weights.pt")
"""


def test_a_real_failure_at_step_500_costs_no_step(project, device):
    result = project.python(project.write(LONG_BATCH), device=device)
    assert result.returncode == 0, result.stderr
    report = project.report()
    cause = "host-out-of-memory" if device == "cpu" else "gpu-out-of-memory"
    assert [(each["cause"], each["action"], each["step"]) for each in report["incidents"]] == [(cause, "split", 500)]
    assert (report["status"], report["steps"], report["restarts"]) == ("finished", 600, 0)
    torch.testing.assert_close(*torch.load(project.path / "weights.pt"))


HOST_LEAK = f"""{LIMIT}
import numpy

class Logger:
    def __init__(self):
        self.images = []

def main():
    model, logger = nn.Linear(8, 8), Logger()
    optimizer = torch.optim.Adam(model.parameters())
    allow(200)
    while True:
        model(torch.ones(8)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        logger.images.append(numpy.ones(1 << 18, "float32"))

main()
"""


def test_a_leak_on_the_host_is_foreseen_and_then_accounted_for(project):
    result = project.relight("run", project.write(HOST_LEAK))
    report = project.report()
    leak, crash = report["incidents"]
    assert (leak["cause"], leak["holder"], leak["line"]) == ("memory-leak", "logger.images", project.line_of(".append"))
    assert leak["step"] < crash["step"] / 2
    assert int(re.search(r"near step (\d+)", leak["summary"])[1]) == pytest.approx(crash["step"], rel=0.2)
    assert (crash["cause"], crash["holder"]) == ("host-out-of-memory", "logger.images")
    assert re.search(r"\d MiB  logger.images\n", result.stderr)
    assert report["checkpoint"]["step"] >= crash["step"] - 1


def test_one_rank_that_runs_out_never_leaves_the_other_waiting(project):
    environment = {"PYTHONPATH": str(CHECKOUT / "tests"), "GLOO_SOCKET_IFNAME": "lo"}
    result = project.python(Path(__file__).with_name("two_ranks.py"), env=environment)
    outcomes = {(name, rank): outcome for name, rank, outcome in map(json.loads, result.stdout.splitlines())}
    ending = {
        "backward": "ends, noting 2",
        "a collective, after": "refused",
        "a collective, before": "refused",
        "sharded": "ends, noting 2",
    }
    assert len(outcomes) == 2 * 13, result.stderr
    assert outcomes == {
        (name, rank): ("peer ended", ending[name])[rank] if name in ending else "as if whole" for name, rank in outcomes
    }


def test_format_1_of_the_note_is_still_read():
    folder = RunFolder(Path(__file__).parents[1] / "fixtures" / "format-1-memory")
    assert (read_microbatch_hint(folder, 0), read_microbatch_hint(folder, 1)) == (4, 1)


SHARDED = """
import torch, torch.distributed as dist, relight
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model, whole, data = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), torch.randn(6, 2, 8, 4)
whole.load_state_dict(model.state_dict())
for batch in data:
    whole(batch).square().mean().backward()
    for each in whole.parameters():
        each.data, each.grad = each.data - 0.1 * each.grad, None
optimizer = torch.optim.SGD(fully_shard(model).parameters(), lr=0.1)
run = relight.Run(model=model, optimizer=optimizer)

def compute_loss(x):
    if run.step == 3 and dist.get_rank() == 1 and len(x) > 4:
        torch.empty(1 << 60, dtype=torch.uint8)
    return model(x).square().mean()

for batch in run.batches(data):
    run.backward(compute_loss, batch[dist.get_rank()])
    optimizer.step(); optimizer.zero_grad()
torch.testing.assert_close(model.weight.full_tensor(), whole.weight)
dist.destroy_process_group()
"""


def test_sharded_ranks_are_restarted_with_smaller_pieces(project):
    result = project.relight("run", "--nproc", "2", project.write(SHARDED), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert result.returncode == 0, result.stderr
    incidents = [(each["cause"], each["action"], each["rank"], each["size"]) for each in project.report()["incidents"]]
    assert incidents == [("host-out-of-memory", "restarted", 1, 8)]


def test_smaller_pieces_are_worth_another_restart():
    restarts = RestartPolicy(5)

    def decide(rows):
        incident = Incident(cause="gpu-out-of-memory", step=3, size=rows)
        fault = Fault(incident=incident, crashed=False, under_way=True, batch=3, saved_step=0)
        return restarts.decide(fault, skipping=False).action

    assert [decide(rows) for rows in (8, 4, 2, 2)] == ["restart", "restart", "restart", "stop"]
