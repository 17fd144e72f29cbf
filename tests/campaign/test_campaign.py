"""The fault campaign. By default each kind of fault strikes one `Run` and one unmodified script.

`make campaign` plans at least FAULTS of them, in runs whose seeds count up from SEED. With SETUP, a name from the
counts at its end, all runs have that set-up.
"""

import contextlib
import os
import tempfile
from pathlib import Path

import pytest

from campaign.episode import Episode
from campaign.plan import SETUPS, Setup, episodes
from support import forks, zero

pytestmark = [pytest.mark.slow, pytest.mark.cold]  # `started_as_forks` chooses the fork server.

_COMPILER = ("torch._inductor.compile_fx",)  # DeepSpeed imports it too.


def chosen_episodes():
    seed = int(os.environ.get("SEED") or 0)
    if "FAULTS" not in os.environ:
        return [(seed, Setup("Run"), 1), (seed + 1, Setup("unmodified", model="frozen"), 1)]
    only = {"": None, **{str(each): each for each in SETUPS}}[os.environ.get("SETUP", "")]
    return episodes(int(os.environ["FAULTS"]), seed, only)


@pytest.fixture
def temporary():
    """A loader's worker puts a socket here, and pytest's own folders can be too long for a socket's 107 bytes."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@pytest.fixture
def started_as_forks(setup, monkeypatch, tmp_path_factory):
    """Sets the variables that the set-up needs, and has a fork server import its libraries."""
    preloaded = (*_COMPILER, "deepspeed") if setup.is_zero else _COMPILER if setup.model == "compiled" else ()
    if setup.is_zero:
        for name, value in zero.variables().items():
            if name in ("PYTHONPATH", "DS_ACCELERATOR"):
                monkeypatch.setenv(name, value)
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "inductor"))
    with forks.forking(preloaded) if forks.is_possible() else contextlib.nullcontext():
        yield


@pytest.mark.usefixtures("started_as_forks")
@pytest.mark.parametrize(("seed", "setup", "rounds"), chosen_episodes(), ids=str)
def test_nothing_is_lost_inexact_misdiagnosed_or_left_behind(seed, setup, rounds, project, temporary, record_property):
    episode = Episode(project, seed, setup, setup.kinds * rounds, temporary)
    problems = episode.play()
    counts = {"struck": dict(episode.struck), "problems": [kind for kind, _ in problems]}
    record_property("episode", {"seed": seed, "setup": str(setup), **counts})
    described = "\n".join(f"{kind}: {description}" for kind, description in problems)
    assert not problems, f"{described}\nThe whole output is in {project.path / 'run.log'}"
