"""DeepSpeed's ZeRO and ZeroRedundancyOptimizer on two real ranks. One script trains all layouts side by side."""

import pytest
import torch
from torch import nn

import relight
from relight.record.checkpoint.manifest import list_checkpoints
from relight.record.folder import RunFolder
from support import zero
from support.commands import RELIGHT, Project, wait_until
from support.ranks import events
from support.slots import slow_disk
from support.zero import ends, variables

pytestmark = pytest.mark.slow

LAYOUTS = "1_fp32 2_bf16 3_fp32 3_bf16_offload 2_fp16 1_bf16_wide 0_bf16 torch"


def incidents(project):
    return [(each["cause"], each["action"], each["step"], each["rank"]) for each in project.report()["incidents"]]


def bare_model():
    scope = {"torch": torch, "nn": nn}
    exec(zero.MODEL, scope)
    return scope["build"](), scope["groups_of"]


def assert_equal(weights, expected):
    assert weights.keys() == expected.keys()
    assert all(torch.equal(weights[name].float(), expected[name].float()) for name in expected)


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A run under plain python, which has left its whole weights after each step."""
    project = Project(tmp_path_factory.mktemp("undisturbed"))
    project.write(zero.DIRECT)
    result = project.python("train.py", "record", env=variables(LAYOUTS=LAYOUTS))
    assert result.returncode == 0, result.stderr
    return ends(project), lambda step: torch.load(project.path / f"{step}-0.pt")


def test_after_a_death_the_weights_are_whole_and_only_as_many_ranks_resume(project, undisturbed, monkeypatch):
    expected, weights_at = undisturbed
    assert expected[0]["model_2_fp16"][3] > 0, "no update has overflowed"
    project.write(zero.DIRECT)
    settings = {"LAYOUTS": LAYOUTS, "KILL_AT": 8}
    first = project.relight("run", "--snapshot-every=4", "train.py", env=variables(**settings))
    assert "To resume from step 8" in first.stderr, first.stderr
    checkpoint = list_checkpoints(RunFolder(project.path / "relight-runs" / "train-1"))[0][0]
    saved = weights_at(checkpoint.step)

    # In one process, without DeepSpeed
    monkeypatch.chdir(project.path)
    for name, weights in saved.items():
        model, _ = bare_model()
        assert relight.restore(**{name: model}) == checkpoint.step
        assert_equal(model.state_dict(), weights)
    model, groups_of = bare_model()
    with pytest.raises(Exception, match="under DeepSpeed ZeRO 3 in float32 on 2 ranks, and cannot be loaded without"):
        relight.restore(model_3_fp32=model, optimizer_3_fp32=torch.optim.AdamW(groups_of(model)))
    assert_equal(model.state_dict(), bare_model()[0].state_dict())

    # On three ranks
    result = project.python("train.py", "restore", env=variables(LAYOUTS=LAYOUTS, RANKS=3))
    assert result.returncode == 0, result.stderr
    results = ends(project)
    assert sum(each["model_torch"]["moments"] for each in results) == sum(
        len(one["params"]) for one in groups_of(model)
    )
    for name, restored in torch.load(project.path / "restored-2.pt").items():
        assert_equal(restored, saved[name])
        if name not in ("model_torch", "model_0_bf16"):
            why, is_unchanged = results[2][name]["refusal"]
            assert ("on 2 ranks, and cannot be loaded" in why, "on 3 ranks" in why, is_unchanged) == (True, True, True)
    refused = project.relight("resume", env=variables(**settings, RANKS=1))
    assert (refused.returncode != 0, "on 2 ranks, and cannot be loaded" in refused.stderr) == (True, True), (
        refused.stderr
    )

    second = project.relight("resume", env=variables(**settings))
    assert (second.returncode, ends(project)) == (0, expected), second.stderr
    report = project.report()
    assert {each["action"] for each in report["incidents"]} == {"restarted"}  # No check has warned.
    assert (report["incidents"][0]["cause"], report["notes"]) == ("killed", [])


def test_a_run_restarts_from_memory_bit_for_bit(project, undisturbed):
    project.write(zero.DIRECT)
    (project.path / "hold").touch()
    command = [*RELIGHT, "run", "--resume", "--snapshot-every=5", "train.py", "Run"]
    running = project.start(command, env=variables(LAYOUTS=LAYOUTS, KILL_AT=7))
    wait_until((project.path / "struck").exists, "a rank is about to die")
    with slow_disk([event["process"]["pid"] for event in events(project, "training")]):
        (project.path / "hold").unlink()
        wait_until(lambda: events(project, "resume") or running.poll() is not None, "the new ranks have their state")
    result = project.finish(running)
    assert (result.returncode, ends(project)) == (0, undisturbed[0]), result.stderr
    assert "resuming from step 5 of the snapshot in memory" in result.stderr
    assert "not exact" not in result.stderr
    assert [cause for cause, *_ in incidents(project)] == ["killed"]


def test_ranks_skip_together(project):
    project.write(zero.DIRECT)
    settings = variables(LAYOUTS=LAYOUTS, BAD_INDEX_AT=3, NAN_AT=5)
    result = project.relight("run", "--on-bad-batch=skip", "train.py", "record", env=settings)
    assert result.returncode == 0, result.stderr
    assert incidents(project) == [("index-out-of-range", "skipped", 3, 1), ("non-finite", "skipped", 5, 1)]
    assert {each["file"] for each in project.report()["incidents"]} == {"train.py"}
    weights = {
        (step, rank): torch.load(project.path / f"{step}-{rank}.pt") for step in (3, 4, 5, 6, 12) for rank in (0, 1)
    }
    for name in weights[3, 0]:
        assert_equal(weights[4, 0][name], weights[3, 0][name])
        assert_equal(weights[6, 0][name], weights[5, 0][name])
        assert_equal(weights[12, 0][name], weights[12, 1][name])
        assert all(each.isfinite().all() for each in weights[12, 0][name].values())
        assert not torch.equal(weights[12, 0][name]["0.weight"], weights[6, 0][name]["0.weight"])


def test_an_overflow_is_left_to_deepspeed_and_a_divergence_is_rolled_back(project):
    project.write(zero.DIRECT)
    settings = variables(LAYOUTS="3_fp32", OVERFLOW_AT=3, RUIN_AT=22, EPOCHS=5)
    result = project.relight(
        "run", "--on-divergence=rollback", "--snapshot-every=10", "train.py", "record", env=settings
    )
    assert result.returncode == 0, result.stderr
    assert ([each[:2] for each in incidents(project)], project.report()["notes"]) == (
        [("divergence", "rolled-back")],
        [],
    )
    assert "The weights and the optimizer of step 20 are back" in result.stderr
    assert ends(project)[0]["model_3_fp32"][1:] == [30, 30 * 16, 1, 60]
    ruined, last = (torch.load(project.path / f"{step}-0.pt")["model_3_fp32"]["1.weight"].norm() for step in (24, 30))
    assert last < ruined / 3
