"""Joining the ranks' parts into one checkpoint, without starting any rank."""

import itertools
import json
import shutil
import time

import pytest
import torch
from safetensors.torch import load_file

import relight
from relight.record.checkpoint import persist
from relight.record.checkpoint.manifest import draft_checkpoint, list_checkpoints
from relight.record.checkpoint.room import own_checkpoints
from relight.record.checkpoint.shards import RankPart, publish
from relight.record.config import Program
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.start import start_run
from relight.state.serialize.sharding import Templates, read_shards
from relight.state.serialize.tensors import stored
from relight.util.process import ProcessId
from support.commands import CHECKOUT


def hand_in(folder, part, tensors, kind="model", step=5, created=None, **shards):
    with draft_checkpoint(folder, part.rank if part else 0) as draft:
        state = {key: {"$tensor": key} for key in tensors}
        files = {key: stored(each) for key, each in tensors.items()}
        draft.add("model", files, kind=kind, type="Net", variable=None, state=state, **shards)
        created = created or time.time()
        draft.seal(step=step, exact=True, notes=[], origin="snapshot", created=created, process=ProcessId.current())
        return publish(draft, part)


def test_a_checkpoint_counts_only_when_every_rank_has_handed_in_the_same_one(tmp_path):
    folder, same = RunFolder.create(tmp_path), torch.ones(3)
    for name, rank in [("a", 0), ("b", 1), ("a", 2)]:
        assert hand_in(folder, RankPart(name=name, rank=rank, size=3), {"same": same, "own": same * rank}) is None
    assert list_checkpoints(folder) == ([], [])
    checkpoint = hand_in(folder, RankPart(name="a", rank=1, size=3), {"same": same, "own": same * 0})
    assert list_checkpoints(folder) == ([checkpoint], [])
    assert list(checkpoint.files) == ["ranks/2/model.safetensors"]
    assert {key: each.tolist() for key, each in load_file(checkpoint.path / "ranks/2/model.safetensors").items()} == {
        "own": [2, 2, 2]
    }


def test_the_checkpoint_from_before_a_divergence_is_not_pruned_while_another_rank_completes_it(tmp_path, monkeypatch):
    folder, tensors = start_run(Program(name="train.py"), tmp_path).folder, {"w": torch.ones(1)}
    first, second = (RankPart(name="a", rank=rank, size=2, first_has_weights=True) for rank in range(2))
    created = time.time()
    for step in (80, 90):
        hand_in(folder, None, tensors, step=step)
    EventWriter(folder).diverged(62, 1.0)
    assert hand_in(folder, first, tensors, step=60, created=created).ranks == 1

    def list_and_complete(folder):
        listed = own_checkpoints(folder)
        hand_in(folder, second, tensors, step=60)
        return listed

    monkeypatch.setattr(persist, "own_checkpoints", list_and_complete)
    persist.prune(folder)
    assert [(each.step, each.ranks) for each in own_checkpoints(folder)] == [(90, 1), (80, 1), (60, 2)]


def test_parts_that_wait_in_vain_do_not_pile_up(tmp_path):
    folder = RunFolder.create(tmp_path)
    for number in range(12):
        hand_in(folder, RankPart(name=str(number), rank=0, size=2), {"w": torch.ones(1)})
    assert len(list(folder.checkpoints.iterdir())) == 4


@pytest.mark.parametrize("kind", ["model", "optimizer"])
@pytest.mark.parametrize("cuts", [(2, 1, 1), (1, 3, 1), (1, 1, 2), (2, 2, 1), (2, 1, 2)])
def test_shards_cut_along_any_axes_make_the_whole(kind, cuts, tmp_path):
    folder, whole = RunFolder.create(tmp_path), torch.randn(5, 7, 3).bfloat16()
    spans = [torch.arange(length).chunk(count) for length, count in zip(whole.shape, cuts, strict=True)]
    boxes = [[slice(int(each[0]), int(each[-1]) + 1) for each in box] for box in itertools.product(*spans)]
    for rank, box in enumerate(boxes):
        shards = {"sharded": {"w": [5, 7, 3]}, "offsets": {"w": [each.start for each in box]}}
        checkpoint = hand_in(
            folder, RankPart(name="a", rank=rank, size=len(boxes)), {"w": whole[tuple(box)]}, kind, **shards
        )
    checkpoint.verify("model")
    if kind == "model":
        found = load_file(checkpoint.file("model"))
    else:  # through torch.distributed.checkpoint's reader
        found = read_shards(
            checkpoint.path / "shards/model", tmp_path / "none", {"w": [5, 7, 3]}, Templates(None, {}, {})
        )
    assert found["w"].equal(whole)


def test_format_1_of_two_ranks_loads_in_one_process(tmp_path):
    shutil.copytree(CHECKOUT / "tests/fixtures/format-1-ranks", tmp_path / "old")
    model = torch.nn.Embedding(5, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=1, momentum=0.5)
    assert relight.restore(model=model, optimizer=optimizer, dir=tmp_path / "old") == 3
    assert model.weight.flatten().tolist() == [1.75, 1.5, 1, 0, 0]
    assert optimizer.state[model.weight]["momentum_buffer"].flatten().tolist() == [-0.25, -0.5, -1, 0, 0]


def test_a_checkpoint_with_a_damaged_file_of_one_rank_is_passed_over(tmp_path, monkeypatch, capfd):
    shutil.copytree(CHECKOUT / "tests/fixtures/format-1-ranks", tmp_path / "old")
    shutil.copytree(tmp_path / "old/checkpoints/3", newer := tmp_path / "old/checkpoints/4")
    manifest = json.loads((newer / "checkpoint.json").read_text())
    (newer / "checkpoint.json").write_text(json.dumps(manifest | {"step": 4, "created": manifest["created"] + 1}))
    (own := newer / "ranks/1/_position.json").write_bytes(bytes(own.stat().st_size))
    monkeypatch.setenv("RANK", "1")
    assert relight.restore(model=torch.nn.Embedding(5, 1), dir=tmp_path / "old") == 3
    assert "_position.json is damaged" in capfd.readouterr().err


@pytest.mark.slow
def test_format_1_of_two_ranks_resumes(project):
    shutil.copytree(CHECKOUT / "tests/fixtures/format-1-ranks", project.path / "old")
    assert [(each["cause"], each["rank"]) for each in project.report("old")["incidents"]] == [("killed", 1)]
    result = project.relight("run", "--nproc", 2, "--dir", "old", CHECKOUT / "tests/fixtures/sharded.py")
    assert result.stdout == "[1.9375, 1.875, 1.75, 1.5, 1.0]\n" * 2
