import json
import os
import signal

import pytest

from relight.record.folder import RunFolder
from relight.record.heartbeat import Heartbeat, StackSample
from relight.supervisor.watchdog.hang import explain_stall
from relight.supervisor.watchdog.stacks import stacks_text
from support.commands import RELIGHT, wait_until
from support.ranks import processes_in, script, wait_for_step
from support.services.webhook import webhook

slow = pytest.mark.slow

SKIPS_A_BATCH = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for turn in range(9):
        if (turn, dist.get_rank()) != (3, 1):
            model(torch.ones(4)).sum().backward()
            optimizer.step()
    dist.barrier()
"""


@slow
@pytest.mark.parametrize(("ranks", "blamed"), [(2, None), (3, 1)])
def test_a_skipped_batch_shows_where_each_rank_waits(ranks, blamed, project):
    result = project.relight("run", "--nproc", ranks, "--hang-timeout", 2, project.write(SKIPS_A_BATCH))
    report = project.report()
    (incident,) = report["incidents"]
    assert (result.returncode, incident["cause"], incident["rank"]) == (124, "collective-mismatch", blamed)
    places = [("barrier", 9) if rank == 1 else ("all_reduce", 7) for rank in range(ranks)]
    assert [(each["collective"], each["line"]) for each in incident["ranks"]] == places
    assert "in all_reduce at train.py:7; rank 1 is in barrier at train.py:9" in result.stderr
    assert "dist.barrier()" in (project.path / report["dir"] / "ranks/1/stack.txt").read_text()
    assert report["checkpoint"]["step"] == 8
    assert not processes_in(project)


@slow
def test_the_scripts_own_timeout_blames_no_bystander(project):
    short = "dist.distributed_c10d._set_pg_timeout(__import__('datetime').timedelta(seconds=3)) if turn == 2 else 0"
    source = SKIPS_A_BATCH.replace("optimizer.step()", f"optimizer.step(); {short}; __import__('time').sleep(0.1)")
    assert project.relight("run", "--nproc", 2, project.write(source)).returncode == 1
    (incident,) = project.report()["incidents"]
    assert (incident["cause"], incident["rank"], incident["certain"]) == ("collective-mismatch", None, False)
    assert sorted(each.rpartition(" ")[2] for each in incident["details"]) == ["train.py:7.", "train.py:9."]


@slow
def test_one_rank_at_a_long_evaluation_is_no_hang_but_one_that_sleeps_is(project):
    fault = """
        if (rank, step) == (0, 3):
            end = time.monotonic() + 5
            while time.monotonic() < end:
                with torch.no_grad(): build()(x)
        for _ in range(2000 * (step == 5)): dist.all_reduce(torch.ones(1))  # A full flight recorder is slow to read.
        if (rank, step) == (0, 6): time.sleep(600)
    """
    project.relight("run", "--nproc", 2, "--hang-timeout", 2, project.write(script(fault, resumable=False)))
    (incident,) = project.report()["incidents"]
    assert (incident["cause"], incident["rank"], incident["step"]) == ("hang", 0, 6)
    assert incident["line"] == project.line_of("sleep(600)")
    assert [each["collective"] for each in incident["ranks"]] == [None, "all_reduce"]
    heartbeat = json.loads(next(project.path.glob("relight-runs/*/ranks/1/pulse.json")).read_text())
    assert heartbeat["quiet_s"] < 15, "rank 0 was taken to be computing, which is given 10 times the limit"
    assert "The last collective of rank 0 was all_reduce" in incident["details"][0]


ALONE = """
    import ctypes, os, socket, subprocess, sys, threading, time, torch, relight
    class Data(torch.utils.data.Dataset):
        def __len__(self): return 12
        def __getitem__(self, index):
            if index == 8 and sys.argv[1] == "loader": time.sleep(600)
            return torch.ones(2)
    def trickle(end):
        with end:
            for _ in range(30): end.send(b"x"), time.sleep(0.1)
    def patient_work():
        for _ in range(30): time.sleep(0.1)
        near, far = socket.socketpair()
        threading.Thread(target=trickle, args=(far,)).start()
        near.makefile("rb").read()
        subprocess.run([sys.executable, "-c", "import time\\nwhile time.process_time() < 3: pass"])
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.multiprocessing.set_start_method("fork")
    loader = torch.utils.data.DataLoader(Data(), num_workers=int(sys.argv[1] == "loader"))
    if sys.argv[1] == "once": loader = relight.Run(model=model, optimizer=optimizer).batches(loader)
    for step, x in enumerate(loader):
        if step == 8 and sys.argv[1] == "work": patient_work()
        if step == 8 and sys.argv[1] == "lock": ctypes.PyDLL(None).sleep(600)
        if step == 8 and sys.argv[1] == "once" and not os.path.exists("hung"):
            open("hung", "w"), threading.Event().wait()
        model(x).sum().backward()
        optimizer.step()
