"""`--notify`, against a web server on loopback."""

import os
import signal
import socket
import sys

import pytest

from relight.incidents.incident import Incident
from relight.supervisor.notify.rate_limit import PAUSE_S, RateLimit
from support.commands import RELIGHT, wait_until
from support.ranks import ON_LOOPBACK, processes_in
from support.services.webhook import TOKEN, webhook

SCRIPT = """
import os, signal, sys, time, torch, torch.distributed as dist
from torch import nn

print(os.environ, file=sys.stderr)
torch.manual_seed(0)
model = trained = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 1))
if "RANK" in os.environ:
    dist.init_process_group("gloo")
    trained = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
fault = sys.argv[1]
for step in range(12):
    if step == 8 and fault == "kill" and not os.path.exists("killed"):
        open("killed", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)
    if step == 8 and fault == "wait":
        print("waiting", flush=True)
        time.sleep(600)
    is_bad = step == 8 and fault == "index" and os.environ.get("RANK", "1") == "1"
    trained(torch.tensor([10 if is_bad else 1])).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


@pytest.fixture
def server():
    with webhook() as server:
        yield server


def files_with_the_url(project):
    return [path for path in project.path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", ["one", "--nproc", "inside torchrun"])
def test_a_failure_is_sent_once_with_its_cause_its_checkpoint_and_the_way_on(project, server, ranks):
    command = [*RELIGHT, "run", "--snapshot-every=2", *["--nproc=2"] * (ranks == "--nproc"), project.write(SCRIPT)]
    if ranks == "inside torchrun":
        command[:0] = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
            "--no-python",
        ]
    result = project.call([*command, "index"], env={"RELIGHT_NOTIFY": server.url, **ON_LOOPBACK})
    assert (result.returncode, len(server.messages)) == (1, 1), result.stderr
    (message,) = server.messages
    rank = "" if ranks == "one" else " on rank 1"
    assert message["title"] == f"relight: relight-runs/train-1 failed: index out of range{rank} at step 8"
    assert message["type"] == "failure"
    for part in ("got index 10", "Cause: index-out-of-range", "Saved: weights", "To resume"):
        assert part in message["message"]
    assert files_with_the_url(project) == []


@pytest.mark.slow
def test_a_restart_and_the_end_are_sent_to_every_url(project, server):
    urls = ["--notify", server.url, "--notify", f"{server.url}-2"]
    result = project.relight("run", *urls, "--resume", "--snapshot-every=2", project.write(SCRIPT), "kill")
    assert result.returncode == 0, result.stderr
    assert [each["type"] for each in server.messages] == ["warning", "warning", "success", "success"]
    assert server.messages[0]["title"].endswith("at step 8 (restarted)")
    assert "train.py finished after 12 steps (1 restart)" in server.messages[-1]["title"]
    assert files_with_the_url(project) == []


@pytest.mark.slow
def test_a_kill_of_the_whole_process_group_is_sent_and_a_resume_takes_the_option(project, server):
    running = project.start(
        [*RELIGHT, "run", "--notify", server.url, "--snapshot-every=2", project.write(SCRIPT), "wait"]
    )
    assert running.stdout.readline() == "waiting\n"
    os.killpg(running.pid, signal.SIGKILL)
    (message,) = wait_until(lambda: server.messages, "the death is reported")
    assert "Cause: killed" in message["message"]
    assert "relight resume relight-runs/train-1" in message["message"]
    wait_until(lambda: not processes_in(project), "the notifier has ended")
    project.write(SCRIPT.replace("time.sleep(600)", "pass"))
    assert project.relight("resume", "--notify", server.url).returncode == 0
    assert [each["type"] for each in server.messages] == ["failure", "success"]


def test_a_stall_and_a_divergence_are_sent_while_the_run_goes_on_and_their_repeats_are_not(project, server):
    project.write("""
        import sys
        from relight.incidents.incident import Incident
        from relight.record.command import Command
        from relight.record.events.writer import EventWriter

        for step in range(30):
            for cause in ("hang", "divergence"):
                EventWriter(Command.inherited().root).incident(Incident(cause=cause, action="warned", step=step))
        sys.stdin.read()
    """)
    running = project.start([*RELIGHT, "run", "--notify", server.url, "env", sys.executable, "train.py"], stdin=-1)
    wait_until(lambda: len(server.messages) == 2, "both are reported")
    assert ["Cause: hang" in each["message"] for each in server.messages] == [True, False]
    assert "is running" in server.messages[1]["message"]
    assert project.finish(running, "").returncode == 0
    assert len(server.messages) == 3


def test_the_latest_repeat_is_sent_after_the_pause():
    limit, (first, second, third) = RateLimit(), (Incident(cause="hang", step=step) for step in range(3))
    assert limit.due([first, second], 0) == [first]
    assert limit.due([third], PAUSE_S - 1) == []
    assert limit.due([], PAUSE_S) == [third]
    assert limit.due([], 3 * PAUSE_S) == []


@pytest.mark.parametrize("answers", ["never", "with a refusal"])
def test_a_dead_server_changes_nothing_but_for_one_line(project, answers):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        if answers == "never":
            dead.listen()
        url = f"json://127.0.0.1:{dead.getsockname()[1]}/{TOKEN}?rto=0.2"
        result = project.relight("run", "--notify", url, "sh", "-c", "echo out; exit 3")
    assert (result.returncode, result.stdout) == (3, "out\n")
    assert result.stderr.count("a notification could not be sent") == 1
    assert TOKEN not in result.stderr
    assert processes_in(project) == []


@pytest.mark.parametrize("url", [f"nosuch://{TOKEN}", f"https://127.0.0.1/{TOKEN}", TOKEN, "", "json://"])
@pytest.mark.parametrize("command", ["run", "job submit"])
def test_a_bad_url_is_refused_before_anything_starts_and_is_not_shown(project, command, url):
    result = project.relight(*command.split(), "--notify", url, "touch", "started")
    assert (result.returncode, list(project.path.iterdir())) == (2, [])
    assert "Apprise cannot use the URL" in result.stderr
    assert TOKEN not in result.stderr


def test_a_url_inside_the_command_is_not_recorded(project, server):
    project.relight("run", "sh", "-c", f"true relight run --notify '{server.url}' a.py", "--notify", server.url)
    assert files_with_the_url(project) == []


def test_a_job_gets_the_url_through_no_file(project, server):
    state = {"XDG_STATE_HOME": str(project.path / "state")}
    job = project.relight("job", "submit", "--gpus=0", "--notify", server.url, "sh", "-c", "env; exit 3", env=state)
    assert job.returncode == 0, job.stderr
    project.relight("job", "logs", "-f", job.stdout.strip(), env=state)
    assert [each["type"] for each in server.messages] == ["failure"]
    assert files_with_the_url(project) == []
