"""The frameworks' DeepSpeed and FSDP2 modes, on two ranks of an unmodified script."""

import pytest

from support import zero
from support.frameworks import PRELOADED
from support.zero import ends, variables

pytestmark = pytest.mark.slow
preloaded = pytest.mark.preload(*PRELOADED)  # Not for DeepSpeed: Transformers would remember that it is missing.


@pytest.mark.parametrize(
    ("script", "mode"),
    [
        pytest.param(zero.TRAINER, "3", id="Trainer with ZeRO 3"),
        pytest.param(zero.TRAINER, "FSDP2", id="Trainer with FSDP2", marks=preloaded),
        pytest.param(zero.LIGHTNING, "", id="Lightning with FSDP2", marks=preloaded),
    ],
)
def test_ranks_end_as_if_none_was_killed(script, mode, project):
    project.write(script)
    plain = project.python("train.py", mode, env=variables())
    assert plain.returncode == 0, plain.stderr
    expected = ends(project)
    result = project.relight("run", "--resume", "--snapshot-every=4", "train.py", mode, env=variables(KILL_AT=9))
    assert (result.returncode, ends(project)) == (0, expected), result.stderr
    assert "resuming from step 8" in result.stderr
    report = project.report()
    assert ([each["cause"] for each in report["incidents"]], report["notes"]) == (["killed"], [])
    assert report["resumes"] == [{"step": 8, "check": "same"}]
    assert "could not be saved" not in result.stderr
