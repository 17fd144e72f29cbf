"""The fault campaign. By default each kind of fault strikes once; `make campaign` runs FAULTS=500 of them."""

import os
import random
import tempfile
from pathlib import Path

import pytest

from campaign.episode import KINDS, Episode

pytestmark = pytest.mark.slow

LAYOUTS = ("alone", "DDP", "alone", "FSDP2", "alone")
SCRIPTS = ("Run", "unmodified")


def episodes():
    seed = int(os.environ.get("SEED", 0))
    if "FAULTS" not in os.environ:
        return [(seed, "alone", script) for script in SCRIPTS]
    count = -(-int(os.environ["FAULTS"]) // len(KINDS))
    return [(each, LAYOUTS[each % len(LAYOUTS)], SCRIPTS[each // 2 % 2]) for each in range(seed, seed + count)]


@pytest.fixture
def temporary():
    """A loader's worker puts a socket here, and pytest's own folders can be too long for a socket's 107 bytes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.mark.parametrize(("seed", "layout", "script"), episodes())
def test_nothing_is_unreadable_inexact_misdiagnosed_or_left_behind(seed, layout, script, project, temporary):
    episode = Episode(project, seed, random.Random(seed).sample(KINDS, len(KINDS)), layout, script, temporary)
    assert episode.play() == {}, (episode.plan, episode.problems)
