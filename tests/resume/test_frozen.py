"""Frozen tensors are held once, and every snapshot still has what the model had at its step."""

import math
import random
import resource
import weakref

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from relight.record.checkpoint import pressure
from relight.record.checkpoint.persist import persist
from relight.record.shm import FrozenArea
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.inventory import State
from relight.state.serialize.objects import NamedObject
from relight.state.snapshot import encoding_cache, frozen, slot_pool
from relight.state.snapshot.snapshotter import Snapshotter
from relight.util.errors import RecordError
from support.protected import assert_same, state_of

LAYER_BYTES = 256 * 256 * 4
FROZEN_BYTES = 5 * LAYER_BYTES


class FineTuning:
    """Four frozen layers, one of them stored transposed and one tied to another, two buffers, and a small head."""

    def __init__(self, protected, device="cpu"):
        layers = [nn.Linear(256, 256, bias=False) for _ in range(4)]
        self.model = model = nn.Sequential(*layers, nn.Linear(256, 1)).to(device)
        model[1].weight.data, model[3].weight = model[1].weight.data.t(), model[2].weight
        model[:4].requires_grad_(False)
        model.register_buffer("table", torch.randn(256, 256).to(device))
        model.register_buffer("unaligned", torch.zeros(LAYER_BYTES + 3, dtype=torch.uint8).to(device)[3:])
        self.protected, self.snapshotter, self.memory = protected, protected.snapshotter, protected.memory
        self.after = []

    def snapshot(self, count=1, **options):
        """Train the head, take a snapshot, and check that all slots have the weights of their steps."""
        for _ in range(count):
            self.model[4].bias.detach().add_(1)
            state = State([NamedObject("model", self.model)])
            self.snapshotter.take(state, len(self.after), exact=True, overlap=False, **options)
            self.snapshotter.wait()
            self.after.append(state_of(self.model))
            assert self.steps_in_slots()[0] == len(self.after) - 1

    def steps_in_slots(self):
        sources = [CheckpointReader.of_slot(slot) for slot in self.memory.newest_first() if slot.sequence]
        for source in sources:
            assert_same(source.state("model"), self.after[source.step])
        return [source.step for source in sources]

    @property
    def layers_in_slots(self):
        return [slot.size // LAYER_BYTES for slot in self.memory.slots]


def test_they_are_copied_once_and_the_weights_file_is_whole(device, protect):
    tuning = FineTuning(protected := protect(), device)
    tuning.snapshot(4)
    assert (tuning.memory.frozen.end, tuning.memory.frozen.size) == (FROZEN_BYTES, FROZEN_BYTES)
    assert tuning.layers_in_slots == [0, 0]
    checkpoint = persist(tuning.memory, protected.folder)
    checkpoint.verify("model")
    fresh = FineTuning(protected).model
    fresh.load_state_dict(load_file(checkpoint.file("model")), strict=True)
    assert_same(state_of(fresh), tuning.after[-1])


WRITES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "through data": lambda model: model[0].weight.data.neg_(),
    "one element through data": lambda model: model[0].weight.data[77, 3:4].add_(1),
    "of a transposed one": lambda model: model[1].weight.data[77, 3:4].add_(1),
    "the first byte of a buffer": lambda model: model.unaligned.data[:1].add_(1),
    "new data": lambda model: setattr(model[0].weight, "data", model[0].weight + 1),
    "a new buffer": lambda model: setattr(model, "table", model.table.t().contiguous()),
    "another dtype": lambda model: setattr(model, "table", model.table.view(torch.int32)),
}


@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_noticed_and_the_older_snapshot_keeps_the_old_values(write, device, protect):
    tuning = FineTuning(protect(), device)
    tuning.snapshot(2)
    WRITES[write](tuning.model)
    tuning.snapshot()
    assert (tuning.steps_in_slots(), tuning.memory.frozen.size) == ([2, 1], FROZEN_BYTES + LAYER_BYTES)
    tuning.snapshot()
    assert (tuning.memory.frozen.size, tuning.layers_in_slots) == (FROZEN_BYTES, [0, 0])


