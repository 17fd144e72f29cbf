"""A loss that blows up is noticed, the state from before is kept, and the policy is followed."""

import re
import signal

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import relight
from relight.report.report import Report
from support.commands import WITH_SUPPORT
from support.private import saving_every
from support.ranks import ON_LOOPBACK

SCRIPT = """
import fcntl, os, signal, time, torch, torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

number = lambda name, default: float(os.environ.get(name, default))
rank, layout = int(os.environ.get("RANK", 0)), os.environ.get("LAYOUT")
torch.manual_seed(0)
model = trained = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
if layout:
    dist.init_process_group("gloo")
    from torch.distributed.fsdp import fully_shard
    trained = fully_shard(model) if layout == "FSDP2" else nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5)
torch.manual_seed(rank)
x = torch.randn(int(number("STEPS", 120)) * 4, 4)
data = TensorDataset(x, x.sum(1, keepdim=True) + 0.1 * torch.randn(len(x), 1))
for step, (x, y) in enumerate(DataLoader(data, 4)):
    if step == number("KILL_AT", -1):
        os.kill(os.getpid(), signal.SIGKILL)
    if step == number("AWAIT_PRUNING_AT", -1):
        while os.path.exists("run/checkpoints/60") or not os.path.exists("run/checkpoints/80"):
            time.sleep(0.01)
    if step in (65, 75) and "AWAIT_PRUNING_AT" in os.environ:
        while not os.path.exists(f"run/checkpoints/{step - 5}"):
            time.sleep(0.01)
        from support.slots import slots_of
        for link in slots_of(os.getpid()).values():  # A snapshot is left out while the writer holds its slot.
            fcntl.lockf(int(link.name), fcntl.LOCK_EX)
            fcntl.lockf(int(link.name), fcntl.LOCK_UN)
    optimizer.param_groups[0]["lr"] = number("RATE", 0.6) if 62 <= step < number("UNTIL", 9999) else 0.02
    loss = (trained(x) - y).square().mean()
    if "CEILING" in os.environ:
        loss = loss.clamp(max=number("CEILING", 0))
    optimizer.zero_grad()
    loss.backward()
    if "CLIP" in os.environ:
        nn.utils.clip_grad_norm_(model.parameters(), 30)
    optimizer.step()
print(loss.item() < 0.1, model[1].bias.sum().item() if layout == "DDP" else "", flush=True)
if layout:
    dist.barrier()
    dist.destroy_process_group()
"""


def run(project, *options, **variables):
    variables = ON_LOOPBACK | {name: str(value) for name, value in variables.items()}
    result = project.relight("run", "--snapshot-every=10", *options, project.write(SCRIPT), env=variables)
    return result, project.report()


def actions(report):
    return [(incident["cause"], incident["action"]) for incident in report["incidents"]]


@pytest.mark.slow
def test_a_warning_names_the_beginning_and_the_earlier_snapshot_outlasts_the_run(project):
    result, report = run(project, CLIP=1)
    assert result.stdout == project.python("train.py", env={"CLIP": "1"}).stdout
    assert (report["status"], actions(report)) == ("finished", [("divergence", "warned")])
    assert (report["incidents"][0]["step"], report["checkpoint"]["step"]) == (62, 60)
    assert report["incidents"][0]["samples"] == list(range(248, 256))
    assert "The learning rate was 0.6 at step 62, up from 0.02 at step 61." in result.stderr
    assert re.search(r"The gradients grew first in [01] \(", result.stderr)
    assert "relight run --on-divergence rollback train.py" in result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--on-bad-batch=skip"], ["--on-bad-batch=warn"]])
def test_one_that_ends_in_infinity_leaves_the_earlier_snapshot(options, project):
    result, report = run(project, *options, STEPS=400)
    assert (actions(report)[0], report["checkpoint"]["step"]) == (("divergence", "warned"), 60), result.stderr
    assert "To drop such batches" not in result.stderr


@pytest.mark.slow
def test_after_a_stop_the_mended_script_goes_on_from_before(project):
    result, report = run(project, "--on-divergence=stop")
    assert (result.returncode, actions(report), report["checkpoint"]["step"]) == (1, [("divergence", "stopped")], 60)
    resumed = project.relight("resume", env={"RATE": "0.02"})
    assert resumed.stdout == "True \n", resumed.stderr
    assert "resuming from step 60" in resumed.stderr
    assert project.report()["checkpoint"]["step"] == 120


