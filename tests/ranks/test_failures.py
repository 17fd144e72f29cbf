"""The report leads with the rank at fault, whatever the others print."""

import os
import signal

import pytest
from safetensors.torch import load_file

from support.commands import RELIGHT
from support.ranks import ON_LOOPBACK, TORCHRUN, digests, processes_in, script, wait_for_step

pytestmark = pytest.mark.slow


def brief(report):
    return [(each["cause"], each["action"], each["rank"], each["step"]) for each in report["incidents"]]


@pytest.mark.parametrize("sharded", [pytest.param(False, marks=pytest.mark.cold), True], ids=["DDP", "FSDP2"])
def test_a_bad_index_on_one_rank_is_reported_once_and_the_weights_are_saved(sharded, project):
    fault = """
        if step == 0: print("out", rank); print("err", rank, file=sys.stderr)
        if (rank, step) == (1, 7): x[2] = 99
    """
    name = project.write(script(fault, sharded=sharded, resumable=False))
    result = project.relight("run", "--nproc", 2, "--snapshot-every", 1, "--dir", "run", name)
    report = project.report("run")
    assert (result.returncode, report["status"], report["restarts"]) == (1, "failed", 0)
    assert brief(report) == [("index-out-of-range", "stopped", 1, 7)]
    assert (
        result.stderr.count("relight: ") == result.stderr.count("relight: index out of range on rank 1 at step 7") == 1
    )
    assert report["checkpoint"]["step"] == 7
    assert load_file(report["checkpoint"]["weights"])["1.weight"].shape == (33, 16)
    assert sorted(result.stdout.split()) == ["0", "1", "out", "out"]
    for rank in range(2):
        log = (project.path / f"run/ranks/{rank}/output.log").read_text()
        assert (log.count(f"out {rank}\n"), f"err {rank}" in log, "IndexError" in log) == (1, True, rank == 1)
    assert "several ranks" in project.relight("replay", "run").stderr
    assert not processes_in(project)


def test_a_bad_batch_on_one_rank_is_skipped_by_all_in_the_folder_that_the_script_names(project):
    fault = """
        if (rank, step) == (1, 7): x[2] = 99
        if (rank, step) == (0, 9): y[0] = float("nan")
    """
    name = project.write(script(fault, epochs=1, dir="own"))
    result = project.relight("run", "--nproc", 2, "--on-bad-batch", "skip", name)
    assert len({replicated for replicated, _ in digests(result).values()}) == 1
    report = project.report()
    assert (report["dir"], report["status"], report["checkpoint"]["step"]) == ("own", "finished", 30)
    assert brief(report) == [("index-out-of-range", "skipped", 1, 7), ("non-finite", "skipped", 0, 9)]
    assert result.stderr.count("2 of 30 steps skipped") == 1


def test_a_batch_that_was_to_be_skipped_is_not_blamed_for_another_ranks_death(project):
    fault = """
        if (rank, step) == (0, 7):
            x[2] = 99
        if (rank, step) == (1, 7) and once("struck"):
            time.sleep(0.5), os.kill(os.getpid(), 9)
    """
    result = project.relight("run", "--nproc", 2, "--on-bad-batch=skip", project.write(script(fault, epochs=1)))
    assert result.returncode == 0, result.stderr
    assert brief(project.report()) == [("killed", "restarted", 1, 7), ("index-out-of-range", "skipped", 0, 7)]


def test_a_shorter_shard_is_blamed_and_not_the_rank_that_loses_its_connection(project):
    name = project.write(script("if (rank, step) == (1, 5): sys.exit()", resumable=False))
    assert project.relight("run", "--nproc", 2, name).returncode == 1
    report = project.report()
    assert brief(report) == [("collective-mismatch", "stopped", 1, 5)]
    assert "different numbers of batches" in report["incidents"][0]["details"][0]
    assert report["checkpoint"]["step"] == 5


def test_the_exit_code_is_that_of_the_rank_that_left(project):
    name = project.write(script("if (rank, step) == (1, 5): sys.exit(3)"))
    assert project.relight("run", "--nproc", 2, name).returncode == 3
    assert brief(project.report()) == [("exception", "stopped", 1, 5)]


def test_running_out_of_memory_on_one_rank_restarts_all(project):
    name = project.write(script("if (rank, step) == (1, 5) and once('full'): torch.empty(1 << 50)", epochs=1))
    assert len(digests(project.relight("run", "--nproc", 2, name))) == 2
    assert brief(project.report()) == [("host-out-of-memory", "restarted", 1, 5)]


def test_ctrl_c_saves_and_blames_nobody(project):
    name = project.write(script("time.sleep(0.02)", resumable=False, epochs=1000))
    running = project.start([*RELIGHT, "run", "--nproc", 2, "--dir", "run", name])
    wait_for_step(project, 3)
    os.killpg(running.pid, signal.SIGINT)
    assert project.finish(running).returncode == -signal.SIGINT
    report = project.report("run")
    assert (report["status"], report["incidents"], report["checkpoint"]["step"]) == ("interrupted", [], report["steps"])
    assert not processes_in(project)


def test_a_rank_that_is_always_slow_is_pointed_out_and_a_finished_run_leaves_no_weights(project):
    name = project.write(script("time.sleep(0.15 * rank)", resumable=False, epochs=1))
    result = project.relight("run", "--nproc", 2, name)
    report = project.report()
    assert (report["status"], report["incidents"], report["checkpoint"]) == ("finished", [], None)
    (note,) = report["notes"]
    assert note.startswith("Rank 1 is always slow")
    assert [line for line in result.stderr.splitlines() if "relight" in line] == [f"relight: {note}"]
    assert note in project.relight("report").stdout


def test_protecting_one_rank_alone_does_no_harm(project):
    source = script(resumable=False, epochs=1).replace(
        "model = build()", "model = build()\n    rank or __import__('relight').protect()"
    )
    result = project.call([*TORCHRUN, "--nproc-per-node=2", project.write(source)], env=ON_LOOPBACK)
    assert len({replicated for replicated, _ in digests(result).values()}) == 1
    assert "not every rank is protected" in result.stderr
    assert project.report()["status"] == "finished"


def test_ranks_that_do_not_share_their_folder_are_refused(project):
    source = script(dir="OWN").replace("'OWN'", "f'run-{rank}'")
    result = project.call([*TORCHRUN, "--nproc-per-node=2", project.write(source)], env=ON_LOOPBACK)
    assert (result.returncode, "on a file system that all nodes share" in result.stderr) == (1, True)
