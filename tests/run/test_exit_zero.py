"""A run that exits with code 0 has not always finished."""

import signal
import sys

import pytest
import torch
from safetensors.torch import load_file

from support.commands import RELIGHT, wait_until

pytestmark = pytest.mark.slow

SCRIPT = """
import asyncio, os, signal, sys, time, torch
def train():
    global stop
    model = torch.nn.Linear(1, 1, bias=False)
    model.weight.data.zero_()
    optimizer = torch.optim.SGD(model.parameters(), 1.0)
    {setup}
    try:
        for step in {loop}:
            x = -1.0
            if step == 5 and sys.argv[1:]:
                {event}
            if stop:
                break
            optimizer.zero_grad()
            model(torch.tensor([x])).backward()
            optimizer.step()
    except (KeyboardInterrupt, RuntimeError):
        {caught}
    return model, optimizer
stop = False
{call}
"""


def script(project, event, setup="pass", caught="pass", loop="range(10)", call="kept = train()"):
    return project.write(SCRIPT.format(**locals()))


def handler(name, action):
    return f"signal.signal(signal.{name}, lambda *_: {action})"


def sent(name):
    return f"signal.raise_signal(signal.{name})"


NAN = "x = torch.nan"
CASES = {
    "Ctrl-C": ({"event": sent("SIGINT")}, "interrupted"),
    "Ctrl-C, in a function that returns": ({"event": sent("SIGINT"), "call": "train()"}, "interrupted"),
    "Ctrl-C after an event loop": ({"event": sent("SIGINT"), "setup": "signal.set_wakeup_fd(-1)"}, "interrupted"),
    "Ctrl-C, then exit": ({"event": sent("SIGINT"), "caught": "sys.exit(0)"}, "interrupted"),
    "SIGTERM exits": ({"event": sent("SIGTERM"), "setup": handler("SIGTERM", "sys.exit()")}, "interrupted"),
    "SIGTERM sets a flag": (
        {"event": sent("SIGTERM"), "setup": handler("SIGTERM", "globals().update(stop=1)")},
        "interrupted",
    ),
    "SIGHUP, then _exit": ({"event": sent("SIGHUP"), "setup": handler("SIGHUP", "os._exit(0)")}, "interrupted"),
    "a stop": ({"event": NAN}, "failed"),
    "a stop, in a function that returns": ({"event": NAN, "call": "train()"}, "failed"),
    "a stop, then _exit": ({"event": NAN, "caught": "os._exit(0)"}, "failed"),
}


@pytest.mark.parametrize("case", CASES)
def test_the_weights_are_kept(case, project):
    parts, status = CASES[case]
    every = "1" if "os._exit" in str(parts) else "100"
    result = project.relight("run", "--snapshot-every", every, script(project, **parts), "cut")
    report = project.report()
    assert (result.returncode, report["status"], report["checkpoint"]["step"]) == (0, status, 5), result.stderr
    assert load_file(report["checkpoint"]["weights"])["weight"] == torch.tensor(5.0)
    assert result.stderr.count("Saved: weights") == 1


def test_the_model_is_held_when_a_function_returns_after_its_last_step(project):
    setup = handler("SIGTERM", "globals().update(stop=1)")
    hook = f"optimizer.register_step_pre_hook(lambda *_: {sent('SIGTERM')})"
    project.relight("run", "--snapshot-every", "100", script(project, hook, setup, call="train()"), "cut")
    assert load_file(project.report()["checkpoint"]["weights"])["weight"] == torch.tensor(6.0)


def test_the_handler_for_ctrl_c_still_counts_as_the_default(project):
    call = "train(); print(signal.getsignal(signal.SIGINT) is signal.default_int_handler)"
    assert project.relight("run", script(project, "pass", call=call)).stdout == "True\n"


def test_they_are_kept_without_the_command_too(project):
    result = project.python(script(project, sent("SIGINT"), "import relight; relight.protect()"), "cut")
    assert (result.returncode, project.report()["checkpoint"]["step"]) == (0, 5)


@pytest.mark.parametrize(
    ("name", "setup"), [("SIGUSR1", handler("SIGUSR1", "None")), ("SIGHUP", "signal.signal(1, signal.SIG_IGN)")]
)
def test_a_signal_that_stops_nothing_leaves_a_finished_run(name, setup, project):
    result = project.relight("run", script(project, sent(name), setup), "cut")
    report = project.report()
    assert (result.stderr, report["status"], report["steps"], report["checkpoint"]) == ("", "finished", 10, None)


def test_sighup_saves_the_present_state(project):
    result = project.relight("run", "--snapshot-every", "100", script(project, sent("SIGHUP")), "cut")
    assert (result.returncode, project.report()["checkpoint"]["step"]) == (-signal.SIGHUP, 6)


@pytest.mark.parametrize("command", [[*RELIGHT, "run"], [sys.executable]], ids=["relight run", "python"])
def test_a_signal_that_an_event_loop_takes_is_seen(command, project):
    wait = """
async def wait():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (event := asyncio.Event()).set)
    open("waiting", "w").close()
    await event.wait()
kept = train()
asyncio.run(wait())
"""
    process = project.start([*command, script(project, "pass", "import relight; relight.protect()", call=wait)])
    wait_until((project.path / "waiting").exists, "the script waits")
    process.terminate()
    assert (project.finish(process).returncode, project.report()["checkpoint"]["step"]) == (0, 10)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGUSR1"])
def test_a_run_whose_own_handler_exits_is_resumed(name, project):
    setup = f"import relight; run = relight.Run(model=model, optimizer=optimizer); {handler(name, 'sys.exit(0)')}"
    script(project, sent(name), setup, loop="run.batches(range(10))", call="print(train()[0].weight.item())")
    assert project.relight("run", "--dir", "run", "train.py", "cut").returncode == 0
    resumed = project.relight("run", "--dir", "run", "train.py")
    assert (resumed.stdout, project.report("run")["status"]) == ("10.0\n", "finished"), resumed.stderr


def test_ranks_that_catch_a_stop_keep_their_exit_code(project):
    setup = "torch.distributed.init_process_group('gloo'); model = torch.nn.parallel.DistributedDataParallel(model)"
    call = "kept = train(); time.sleep(int(os.environ['RANK']) * 3); print('ended')"
    result = project.relight("run", "--nproc", "2", script(project, NAN, setup, call=call), "cut")
    report = project.report()
    assert (result.returncode, result.stdout.count("ended")) == (0, 2), result.stderr
    assert (report["status"], report["checkpoint"]["step"]) == ("failed", 5)
