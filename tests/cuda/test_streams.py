"""Work that the device has not done yet when the host goes on, and scripts that use several streams or GPUs."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from relight.runtime import stalled_device
from support import cuda_host, devices
from support.protected import assert_same, state_of


def test_a_bad_index_on_a_stream_that_was_not_joined_is_reported(protect):
    protect()
    table, side = nn.Embedding(5, 2).cuda(), torch.cuda.Stream()
    optimizer, good = torch.optim.SGD(table.parameters()), torch.zeros(2, dtype=torch.long, device="cuda")
    bad = good + 7
    for ids in (good, good, bad):  # The first ones leave valid extremes in the memory that the next will be given.
        torch.cuda.synchronize()
        with torch.cuda.stream(side):
            devices.hold_stream(0.3 if ids is bad else 0)
            table(ids)
        table(good).sum().backward()
        if ids is not bad:
            optimizer.step()
    with pytest.raises(BadBatchError, match="got index 7"):
        optimizer.step()


def test_the_snapshot_at_a_loaders_end_counts_at_once(protect):
    protected, model = protect(snapshot_every=1), nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for x in DataLoader(torch.ones(3, 4).cuda(), None):
        model(x).sum().backward()
        optimizer.step()
        devices.hold_stream(0.1)
    assert protected.training.checkpointer.snapshot_step() == 3


@pytest.mark.parametrize("in_update", [False, True])
def test_a_ranks_rescue_does_not_wait_for_a_stalled_device(in_update, protect, monkeypatch):
    monkeypatch.setattr(stalled_device, "world_size", lambda: 2)
    monkeypatch.setattr(stalled_device, "_PATIENCE_S", 0.1)
    protected, model = protect(snapshot_every=100), nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for step in range(2):
        model(torch.ones(4, device="cuda")).sum().backward()
        if step and in_update:
            optimizer.register_step_post_hook(lambda *_: devices.hold_stream(10))
        optimizer.step()
    if not in_update:
        expected = state_of(model)
        devices.hold_stream(10)
    checkpoint = protected.shutdown(KeyError()).saved.checkpoint
    assert not torch.cuda.current_stream().query()
    if in_update:
        assert checkpoint is None
    else:
        assert_same(load_file(checkpoint.file("model")), expected)


@pytest.mark.stand_in
def test_a_slot_that_the_writer_has_emptied_is_unpinned(protect):
    protected, model = protect(snapshot_every=100), nn.Linear(4, 4).cuda()
    optimizer, pinned = torch.optim.SGD(model.parameters()), []
    for _ in range(2):
        model(torch.ones(4, device="cuda")).sum().backward()
        optimizer.step()
        protected.snapshotter.wait()
        pinned.append(cuda_host.count(cuda_host.Counter.PINNED_BYTES))
        for slot in protected.memory.slots:
            slot.release_memory()
    assert pinned[1] < pinned[0]


@pytest.mark.slow
def test_a_kill_in_the_evaluation_after_the_last_epoch_loses_no_step(project, write):
    script = write("""
        import relight
        model = nn.Linear(4, 4).cuda()
        optimizer = torch.optim.SGD(model.parameters())
        run = relight.Run(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for x in run.batches(list(torch.ones(3, 4).cuda())):
                model(x).sum().backward()
                optimizer.step()
            devices.hold_stream(0.3)
        os.kill(os.getpid(), signal.SIGKILL)
    """)
    project.relight("run", "--snapshot-every", "100", "--max-restarts", "0", script)
    assert project.report()["checkpoint"]["step"] == 6


@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_the_scripts_search_for_its_own_syncs_does_not_hinder_the_gate(protect, capfd):
    protected, table = protect("skip", snapshot_every=1), nn.Embedding(5, 2).cuda()
    optimizer, before = torch.optim.SGD(table.parameters()), state_of(table)
    batches = [(torch.tensor([index]).cuda(), factor) for index, factor in ((1, 0), (7, 1), (1, math.nan), (1, 0))]
    torch.cuda.set_sync_debug_mode("error")
    try:
        for ids, factor in batches:
            optimizer.zero_grad()
            (table(ids).sum() * factor).backward()
            optimizer.step()
        with torch.inference_mode():
            table(ids)
        saved = protected.shutdown(KeyError()).saved
        with pytest.raises(RuntimeError, match="synchronizing"):
            ids[ids > 0]  # a guarded op that syncs by itself
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert [incident.cause for incident in protected.incidents] == ["index-out-of-range", "non-finite", "exception"]
    assert (saved.checkpoint.step, saved.checkpoint.origin) == (4, "rescue")
    assert_same(state_of(table), before)
    assert "failed" not in capfd.readouterr().err


@pytest.mark.slow
@pytest.mark.stand_in
@pytest.mark.parametrize("spread", ["nn.DataParallel(model.cuda())", "over_two_gpus(model)"])
def test_a_bad_index_on_one_of_two_gpus_is_named(spread, project, write):
    script = write(f"""
        def over_two_gpus(model):
            model.body.cuda(1).register_forward_pre_hook(lambda _, args: args[0].cuda(1))
            model.head.cuda(0).register_forward_pre_hook(lambda _, args: args[0].cuda(0))
            return model

        model = nn.Sequential()
        model.body, model.head = nn.Sequential(nn.Embedding(9, 4)), nn.Linear(4, 1)
        decoy = nn.DataParallel(nn.Sequential(nn.Sequential(nn.Embedding(9, 4))).cuda())
        parallel, optimizer = {spread}, torch.optim.SGD(model.parameters())
        for ids in DataLoader(torch.arange(10), 2):
            parallel(ids.cuda()).sum().backward()
            optimizer.step()
    """)
    result = project.relight("run", script, env={"CUDA_HOST_GPUS": "2"})
    report = project.report()
    assert "body.0, an Embedding(9, 4), got index 9" in result.stderr
    assert (report["incidents"][0]["samples"], report["checkpoint"]["step"]) == ([9], 4)


def test_a_fused_step_does_not_wait_for_the_device_and_is_still_dropped(protect):
    protect(snapshot_every=1000)
    table, ids = nn.Embedding(5, 2).cuda(), torch.zeros(2, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(table.parameters(), fused=True)

    def step(ids):
        table(ids).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(8):  # The weights are looked at in the first updates.
        step(ids)
    expected = state_of(table)
    devices.hold_stream(2)
    step(ids + 7)
    assert not torch.cuda.current_stream().query()
    with pytest.raises(BadBatchError, match="got index 7"):
        step(ids)
    assert_same(state_of(table), expected)
