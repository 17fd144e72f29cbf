"""A run folder on a network file system: its server has a clock of its own, and its locks may reach no other node."""

import fcntl
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from relight.record.config import Program
from relight.record.events.reader import read_run_state
from relight.record.events.writer import EventWriter
from relight.record.folder import RunFolder
from relight.record.heartbeat import Heartbeat, read_heartbeat, write_heartbeat
from relight.util import leases
from relight.util.process import ProcessId
from support.commands import WITH_SUPPORT, wait_until

ELSEWHERE = {"host": "another-node", "pid": 7, "started": 1.0}


@pytest.fixture(params=[0, 120, -120])
def clock_off(request, monkeypatch):
    """The files keep getting their times from the kernel."""
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + request.param)


def make_older(file, seconds):
    os.utime(file, (0, file.stat().st_mtime - seconds))


def test_a_rank_is_lost_by_the_file_servers_clock(tmp_path, clock_off, monkeypatch):
    folder = RunFolder.create(tmp_path / "run")
    with monkeypatch.context() as patch:
        patch.setattr(ProcessId, "current", lambda: ProcessId(**ELSEWHERE))
        started = time.time() - 600
        patch.setattr(time, "time", lambda: started)
        EventWriter(folder).started(Program(name="train.py"))
    write_heartbeat(folder, Heartbeat(rank=0))
    names = sorted(folder.path.rglob("*"))
    assert (read_heartbeat(folder, 0, "").state, read_run_state(folder).live) == ("running", True)
    make_older(folder.heartbeat(0), 100)
    assert (read_heartbeat(folder, 0, "").state, read_run_state(folder).live) == ("lost", False)
    assert sorted(folder.path.rglob("*")) == names


def test_every_writer_of_events_holds_the_lock(project, monkeypatch):
    folder, tries = RunFolder.create(project.path / "run"), []
    other_node = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.lockf(f, fcntl.LOCK_EX); print(flush=True); "
    other_node += "input(); f.write('first\\n'); f.close(); print(flush=True)"
    holder = project.start([sys.executable, "-c", other_node, folder.events], stdin=subprocess.PIPE)
    holder.stdout.readline()
    lockf = fcntl.lockf

    def let_the_holder_finish_at_the_second_try(*arguments):
        tries.append(arguments)
        if len(tries) == 2:
            project.finish(holder, "\n")
        lockf(*arguments)

    monkeypatch.setattr(fcntl, "lockf", let_the_holder_finish_at_the_second_try)
    EventWriter(folder).queued()
    first, second = folder.events.read_text().splitlines()
    assert (first, json.loads(second)["event"]) == ("first", "queued")


def is_free(path):
    def give_up():
        raise TimeoutError

    try:
        with leases.leased(path, give_up):
            return True
    except TimeoutError:
        return False


@pytest.mark.parametrize("content", [json.dumps(ELSEWHERE), ""])
def test_another_nodes_lease_counts_until_it_is_no_longer_renewed(tmp_path, clock_off, content):
    (tmp_path / "lock").write_text(content)
    assert not is_free(tmp_path / "lock")
    make_older(tmp_path / "lock", 100)
    with leases.leased(tmp_path / "lock", pytest.fail):
        assert not is_free(tmp_path / "lock")
    assert not list(tmp_path.iterdir())


def test_a_lease_is_renewed_and_one_waiter_takes_it_from_a_killed_holder(project, monkeypatch):
    path = project.path / "lock"
    holding = "import pathlib, time; from relight.util import leases; from support.private import assign\n"
    holding += "assign(leases, '_RENEW_EVERY_S', 0.01)\n"
    holding += "with leases.leased(pathlib.Path('lock'), print): print(flush=True); time.sleep(600)"
    holder = project.start([sys.executable, "-c", holding], env=WITH_SUPPORT)
    holder.stdout.readline()
    os.utime(path, (0, 0))
    wait_until(lambda: path.stat().st_mtime, "it is renewed")
    assert not is_free(path)

    monkeypatch.setattr(leases, "_POLL_S", 0.001)
    inside, seen = [], []

    def work():
        for _ in range(20):
            with leases.leased(path, lambda: None):
                inside.append(1)
                time.sleep(0.001)
                seen.append(len(inside))
                inside.pop()

    waiters = [threading.Thread(target=work) for _ in range(4)]
    for waiter in waiters:
        waiter.start()
    holder.kill()
    for waiter in waiters:
        waiter.join()
    assert seen == [1] * 80
