"""Which snapshot a restart finds in the slots that checkpoint writers have handed over. This process plays them all."""

import contextlib
import json
import os
import random

import pytest

from relight.record.checkpoint.handover import offered_snapshot
from relight.record.config import Program
from relight.record.events.writer import EventWriter
from relight.record.rank_info import RankInfo
from relight.record.shm import DATA_START, SharedMemory
from relight.record.start import start_run
from relight.util.process import ProcessId

ENTRY = {"kind": "object", "type": "dict", "variable": None, "state": {}, "tensors": {}}


@pytest.fixture
def folder(tmp_path):
    return start_run(Program(name="test"), tmp_path / "run").folder


@pytest.fixture
def hand_over(folder):
    def offer(rank, size, steps, entry="_position"):
        memory = opened.enter_context(contextlib.closing(SharedMemory.create()))
        for slot, step in zip(memory.slots, steps, strict=False):
            snapshot = {"step": step, "exact": True, "created": 1.0 + step + rank, "notes": []}
            snapshot |= {"process": vars(ProcessId.current()), "objects": {entry: ENTRY}, "part": {"name": str(step)}}
            slot.commit(step, json.dumps(snapshot).encode(), DATA_START)
        EventWriter(folder, RankInfo(rank=rank, size=size, launch="test")).handed_over(memory.descriptors, mark=0)

    with contextlib.ExitStack() as opened:
        yield offer


@pytest.mark.parametrize("seed", range(20))
def test_it_is_the_newest_that_all_ranks_have(seed, folder, hand_over):
    seeded = random.Random(seed)
    of_ranks = [seeded.sample(range(1, 4), seeded.choice([1, 2, 2, 2])) for _ in range(seeded.randint(1, 4))]
    for rank in seeded.sample(range(len(of_ranks)), len(of_ranks)):
        assert offered_snapshot(folder) is None
        hand_over(rank, len(of_ranks), of_ranks[rank])
    descriptors, found = len(os.listdir("/proc/self/fd")), offered_snapshot(folder)
    assert (found and found.step) == max(set.intersection(*map(set, of_ranks)), default=None)
    assert len(os.listdir("/proc/self/fd")) == descriptors


def test_one_without_a_position_is_of_no_use(folder, hand_over):
    hand_over(0, 1, [1], entry="model")
    assert offered_snapshot(folder) is None


@pytest.mark.parametrize("descriptors", [[], [0, 1, 2, 0, 1], [-1] * 5, [10**9] * 5])
def test_other_files_than_slots_are_not_opened(descriptors, folder):
    EventWriter(folder).handed_over(descriptors, mark=0)
    assert offered_snapshot(folder) is None
