"""The spare interpreter: a restart from it is the same as one from cold, and it is never left behind."""

import json
import os
import signal
import subprocess

import psutil
import pytest

from support.commands import RELIGHT, is_gone, wait_until

pytestmark = pytest.mark.cold

AT_ONCE = {"RELIGHT_SPARE_AFTER_S": "0"}
SCRIPT = """
    import json, os, random, signal, sys, time
    warm = "torch" in sys.modules
    {preamble}
    random.seed(1)
    os.environ["TRACE"] = os.environ.get("TRACE", "") + "x"
    os.environ["TORCH_LOGS"] = "recompiles"
    import torch
    os.environ["TORCHDYNAMO_VERBOSE"] = "1"
    import relight
    model = torch.nn.Linear(1, 1)
    run = relight.Run(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters())))
    for x in run.batches(torch.ones(6, 1)):
        if run.step == 3:
            print(json.dumps(dict(
                pid=os.getpid(), warm=warm, random=random.random(), path=sys.path[:3], variables=dict(os.environ),
                logs=list(torch._logging._internal.log_state.artifact_names), verbose=torch._dynamo.config.verbose,
                blocked=list(signal.pthread_sigmask(signal.SIG_BLOCK, [])), threads=torch.get_num_threads(),
                score=open("/proc/self/oom_score_adj").read(),
            )), flush=True)
            sys.stdin.readline()
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def start(project, preamble=""):
    project.write(SCRIPT.format(preamble=preamble))
    command = [*RELIGHT, "run", "--snapshot-every", 1, "train.py"]
    process = project.start(command, env=AT_ONCE, stdin=subprocess.PIPE)
    first = json.loads(process.stdout.readline())
    return process, first, spare_beside(process, first["pid"])


def spare_beside(supervisor, trainer):
    def others():
        children = psutil.Process(supervisor.pid).children()
        return [each for each in children if each.pid != trainer and '"is_standby": true' in "".join(each.cmdline())]

    return wait_until(others, "there is a spare")[0]


@pytest.mark.slow
def test_the_script_cannot_tell_a_restart_from_the_spare(project):
    process, first, spare = start(project)
    os.kill(first["pid"], signal.SIGKILL)
    second = json.loads(process.stdout.readline())
    assert (first["warm"], second["warm"], second["pid"]) == (False, True, spare.pid)
    assert (first["verbose"], first["logs"]) == (True, ["recompiles"])
    del first["variables"]["_RELIGHT_COMMAND"], second["variables"]["_RELIGHT_COMMAND"]
    assert second | {"pid": 0, "warm": 0} == first | {"pid": 0, "warm": 0}
    family = [spare_beside(process, spare.pid), *psutil.Process(process.pid).children()]
    result = project.finish(process, "\n")
    assert result.returncode == 0, result.stderr
    assert all(map(is_gone, family))
    assert [project.report()[name] for name in ("status", "steps", "restarts")] == ["finished", 6, 1]


@pytest.mark.slow
@pytest.mark.parametrize("mishap", ["killed", "signalled", "refused"])
def test_a_spare_that_cannot_be_used_gives_way_to_a_new_interpreter(mishap, project):
    preambles = {
        "signalled": "signal.signal(signal.SIGUSR1, lambda *_: print('USR1', flush=True))",
        "refused": "assert not warm",
    }
    process, first, spare = start(project, preambles.get(mishap, ""))
    if mishap == "killed":
        spare.kill()
        wait_until(lambda: is_gone(spare), "it is gone")
    if mishap == "signalled":
        os.killpg(process.pid, signal.SIGUSR1)
        assert process.stdout.readline() == "USR1\n"
    os.kill(first["pid"], signal.SIGKILL)
    assert json.loads(process.stdout.readline())["warm"] is False
    result = project.finish(process, "\n")
    assert (result.returncode, "did not start in the spare" in result.stderr) == (0, mishap == "refused")
    assert is_gone(spare)


@pytest.mark.slow
def test_the_spare_ends_with_the_supervisor(project):
    process, first, spare = start(project)
    process.kill()
    wait_until(lambda: is_gone(spare), "the spare is gone")
    assert not is_gone(psutil.Process(first["pid"]))
    process.stdin.write("\n")
    process.stdin.flush()
    wait_until(lambda: project.report()["status"] == "finished", "the trainer has finished")


@pytest.mark.parametrize("value", ["soon", "-1", "nan"])
def test_a_delay_that_is_no_number_is_refused(value, project):
    result = project.relight("run", project.write(""), env={"RELIGHT_SPARE_AFTER_S": value})
    assert (result.returncode, "RELIGHT_SPARE_AFTER_S must be a number of seconds" in result.stderr) == (2, True)
    assert not (project.path / "relight-runs").exists()
