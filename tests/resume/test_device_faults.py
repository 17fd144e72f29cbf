"""A device-side assert that the guard cannot see, wherever it first shows. And what a restart finds on the device."""

import psutil
import pytest

from support.commands import RELIGHT, is_gone

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, sys
    import torch
    import relight
    from torch.utils.data import DataLoader

    device = os.environ["DEVICE"]
    model = torch.nn.Linear(4, 4, bias=False).to(device)
    optimizer = torch.optim.SGD(model.parameters())
    run = relight.Run(model=model, optimizer=optimizer)
    for batch in run.batches(DataLoader(torch.arange(8.0)[:, None].expand(8, 4), 1)):
        x = batch.to(device)
        if batch[0, 0] == 4 and not x.is_cpu:
            from support.devices import fail_assert
            fail_assert()
        {first_call}.sum().backward()
        optimizer.step()
"""
LIKE_TRITON = "(x if batch[0, 0] != 4 else exec('raise RuntimeError(\"the launch has failed\")'))"


@pytest.mark.parametrize(
    "first_call", ["model(x * 1)", "model(x)", f"model({LIKE_TRITON})"], ids=["a kernel", "cuBLAS", "another library"]
)
def test_the_batch_is_dropped_wherever_the_assert_shows(first_call, accelerator, project):
    script = project.write(SCRIPT.format(first_call=first_call))
    result = project.relight("run", "--on-bad-batch", "skip", "--snapshot-every", "2", script, device=accelerator)
    assert (result.returncode, "without the batch that failed twice" in result.stderr) == (0, True), result.stderr
    assert {(incident["cause"], incident["step"]) for incident in project.report()["incidents"]} == {
        ("device-assert", 4)
    }
    assert first_call == "model(x)" or ("It first showed as RuntimeError" in result.stderr) == (
        LIKE_TRITON in first_call
    )


LEAVES_PROCESSES = """
    import multiprocessing, os, signal, subprocess, sys
    import psutil, torch, relight

    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    multiprocessing.set_start_method("fork")
    model = torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters())
    run = relight.Run(model=model, optimizer=optimizer)
    if os.path.exists("pids"):
        print([is_running(int(pid)) for pid in open("pids").read().split()])
    for x in run.batches(list(torch.ones(4, 4))):
        model(x).sum().backward()
        optimizer.step()
        if run.step == 2 and not os.path.exists("pids"):
            manager, quiet = multiprocessing.Manager(), dict(stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            stubborn = subprocess.Popen(["sh", "-c", "trap '' TERM; echo; exec sleep 300 2>&-"], stdout=subprocess.PIPE)
            stubborn.stdout.readline()
            daemon = subprocess.Popen(["sleep", "300"], start_new_session=True, **quiet)
            with open("pids", "w") as file:
                print(manager._process.pid, stubborn.pid, daemon.pid, file=file)
            os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.cold
@pytest.mark.parametrize("options", [[], ["--nproc", "1"]], ids=["one process", "ranks"])
def test_a_restart_waits_for_the_end_of_what_the_trainer_has_left_but_for_a_daemon(options, project):
    result = project.relight("run", "--snapshot-every", "1", *options, project.write(LEAVES_PROCESSES))
    daemon = psutil.Process(int((project.path / "pids").read_text().split()[-1]))
    assert not is_gone(daemon)
    daemon.kill()
    assert (result.returncode, result.stdout) == (0, "[False, False, True]\n"), result.stderr
    assert "ended what the script had left running" in result.stderr


@pytest.mark.cold
def test_without_a_restart_the_scripts_background_jobs_go_on(project):
    script = project.write(
        LEAVES_PROCESSES.replace("multiprocessing.Manager()", "None").replace("manager._process.pid, ", "")
    )
    project.finish(process := project.start([*RELIGHT, "run", "--nproc", "1", "--max-restarts", "0", script]))
    left = [psutil.Process(int(pid)) for pid in (project.path / "pids").read_text().split()]
    assert process.returncode
    assert not any(map(is_gone, left))
    for each in left:
        each.kill()