@pytest.mark.slow
def test_a_kill_and_a_resume_do_not_lose_the_earlier_snapshot(project):
    result, report = run(project, CLIP=1, KILL_AT=135, STEPS=200)
    assert (result.returncode, report["checkpoint"]["step"]) == (-signal.SIGKILL, 60)
    restore = "import relight, torch.nn as n; print(relight.restore(m=n.Sequential(n.Linear(4, 4), n.Linear(4, 1))))"
    assert project.python("-c", restore).stdout == "60\n"
    resumed = project.relight("resume", env={"CLIP": "1", "STEPS": "200"})
    assert "resuming from step 130" in resumed.stderr
    assert (project.report()["status"], project.report()["checkpoint"]["step"]) == ("finished", 60)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "DDP", "FSDP2"])
def test_a_rollback_goes_on_with_the_coming_batches(layout, project):
    ranks = ["--nproc=2"] if layout else []
    result, report = run(project, "--on-divergence=rollback", *ranks, LAYOUT=layout, RATE=30, UNTIL=65)
    assert (report["status"], report["steps"]) == ("finished", 120), result.stderr
    assert ("divergence", "rolled-back") in actions(report)
    assert {action for _, action in actions(report)} <= {"rolled-back", "skipped"}
    assert result.stderr.count("The weights and the optimizer of step 60 are back") == 1
    lines = result.stdout.splitlines()
    assert len(lines) == 1 + bool(layout)
    assert len(set(lines)) == 1
    assert lines[0].startswith("True")


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["", "DDP"])
def test_it_gives_up_after_three_rollbacks_without_progress(layout, project):
    ranks = ["--nproc=2"] if layout else []
    result, report = run(project, "--on-divergence=rollback", *ranks, LAYOUT=layout, STEPS=400, RATE=2)
    found = [action for cause, action in actions(report) if cause == "divergence"]
    assert (result.returncode, found) == (1, ["rolled-back"] * 3 + ["stopped"]), result.stderr
    assert "3 rollbacks in a row have brought no progress" in result.stderr


def test_a_rollback_puts_back_the_state_and_keeps_the_settings(protect, device):
    protected = protect(snapshot_every=5)
    relight.protect(on_divergence="rollback")
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=device == "cuda" or None)
    group, states = optimizer.param_groups[0], {}
    for step in range(200):
        states[step] = [each.cpu().clone() for each in model.state_dict().values()]
        if protected.incidents:
            break
        group["lr"] = 100 if step == 42 else 0.01 if step < 42 else 0.001
        x = torch.randn(16, 4).to(device)
        optimizer.zero_grad()
        F.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
        optimizer.step()
    assert [(each.action, each.step) for each in protected.incidents] == [("rolled-back", 42)]
    torch.testing.assert_close(states[step], states[40], rtol=0, atol=0)
    assert {int(state["step"]) for state in optimizer.state.values()} == {40}
    assert (optimizer.param_groups[0] is group, group["lr"]) == (True, 0.001)


def test_a_loss_that_comes_back_leaves_the_newest_checkpoint_to_the_report(protect):
    protected = protect(snapshot_every=5)
    torch.manual_seed(0)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(200):
        optimizer.param_groups[0]["lr"] = 3 if 50 <= step < 60 else 0.2
        x = torch.randn(32, 4)
        optimizer.zero_grad()
        F.mse_loss(model(x), x.sum(1, keepdim=True) + torch.randn(32, 1)).backward()
        optimizer.step()
        if step == 70:
            assert Report.of(protected.folder).checkpoint.step == 50
    protected.shutdown(ValueError())
    report = Report.of(protected.folder)
    assert (report.checkpoint.step, report.incidents[0].cause) == (200, "divergence")
    assert "The loss had come back" in report.run_state.notes[0]