def test_in_a_large_model_a_few_hidden_bytes_are_found_in_turn_and_before_the_end(protect, monkeypatch):
    monkeypatch.setattr(frozen, "_MAX_WHOLLY_COMPARED_BYTES", 0)
    monkeypatch.setattr(frozen, "_COMPARED_BYTES", LAYER_BYTES // 2)
    tuning = FineTuning(protect())
    tuning.snapshot(2)
    tuning.model[2].weight.data.mul_(0.5)
    tuning.snapshot()
    tuning.model.table.data[200, 1] = 5
    tuning.snapshot(thorough=True)
    tuning.model.table.data[201, 1] = 5
    for step in range(2 * FROZEN_BYTES // LAYER_BYTES):
        tuning.snapshotter.take(State([NamedObject("model", tuning.model)]), step, exact=True, overlap=False)
    assert_same(CheckpointReader.of_slot(tuning.memory.newest_unlocked()).state("model"), state_of(tuning.model))


def test_one_that_is_unfrozen_or_keeps_changing_moves_into_the_slots(device, protect):
    tuning = FineTuning(protect(), device)
    tuning.snapshot()
    tuning.model[0].requires_grad_(True)
    for _ in range(5):
        tuning.model.table.data.mul_(0.9)
        tuning.snapshot()
    assert (tuning.memory.frozen.size, tuning.layers_in_slots) == (FROZEN_BYTES - 2 * LAYER_BYTES, [2, 2])


def test_the_slots_shrink_when_a_model_is_frozen_later(protect):
    tuning = FineTuning(protect())
    tuning.model.late = nn.Parameter(torch.ones(5 << 20))
    tuning.snapshot(2)
    tuning.model.late.requires_grad = False
    tuning.snapshot(2)
    assert tuning.layers_in_slots == [0, 0]


def test_a_pinned_slot_keeps_its_frozen_tensors(protect):
    tuning = FineTuning(protect())
    tuning.snapshot(2)
    tuning.snapshotter.pin(1)
    for _ in range(2):
        tuning.model[0].weight.add_(1)
        tuning.snapshot(2)
    assert (tuning.steps_in_slots(), tuning.memory.frozen.size) == ([5, 1], FROZEN_BYTES + LAYER_BYTES)


def test_the_next_trainer_takes_over_the_copies_that_are_still_true(protect):
    tuning = FineTuning(protected := protect())
    tuning.snapshot(2)
    restarted = FineTuning(protected)
    restarted.snapshotter, restarted.after = Snapshotter(protected.memory), tuning.after
    CheckpointReader.of_slot(protected.memory.newest_unlocked()).load({"model": restarted.model}, {"model": "model"})
    restarted.model.table.add_(1)
    restarted.snapshot(2)
    assert (protected.memory.frozen.end, protected.memory.frozen.size) == (FROZEN_BYTES + LAYER_BYTES, FROZEN_BYTES)


def test_one_that_turns_nan_keeps_the_snapshot_from_counting(protect):
    tuning = FineTuning(protect())
    tuning.snapshot(2)
    tuning.model.table.fill_(math.nan)
    tuning.snapshotter.take(State([NamedObject("model", tuning.model)]), 2, exact=True, overlap=False)
    assert tuning.steps_in_slots() == [1]


def test_they_count_once_against_the_free_memory(protect, monkeypatch, capfd):
    tuning = FineTuning(protect())
    monkeypatch.setattr(slot_pool, "free_host_memory", lambda: 3.3 * FROZEN_BYTES - tuning.memory.size)
    tuning.snapshot(2)
    assert (tuning.steps_in_slots(), capfd.readouterr().err) == ([1, 0], "")


def test_they_are_given_back_with_the_last_slot(protect, monkeypatch, capfd):
    tuning = FineTuning(protected := protect())
    tuning.snapshot()  # The second slot has never been used, and must not refer to what is gone.
    monkeypatch.setattr(pressure, "free_host_memory", lambda: 0)
    pressure.give_way(tuning.memory, protected.process.events)
    tuning.snapshotter.take(State([NamedObject("model", tuning.model)]), 1, exact=True, overlap=False)
    assert (tuning.memory.size, tuning.snapshotter.has_slots) == (0, False)
    assert "the host has run short of memory" in capfd.readouterr().err


def test_a_new_copy_that_is_cut_short_leaves_the_last_snapshot_whole(protect, monkeypatch):
    def cut_short(area, offset, content):
        write(area, offset, content[:5000])
        raise KeyboardInterrupt

    tuning, write = FineTuning(protect()), FrozenArea.write
    tuning.snapshot(2)
    tuning.model[0].weight.add_(1)
    monkeypatch.setattr(FrozenArea, "write", cut_short)
    with pytest.raises(KeyboardInterrupt):
        tuning.snapshot()
    monkeypatch.setattr(FrozenArea, "write", write)
    assert tuning.steps_in_slots() == [1]
    tuning.snapshot(2)
    assert tuning.memory.frozen.size == FROZEN_BYTES


def test_a_disk_that_takes_only_a_part_of_them_leaves_the_last_checkpoint_whole(protect):
    tuning = FineTuning(protected := protect())
    tuning.snapshot(2)
    before = persist(tuning.memory, protected.folder)
    tuning.snapshot()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (FROZEN_BYTES // 2, limits[1]))
    try:
        with pytest.raises(RecordError, match="the snapshot of step 2 could not be written"):
            persist(tuning.memory, protected.folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(protected.folder.checkpoints.iterdir()) == [before.path]
    assert_same(load_file(before.file("model")), tuning.after[1])
    assert_same(load_file(persist(tuning.memory, protected.folder).file("model")), tuning.after[2])


class KeepsExtraState(nn.Module):
    table = torch.zeros(3)

    def get_extra_state(self):
        return {"table": self.table}

    def set_extra_state(self, state):
        self.table = state["table"]


class ReplacesItsBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.zeros(3))

    def _load_from_state_dict(self, state, prefix, *_):
        self.table = state[f"{prefix}table"]


@pytest.mark.parametrize("kind", [KeepsExtraState, ReplacesItsBuffer])
def test_a_module_that_keeps_what_it_loads_does_not_share_it_with_the_slot(kind, protect):
    protected, model = protect(), nn.Sequential(nn.Linear(1, 1), kind())
    protected.snapshotter.take(State([NamedObject("model", model)]), 1, exact=True, overlap=False)
    source = CheckpointReader.of_slot(protected.memory.newest_unlocked())
    source.load({"model": model}, {"model": "model"})
    model[1].table += 1
    source.load({"model": model}, {"model": "model"})
    assert model[1].table.tolist() == [0, 0, 0]


CHANGES = [
    lambda model: model.append(nn.Linear(1, 2)),
    lambda model: model.append(model[0]),
    lambda model: model.add_module("0", model[2]),
    lambda model: model.add_module("1", nn.Linear(256, 256, bias=False).requires_grad_(False)),
    lambda model: model.add_module("absent", None),
    lambda model: model[2].register_parameter("bias", nn.Parameter(torch.randn(256))),
    lambda model: model[2].register_parameter("bias", None),
    lambda model: model[0].requires_grad_(not model[0].weight.requires_grad),
    lambda model: setattr(model[3], "weight", nn.Parameter(model[3].weight + 1, requires_grad=False)),
    lambda model: setattr(model[3], "weight", model[0].weight),
    lambda model: model.register_buffer("table", model.table, persistent="table" not in model.state_dict()),
    lambda model: model.register_buffer("unaligned", model.unaligned[1:]),
    lambda model: model.table.t_(),
    lambda model: model[0].weight.detach().add_(1),
    lambda model: model[4].register_buffer(f"renamed_{len(model)}", model[4]._buffers.popitem()[1]),
    lambda model: model[2].double(),
]


@pytest.mark.parametrize("seed", range(6))
def test_a_snapshot_follows_any_change_to_the_model(seed, protect):
    tuning, seeded = FineTuning(protect()), random.Random(seed)
    tuning.model[4].register_buffer("first", torch.ones(2))
    for change in seeded.sample(CHANGES * 2, 2 * len(CHANGES)):
        tuning.snapshot(seeded.choice([1, 2]))
        change(tuning.model)
    tuning.snapshot()


@pytest.mark.parametrize("own_code", ["hook", "method", "extra state"])
def test_a_plain_model_is_read_once_and_one_with_code_of_its_own_every_time(own_code, protect, monkeypatch):
    tuning, reads, read = FineTuning(protect()), [], encoding_cache.encode_object
    monkeypatch.setattr(encoding_cache, "encode_object", lambda named: reads.append(named.name) or read(named))
    tuning.snapshot(3)
    assert reads == ["model"]
    layer = tuning.model[4]

    def add_count(state, prefix):
        state[f"{prefix}count"] = layer.bias.detach() * 2

    if own_code == "hook":
        layer.register_state_dict_post_hook(lambda _, state, prefix, __: add_count(state, prefix))
    elif own_code == "method":
        layer._save_to_state_dict = lambda state, prefix, _: add_count(state, prefix)
    else:
        layer.__class__ = type("Counts", (nn.Linear,), {"get_extra_state": lambda self: self.bias.detach() * 2})
    tuning.snapshot(2)
    assert len(reads) == 3


def test_no_tensor_is_kept_alive_between_snapshots(protect):
    tuning = FineTuning(protect())
    tuning.snapshot(3)
    storages = [weakref.ref(weight.untyped_storage()) for weight in tuning.model.parameters()]
    assert all(storage() is not None for storage in storages)
    del tuning.model
    assert [storage() for storage in storages] == [None] * len(storages)
