"""With its callback, or with `Run` under Accelerate, a killed run ends as one without relight: weights and logs."""

import json
import signal

import pytest

from support.commands import WITH_SUPPORT
from support.frameworks import PRELOADED

pytestmark = [pytest.mark.slow, pytest.mark.preload(*PRELOADED)]

KILLED_AT = (5, 8)  # At the edge of an epoch, and inside one.


@pytest.mark.parametrize(("framework", "ways"), [("trainer", 5), ("lightning", 7), ("accelerate", 3)])
def test_every_way_of_training(framework, ways, project):
    def driven(*arguments, **options):
        return project.python("-m", "support.driven", *arguments, env=WITH_SUPPORT, **options)

    names = [name for name in driven().stdout.splitlines() if name.startswith(framework)]
    assert len(names) == ways
    for name in names:
        (home := project.path / name).mkdir()
        lives = [["plain"], *(["resumed", "run", step] for step in KILLED_AT), ["resumed", "run"]]
        results = [driven(name, *arguments, cwd=home) for arguments in lives]
        messages = "".join(each.stderr for each in results)
        assert [each.returncode for each in results] == [0, -signal.SIGKILL, -signal.SIGKILL, 0], (name, messages)
        assert json.loads((home / "plain").read_text()) == json.loads((home / "resumed").read_text()), name
        events = map(json.loads, (home / "run/events.jsonl").read_text().splitlines())
        resumed_at = [each["step"] for each in events if each["event"] == "resume"]
        assert resumed_at == ([4, 7] if "two optimizers" in name else [5, 8]), name
        assert "not exact" not in messages
        assert "not be exact" not in messages
