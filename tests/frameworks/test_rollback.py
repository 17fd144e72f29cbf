"""A divergence is rolled back under each framework."""

import pytest

from support.commands import WITH_SUPPORT
from support.frameworks import FITS, PRELOADED

pytestmark = [pytest.mark.slow, pytest.mark.preload(*PRELOADED)]


@pytest.mark.parametrize("fit", FITS)
def test_weights_that_are_ruined_once_come_back(fit, project):
    script = project.write(f"""
        import itertools, torch
        from support.frameworks import FITS, Net
        torch.manual_seed(0)
        net, calls = Net(), itertools.count()
        def ruin(*_):
            if next(calls) == 22:
                net.layers[3].weight.data.mul_(1e4)
        net.register_forward_pre_hook(ruin)
        FITS["{fit}"](net, [{{"x": torch.randn(4), "labels": index % 3}} for index in range(160)], "cpu")
        print("largest", net.layers[3].weight.abs().max().item() < 10)
    """)
    result = project.relight("run", "--on-divergence=rollback", "--snapshot-every=5", script, env=WITH_SUPPORT)
    report = project.report()
    assert [(each["cause"], each["action"]) for each in report["incidents"]] == [("divergence", "rolled-back")]
    assert (report["status"], report["steps"]) == ("finished", 80)
    assert "largest True" in result.stdout, result.stderr