def net(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def gan(loss_of):
    maker, judge = net(2, 2), net(2, 1)
    of_maker, of_judge = (torch.optim.Adam(each.parameters(), lr=0.02) for each in (maker, judge))
    for _ in range(300):
        real, fake = torch.randn(32, 2) + 6, maker(torch.randn(32, 2))
        update(of_judge, loss_of(judge(real), 1) + loss_of(judge(fake.detach()), 0))
        update(of_maker, loss_of(judge(fake), 1))
        for weight in judge.parameters():
            weight.data.clamp_(-2, 2)


def policy_gradient():
    """An episode lasts until the first wrong move, so the loss grows as the policy learns."""
    policy = net(1, 2)
    optimizer = torch.optim.Adam(policy.parameters(), lr=0.01)
    for _ in range(300):
        states = torch.randn(16, 100, 1).sign()
        choice = torch.distributions.Categorical(logits=policy(states))
        moves = choice.sample()
        alive = (moves == (states[..., 0] > 0)).cumprod(1).float()
        counted = F.pad(alive, (1, -1), value=1.0)
        rewards = alive.flip(1).cumsum(1).flip(1)
        update(optimizer, -(choice.log_prob(moves) * counted * rewards).sum(1).mean())


def tasks(scale):
    model = net(8, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for task in range(3):
        target = torch.randn(8, 1)
        for _ in range(100):
            x = torch.randn(32, 8)
            update(optimizer, F.mse_loss(model(x), (x @ target + 0.1 * torch.randn(32, 1)) * scale**task))


def classify(*, folds=1, relabel=False, restarts=False, batch=32):
    for _ in range(folds):
        model = net(8, 4)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5 if restarts else 0.05, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 60 if restarts else 10**6)
        for step in range(400 // folds):
            x = torch.randn(batch, 8)
            update(optimizer, F.cross_entropy(model(x), (x[:, :4].argmax(1) + relabel * step // 150) % 4))
            scheduler.step()


HEALTHY = {
    "GAN": lambda: gan(lambda score, label: F.softplus(score * (1 - 2 * label)).mean()),
    "Wasserstein GAN": lambda: gan(lambda score, label: score.mean() * (1 - 2 * label)),
    "policy gradient": policy_gradient,
    "a change of task": lambda: tasks(1),
    "a task on another scale": lambda: tasks(30),
    "new labels": lambda: classify(relabel=True),
    "folds": lambda: classify(folds=4),
    "warm restarts": lambda: classify(restarts=True),
    "batches of two": lambda: classify(batch=2),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm(name, seed, protect):
    protected = protect()
    torch.manual_seed(seed)
    HEALTHY[name]()
    protected.training.finish()
    assert protected.incidents == []


def test_the_option_is_checked_and_a_run_may_still_have_an_object_of_its_name(protect):
    protected = protect()
    with pytest.raises(ValueError, match='on_divergence must be "warn", "stop" or "rollback", not \'skip\''):
        relight.protect(on_divergence="skip")
    relight.Run(model=nn.Linear(1, 1), on_divergence={"count": 0})
    assert "on_divergence" in [named.name for named in protected.training.checkpointer.declared.objects]


def test_a_save_of_diverged_weights_says_so(protect):
    protected = protect(snapshot_every=5)
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(32):
        optimizer.param_groups[0]["lr"] = 0.1 if step < 20 else 3
        update(optimizer, F.mse_loss(model(torch.randn(32, 4)), torch.randn(32, 1)))
    message = protected.shutdown(KeyboardInterrupt()).message
    assert "as of step 32" in message
    assert "Beware: the loss had diverged by then. The snapshot of step 20, from before, is in" in message


def test_after_a_rollback_the_growth_is_that_of_the_weights_that_came_back(protect):
    protected = protect(snapshot_every=1000)
    relight.protect(on_divergence="rollback")
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    for step in range(200):
        if step in (20, 60, 93):  # They grow harmlessly, then harmfully, and after the rollback harmfully again.
            model.weight.data *= 10 if step < 93 else 3
        is_ruined = model.weight.item() > (50 if step < 93 else 2)
        optimizer.zero_grad()
        (1e-3 * model.weight.sum() + (40 if is_ruined else 1)).backward()
        optimizer.step()
    assert [(each.action, each.step) for each in protected.incidents] == [("rolled-back", 59), ("rolled-back", 92)]


@pytest.mark.slow
def test_ranks_write_the_earlier_snapshot_again_if_its_checkpoint_was_pruned_during_the_rise(project):
    options = ["--dir=run", "--on-divergence=stop", "--nproc=2", "--snapshot-every=10"]
    variables = ON_LOOPBACK | saving_every(1e-6) | {"LAYOUT": "DDP", "CEILING": "200", "AWAIT_PRUNING_AT": "89"}
    result = project.relight("run", *options, project.write(SCRIPT), env=variables | WITH_SUPPORT)
    report = project.report("run")
    assert (actions(report), report["checkpoint"]["step"]) == ([("divergence", "stopped")], 60), result.stderr