"""


@slow
def test_a_single_process_that_is_stuck_in_its_loader_is_saved_and_ended(project):
    result = project.relight("run", "--hang-timeout", 2, project.write(ALONE), "loader")
    report = project.report()
    (incident,) = report["incidents"]
    assert (result.returncode, report["status"], report["checkpoint"]["step"]) == (124, "failed", 8)
    assert (incident["cause"], incident["phase"], incident["rank"]) == ("hang", "data", 0)
    assert f"stuck in its loader at train.py:{project.line_of('in enumerate')}" in result.stderr
    assert not processes_in(project)


@slow
def test_a_call_that_holds_the_interpreters_lock_still_shows_its_line(project):
    project.relight("run", "--hang-timeout", 2, "--dir", "run", project.write(ALONE), "lock")
    assert "holds Python's lock" in project.report("run")["incidents"][0]["summary"]
    assert f"line {project.line_of('PyDLL')} in <module>" in (project.path / "run/ranks/0/stack.txt").read_text()


@slow
def test_a_run_that_hangs_once_is_restarted(project):
    assert project.relight("run", "--hang-timeout", 2, project.write(ALONE), "once").returncode == 0
    report = project.report()
    assert (report["steps"], [(each["cause"], each["action"]) for each in report["incidents"]]) == (
        12,
        [("hang", "restarted")],
    )


@slow
def test_a_slow_loop_a_download_and_a_compiler_are_no_hang(project):
    result = project.relight("run", "--hang-timeout", 2, project.write(ALONE), "work")
    assert (result.returncode, result.stderr) == (0, "")


@pytest.fixture
def server():
    with webhook() as server:
        yield server


@slow
def test_without_a_timeout_a_stall_is_reported_and_notified_and_nothing_is_killed(project, server):
    running = project.start([*RELIGHT, "run", "--dir", "run", "--notify", server.url, project.write(ALONE), "once"])
    wait_for_step(project, 8)
    wait_until((project.path / "hung").exists, "it hangs")
    wait_until(lambda: "in wait" in stacks_text(RunFolder(project.path / "run")), "its stack shows where")
    (message,) = wait_until(lambda: server.messages, "the stall is notified")
    assert (message["type"], message["title"][:14]) == ("warning", "relight: run: ")
    for part in ("Cause: hang", f"train.py:{project.line_of('Event().wait()')}", "is running"):
        assert part in message["message"]
    report = project.report("run")
    assert (report["status"], report["incidents"][0]["cause"], report["incidents"][0]["action"]) == (
        "running",
        "hang",
        "warned",
    )
    os.killpg(running.pid, signal.SIGINT)
    assert "--hang-timeout SECONDS" in project.finish(running).stderr
    assert len(server.messages) == 2  # The second is for the end.


def standing(place):
    if place in ("stopped", "finished", "dead", "lost"):
        return {"state": place}
    name, line = place.split(":")
    if name in ("loader", "other"):
        return {"sight": StackSample(file="t.py", line=int(line), doing=name)}
    return {"sight": StackSample(file="t.py", line=int(line), doing="collective", collective=name)}


@pytest.mark.parametrize(
    ("places", "cause", "rank", "words"),
    [
        (
            "all_reduce:1 barrier:2",
            "collective-mismatch",
            None,
            "rank 0 waits in all_reduce at t.py:1; rank 1 is in barrier",
        ),
        ("barrier:2 all_reduce:1 all_reduce:1", "collective-mismatch", 0, "ranks 1 and 2 are in all_reduce"),
        ("all_reduce:1 all_reduce:5 barrier:2", "collective-mismatch", 2, "rank 2 is in barrier"),
        ("all_reduce:1 all_reduce:5 all_reduce:1", "collective-mismatch", 1, "ranks 0 and 2 wait in"),
        ("all_reduce:1 all_reduce:1 barrier:2 barrier:2", "collective-mismatch", None, "ranks 2 and 3 are in barrier"),
        ("all_reduce:1 finished", "collective-mismatch", 1, "rank 1 has ended its script"),
        ("all_reduce:1 all_reduce:1", "hang", None, "ranks 0 and 1 wait in all_reduce"),
        ("stopped all_reduce:1 other:3", "hang", 0, "rank 0 is stopped"),
        ("all_reduce:1 loader:3 all_reduce:1", "hang", 1, "rank 1 is stuck in its loader at t.py:3"),
        ("all_reduce:1 other:3 other:3", "hang", None, "ranks 1 and 2 are outside every collective"),
        ("other:3 finished", "hang", 0, "rank 0 is outside every collective"),
        ("all_reduce:1 dead", "hang", 1, "rank 1 is dead"),
        ("all_reduce:1 lost", "hang", 1, "rank 1 gives no sign of life"),
    ],
)
def test_the_verdict(places, cause, rank, words):
    incident = explain_stall([Heartbeat(rank=rank, **standing(place)) for rank, place in enumerate(places.split())], 5)
    assert (incident.cause, incident.rank) == (cause, rank)
    assert words in incident.summary
