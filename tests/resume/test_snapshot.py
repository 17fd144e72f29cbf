"""Snapshots: what is in a slot, when it counts, and what happens where there is no room."""

import copy
import itertools
import math
import os
import threading
import weakref
from contextlib import suppress

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from relight.record.checkpoint.manifest import list_checkpoints
from relight.state.checkpoint_reader import CheckpointReader
from relight.state.data_position import loader_cursor
from relight.state.snapshot import slot_pool, slot_writer
from relight.util.secrets import REMOVED, without_secrets
from support import cuda_host, devices
from support.commands import wait_until
from support.devices import count_syncs
from support.protected import assert_same, state_of


class Training:
    def __init__(self, device, width=4, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width)).to(device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), **options)
        self.data = list(torch.randn(6, 3, 4).to(device))
        self.after = [state_of(self.model)]

    def run(self, data=None, between=lambda step: None, record=True):
        for x in DataLoader(self.data, None) if data is None else data:
            between(len(self.after) - 1)
            self.optimizer.zero_grad()
            self.model(x.to(self.model[0].weight.dtype)).pow(3).sum().backward()
            self.optimizer.step()
            self.after.append(state_of(self.model) if record else None)


def in_slots(protected):
    protected.snapshotter.wait()
    sources = [CheckpointReader.of_slot(slot) for slot in protected.memory.newest_first() if slot.sequence]
    return {source.step: source.state("model") for source in sources}


@pytest.mark.parametrize("with_loader", [True, False])
@pytest.mark.parametrize("width", [4, 500_000], ids=["small", "checked in the background"])
def test_the_slots_hold_the_last_two_states(with_loader, width, device, protect):
    protected, training = protect(snapshot_every=2), Training(device, width)
    training.run(None if with_loader else training.data)
    assert_same(in_slots(protected), {6: training.after[6], 4: training.after[4]})


@pytest.fixture
def slow_thread(monkeypatch):
    """Has the snapshot's thread wait before it copies anything, until the event that is returned is set."""

    def slow_copy(writer, indices, tensors):
        if indices and threading.current_thread() is not threading.main_thread():
            copied.append(len(indices))
            may_copy.wait()
        original(writer, indices, tensors)

    original, may_copy, copied = slot_writer.SlotWriter.copy, threading.Event(), []
    monkeypatch.setattr(slot_writer.SlotWriter, "copy", slow_copy)
    yield may_copy, copied
    may_copy.set()


def test_a_large_optimizer_is_copied_beside_the_forward_pass_and_before_the_update(protect, slow_thread):
    protected, training, (may_copy, copied) = protect(snapshot_every=4), Training("cpu", 500_000), slow_thread
    expected = {}

    def between(step):
        if step == 4:  # The batch has come although nothing is copied yet. Without a wait, the update would be first.
            expected.update(copy.deepcopy(training.optimizer.state_dict()["state"]))
            threading.Timer(1, may_copy.set).start()

    training.run(between=between, record=False)
    protected.snapshotter.wait()
    source = CheckpointReader.of_slot(protected.memory.newest_unlocked())
    assert (source.step, copied) == (4, [12])
    assert_same(source.state("optimizer")["state"], expected)


def test_a_snapshot_does_not_count_if_the_script_changes_the_optimizer_meanwhile(protect, slow_thread):
    protected, training, (may_copy, copied) = protect(snapshot_every=2), Training("cpu", 500_000), slow_thread

    def reset_momentum(step):
        if step == 2:
            next(iter(training.optimizer.state.values()))["exp_avg"].zero_()
            may_copy.set()
            assert list(in_slots(protected)) == [0]

    training.run(between=reset_momentum, record=False)
    assert (list(in_slots(protected)), copied) == ([6, 4], [12])  # The later ones were copied at once.


