"""torch answers a worker's death with an exception wherever the main thread is, also inside relight."""

import pytest


@pytest.mark.slow
def test_a_worker_that_dies_during_a_snapshot_does_not_spoil_it(project):
    script = project.write("""
        import multiprocessing, os, time, relight, torch
        class Net(torch.nn.Linear):
            def state_dict(self, *args, **kwargs):
                if step >= 3 and not os.path.exists("killed"):
                    open("killed", "x").close()
                    multiprocessing.active_children()[0].kill()
                    time.sleep(0.5)
                return super().state_dict(*args, **kwargs)
        model, step = Net(2, 1), 0
        optimizer = torch.optim.SGD(model.parameters())
        run = relight.Run(model=model, optimizer=optimizer)
        for x in run.batches(torch.utils.data.DataLoader(torch.ones(40, 2), 1, num_workers=1)):
            model(x).sum().backward()
            optimizer.step()
            step = run.step
        print(step)
    """)
    result = project.relight("run", "--snapshot-every=1", script)
    assert (result.stdout, project.report()["restarts"]) == ("40\n", 1), result.stderr
    assert "is killed by signal" not in result.stderr