def test_a_write_that_ends_after_the_threads_check_takes_the_snapshot_back(protect):
    protected, training = protect(snapshot_every=2), Training("cpu", 500_000)

    def reset_momentum(step):
        if step == 2:
            wait_until(lambda: not protected.snapshotter.busy, "the snapshot counts")
            state = next(iter(training.optimizer.state.values()))
            state["exp_avg"].zero_()
            storage = weakref.ref(state["exp_avg_sq"].untyped_storage())
            state["exp_avg_sq"] = state["exp_avg_sq"].clone()
            assert storage() is None
        if step == 3:
            assert list(in_slots(protected)) == [0]

    training.run(between=reset_momentum, record=False)
    assert list(in_slots(protected)) == [6, 4]


def test_the_first_snapshot_precedes_the_first_update(device, protect):
    protected, training = protect(snapshot_every=100), Training(device)
    training.run()
    assert_same(in_slots(protected), {0: training.after[0]})


def test_the_interval_follows_the_cost(protect):
    protected, training = protect(), Training("cpu")
    schedule = protected.training.checkpointer.schedule
    training.run()
    schedule.start_from(1)
    for costs_s, due in (([1000.0] * 3, False), ([0.0, 1000.0], False), ([0.0], True)):
        protected.snapshotter.costs_s.extend(costs_s)
        assert schedule.is_due(6, 6) == due


def test_snapshots_cost_no_sync(accelerator, protect):
    def syncs():
        training = Training(accelerator)
        batches = itertools.islice(DataLoader(training.data, None), 6)  # The end of a loader waits for the last copy.
        return count_syncs(lambda: training.run(batches, record=False)), training

    syncs()
    before, _ = syncs()
    protected = protect(snapshot_every=1)
    after, _ = syncs()
    assert after - before == 6
    assert 5 in in_slots(protected)


def test_a_copy_that_a_device_fault_cut_short_does_not_count(accelerator, protect):
    if accelerator == "cuda" and not cuda_host.is_loaded():
        pytest.skip("a real card does not recover")
    protected, training = protect(snapshot_every=1), Training(accelerator)
    training.run(training.data[:3])
    protected.snapshotter.wait()
    checkpointer = protected.training.checkpointer
    devices.fail_assert(late=True)
    with suppress(torch.AcceleratorError):
        checkpointer.snapshot(checkpointer.provider.for_snapshot, overlap=True)
    with pytest.raises(torch.AcceleratorError):
        protected.snapshotter.wait()
    devices.recover()
    assert_same(in_slots(protected), {3: training.after[3]})


def test_an_update_that_makes_nan_weights(device, protect):
    protected, training = protect("skip", snapshot_every=1), Training(device)

    def spoil(step):
        training.optimizer.param_groups[0]["lr"] = math.inf if step == 8 else 0.001

    training.run(between=spoil)
    with pytest.raises(BadBatchError) as caught:
        training.run(between=spoil)
    report = protected.shutdown(caught.value)
    (incident,) = report.incidents
    assert (incident.cause, incident.phase, incident.step, incident.action) == ("non-finite", "optimizer", 8, "stopped")
    assert "That is the last snapshot: the weights hold NaN." in report.message
    (checkpoint,), _ = list_checkpoints(protected.folder)
    assert checkpoint.step == 8
    assert_same(load_file(checkpoint.file("model")), training.after[8])


def test_adam_on_float16(device, protect):
    protected = protect()
    table = nn.Embedding(5, 2).to(device).half()
    optimizer, before = torch.optim.Adam(table.parameters()), state_of(table)

    def train():
        for _ in range(3):  # Only the rows that are never looked up turn NaN, so the loss does not show it.
            table(torch.tensor([0], device=device)).sum().backward()
            optimizer.step()

    incident = protected.incident_of(train)
    assert (incident.phase, incident.step, incident.source) == ("optimizer", 0, "optimizer.step()")
    assert "eps of 1e-8 rounds to 0" in incident.advice[0]
    assert_same(load_file(list_checkpoints(protected.folder)[0][0].file("model")), before)


def test_weights_that_are_infinite_on_purpose(device, protect):
    protected, training = protect(snapshot_every=1), Training(device)
    training.model.register_parameter("forbidden", nn.Parameter(torch.tensor([-math.inf], device=device)))
    training.optimizer.add_param_group({"params": [training.model.forbidden]})
    training.run()
    protected.training.finish()
    assert (protected.incidents, list(in_slots(protected))) == ([], [6, 5])


def test_an_error_in_the_middle_of_an_update_rescues_the_snapshot(protect):
    protected, training = protect(snapshot_every=1), Training("cpu", foreach=False)

    def spoil(step):
        if step == 4:
            del training.optimizer.state[training.model[1].bias]["exp_avg"]

    with pytest.raises(KeyError) as caught:
        training.run(between=spoil)
    assert "the error came in the middle of an update" in protected.shutdown(caught.value).message
    assert_same(load_file(list_checkpoints(protected.folder)[0][0].file("model")), training.after[4])


@pytest.mark.parametrize(
    ("free_mb", "message", "steps_in_memory", "steps_on_disk"),
    [(1000, "", [6, 4], []), (30, "One snapshot is kept in memory, not two", [6], []), (2, "None is kept", [], [6, 4])],
)
def test_without_room_for_two_slots(free_mb, message, steps_in_memory, steps_on_disk, protect, monkeypatch, capfd):
    protected = protect(snapshot_every=2)
    monkeypatch.setattr(
        slot_pool, "free_host_memory", lambda: free_mb * 2**20 - sum(s.size for s in protected.memory.slots)
    )
    Training("cpu", width=100_000).run()
    said = capfd.readouterr().err
    assert said.count(message) == 1 if message else said == ""
    assert list(in_slots(protected)) == steps_in_memory
    assert [each.step for each in list_checkpoints(protected.folder)[0]] == steps_on_disk


def test_secrets_are_kept_out_of_the_recorded_arguments():
    ordinary = [
        "--max-tokens",
        "512",
        "--tokenizer=gpt2",
        "--eos-token",
        "</s>",
        "--label-key",
        "y",
        "--token",
        "--fp16",
    ]
    secret = ["--hf-token", "abc", "wandb.api_key=abc", "s3://me:abc@host/x", "hf_" + "a" * 30]
    expected = ["--hf-token", REMOVED, f"wandb.api_key={REMOVED}", f"s3://{REMOVED}@host/x", REMOVED]
    assert without_secrets(ordinary + secret) == ordinary + expected


def test_catching_up_shows_progress_and_notices_another_order(protect, monkeypatch, capfd):
    monkeypatch.setattr(loader_cursor, "_PROGRESS_EVERY_S", 0)
    training = protect().training
    parts = training.loop.batches, training.position.passes
    first = loader_cursor.LoaderCursor(DataLoader(range(8), sampler=[0, 1, 2, 3], num_workers=1), *parts)
    first.open()
    assert [first.fetch().item() for _ in range(3)] == [0, 1, 2]
    again = loader_cursor.LoaderCursor(DataLoader(range(8), sampler=[3, 2, 1, 0], num_workers=1), *parts)
    assert again.fast_forward(first.record()) == "the loader now gives its samples in another order"
    assert "catching up, batch 1 of 3" in capfd.readouterr().err


def test_a_validation_neither_is_snapshotted_nor_spoils_the_slots(protect):
    protected, training = protect(snapshot_every=1), Training("cpu")

    def validate():
        weights = state_of(training.model)
        training.model.load_state_dict({name: torch.zeros_like(each) for name, each in weights.items()})
        with torch.inference_mode():
            list(validation)
        training.model.load_state_dict(weights)

    validation = DataLoader(range(2))
    validate()
    for x in DataLoader(training.data, None):
        training.optimizer.zero_grad()
        training.model(x).pow(3).sum().backward()
        training.optimizer.step()
        validate()
    assert_same(in_slots(protected)[6], state_of(training.model))


def test_a_note_of_the_batch_that_is_read_while_it_is_written_is_empty(protect):
    memory, old, new = protect().memory, {"keys": list(range(300, 400))}, {"keys": list(range(100))}
    descriptor = memory.descriptors[2]
    memory.note_batch(old)
    before = os.pread(descriptor, 4096, 0)
    memory.note_batch(new)
    after = os.pread(descriptor, 4096, 0)
    assert memory.current_batch() == new
    for written in range(len(after)):
        os.pwrite(descriptor, after[:written] + before[written:], 0)
        assert memory.current_batch() in ({}, old, new)
