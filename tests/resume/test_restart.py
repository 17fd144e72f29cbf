"""The supervisor: what it saves, when it restarts, and what it leaves behind."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file

from relight.record.events.reader import read_run_state
from relight.record.folder import RunFolder
from support.commands import CHECKOUT, RELIGHT, confined, is_gone, wait_until
from support.private import saving_every
from support.protected import assert_same
from support.slots import slow_disk

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, signal, sys, time
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, Dataset

    class Data(Dataset):
        def __len__(self): return 48
        def __getitem__(self, index): return torch.tensor([index, 47 - index]), torch.randn(8), index % 3

    def once(name):
        return not os.path.exists(name) and not open(name, "w").close()

    def inject(abort=False):
        from support.devices import fail_access
        if abort:
            doomed = torch.ones(4, device=device)
            doomed.record_stream(torch.Stream())
        fail_access()

    device, plain = os.environ["DEVICE"], "PLAIN" in os.environ
    torch.manual_seed(0)
    classes = int(os.environ.get("CLASSES", 3))
    model = nn.ModuleDict(dict(table=nn.Embedding(48, 8), head=nn.Linear(8, classes))).to(device)
    model.register_buffer("ballast", torch.zeros({ballast}, device=device))
    model.register_buffer("frozen", torch.arange({ballast} // 4, dtype=torch.int32).to(device))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    epochs, batches = range, iter
    if not plain and {resumable}:
        import relight
        run = relight.Run(model=model, optimizer=optimizer{options})
        epochs, batches = run.epochs, run.batches
    torch.multiprocessing.set_start_method("fork")
    loader = DataLoader(Data(), 4, shuffle=True, num_workers={workers})
    for epoch in epochs({epochs}):
        for ids, x, y in batches(loader):
            step = int(optimizer.state[model["head"].bias].get("step", 0))
            if not plain:
                {fault}
            elif step == int(os.environ["PLAIN"]):
                break
            hidden = nn.functional.dropout(model["table"](ids.to(device)).sum(1) + x.to(device))
            model.ballast[step % {ballast}] += 1
            if step % 5 == 0: model.frozen.neg_()
            optimizer.zero_grad()
            nn.functional.cross_entropy(model["head"](hidden), y.to(device)).backward()
            optimizer.step()
    torch.save(dict(model.cpu().state_dict()), "plain.pt" if plain else "end.pt")
"""
KILL = "os.kill(os.getpid(), 9)"


def script(project, fault="pass", resumable=True, workers=0, epochs=2, ballast=1, options=""):
    source = SCRIPT.format(
        fault=fault, resumable=resumable, workers=workers, epochs=epochs, ballast=ballast, options=options
    )
    return project.write(source)


def plain_weights(project, steps=-1, device="cpu"):
    result = project.python("train.py", env={"PLAIN": str(steps)}, device=device)
    assert result.returncode == 0, result.stderr
    return torch.load(project.path / "plain.pt")


def assert_ends_as_plain(project, device="cpu"):
    assert_same(torch.load(project.path / "end.pt"), plain_weights(project, device=device))


def actions(report):
    return [(each["cause"], each["action"], each["step"]) for each in report["incidents"]]


def history(project, folder="run"):
    return read_run_state(RunFolder(project.path / folder))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("seed", range(2))
def test_sigkill_at_random_moments(seed, project, tmp_path_factory):
    """With 40 MB copied at every step, 10 MB now and then, and all written all the time, most kills land in one."""
    script(project, workers=2, epochs=8, ballast=10_000_000)
    temporary, chance = tmp_path_factory.mktemp("temporary"), random.Random(seed)
    options = {"env": {**saving_every(0.01), "TMPDIR": str(temporary)}}
    command = [*RELIGHT, "run", "--dir", "run", "--snapshot-every", "1", "train.py"]
    process, family = project.start(command, **options), []
    for life, victims in enumerate(["trainer", "trainer and keeper", "group", "trainer"]):
        goal = 8 + 18 * life + chance.randrange(4)
        wait_until(lambda goal=goal: history(project).under_way and (history(project).steps or 0) >= goal, "it trains")
        now = history(project)
        trainer, writer = psutil.Process(now.processes[-1].pid), psutil.Process(now.writer.pid)
        family += [writer, *psutil.Process(process.pid).children(recursive=True)]
        time.sleep(chance.uniform(0, 0.05))
        if victims == "group":
            os.killpg(process.pid, signal.SIGKILL)
            project.finish(process)
            process = project.start(command, **options)
        else:
            for victim in (writer, trainer) if "keeper" in victims else (trainer,):
                victim.kill()
        wait_until(lambda trainer=trainer: history(project).processes[-1].pid != trainer.pid, "it starts again")
    result = project.finish(process)
    assert result.returncode == 0, result.stderr
    assert_ends_as_plain(project)
    report = project.report("run")
    assert (report["status"], report["steps"], report["restarts"]) == ("finished", 96, 3)
    assert [action[:2] for action in actions(report)] == [("killed", "restarted")] * 3
    assert (report["checkpoint"]["step"], report["checkpoint"]["exact"]) == (96, True)
    assert len(list((project.path / "run/checkpoints").iterdir())) == 2
    assert all(map(is_gone, family))
    assert not history(project).writer.may_be_alive()
    assert len(list(temporary.glob("pymp-*"))) <= 2  # Those of the workers that the group's SIGKILL gave no chance.


def test_a_killed_writer_is_replaced(project):
    pause = "[time.sleep(0.01) for _ in iter(lambda: os.path.exists(f'go on from {step}'), True)]"
    script(project, f"step in (5, 9) and once(f'at {{step}}') and {pause}")
    project.start([*RELIGHT, "run", "--dir", "run", "--snapshot-every", "4", "train.py"], env=saving_every(0.01))
    wait_until((project.path / "at 5").exists, "it is in step 5")
    (writer := psutil.Process(history(project).writer.pid)).kill()
    wait_until(lambda: is_gone(writer), "the writer is dead")
    (project.path / "go on from 5").touch()
    wait_until((project.path / "run/checkpoints/8").exists, "the next snapshot is on disk")


@pytest.mark.parametrize(("has_run", "options"), [(True, []), (True, ["--resume"]), (False, ["--resume"])])
def test_a_restart_does_not_wait_for_the_disk(has_run, options, project):
    pause = "once(f'at {step}') and [time.sleep(0.01) for _ in iter(lambda: os.path.exists('unlocked'), True)]"
    script(project, f"step in (5, 9) and {pause}", has_run, ballast=100_000, options=", dir='run'")
    folder = [] if has_run else ["--dir", "run"]
    process = project.start([*RELIGHT, "run", *options, *folder, "--snapshot-every", "4", "train.py"])
    wait_until((project.path / "at 5").exists, "it is in step 5")
    trainer, writer = (psutil.Process(each.pid) for each in (history(project).processes[-1], history(project).writer))
    with slow_disk([trainer.pid]):
        trainer.kill()
        wait_until((project.path / "at 9").exists, "the next trainer trains")
        assert (is_gone(writer), list(project.path.glob("run/checkpoints/*"))) == (False, [])
    wait_until(lambda: is_gone(writer), "the first writer is done")
    assert [each.name for each in project.path.glob("run/checkpoints/*")] == ["4"]
    (project.path / "unlocked").touch()
    result = project.finish(process)
    assert (result.returncode, "step 4 of the snapshot in memory" in result.stderr) == (0, True), result.stderr
    assert_ends_as_plain(project)


@pytest.mark.parametrize("abort", [False, True], ids=["illegal access", "abort on free"])
def test_a_device_fault_is_survived(abort, accelerator, project):
    script(project, f"step == 15 and once('fault') and inject({abort})", workers=1)
    result = project.relight("run", "--snapshot-every", "4", "train.py", device=accelerator)
    assert (result.returncode, "restarting from step 12" in result.stderr) == (0, True), result.stderr
    assert ("SIGABRT" in result.stderr) == abort
    assert_ends_as_plain(project, accelerator)
    assert actions(project.report()) == [("illegal-memory-access", "restarted", 15)]


@pytest.mark.parametrize(("fault", "cause"), [(KILL, "killed"), ("inject()", "illegal-memory-access")])
def test_an_unmodified_script_is_saved_and_not_rerun(fault, cause, accelerator, project):
    device = "cpu" if fault == KILL else accelerator
    script(project, f"step == 10 and {fault}", resumable=False, epochs=1)
    result = project.relight("run", "--snapshot-every", "4", "train.py", device=device)
    assert result.stderr.count("Saved: weights and optimizer as of step 8") == 1, result.stderr
    report = project.report()
    assert (report["status"], report["restarts"], actions(report)) == ("failed", 0, [(cause, "stopped", 10)])
    assert (report["checkpoint"]["step"], report["checkpoint"]["exact"]) == (8, False)
    assert_same(load_file(report["checkpoint"]["weights"]), plain_weights(project, 8, device))


def test_a_finished_unmodified_run_leaves_no_checkpoint(project):
    script(project, "while step == 5 and not os.path.exists('run/checkpoints/5'): time.sleep(0.01)", resumable=False)
    arguments = ["run", "--dir", "run", "--snapshot-every", "1", "train.py"]
    result = project.relight(*arguments, env=saving_every(0.01))
    assert (result.returncode, result.stderr) == (0, "")
    assert list((project.path / "run/checkpoints").iterdir()) == []


@pytest.mark.parametrize(
    ("fault", "options", "restarts", "message"),
    [
        (f"step == 6 and {KILL}", [], 1, "the same fault came back at the same step"),
        (f"step == 6 and {KILL}", ["--max-restarts", "0"], 0, "To resume: relight run --dir relight-runs/train-1"),
        (
            f"step in (5, 6, 7) and once(str(step)) and {KILL}",
            ["--max-restarts", "1"],
            1,
            "1 restart brought no progress",
        ),
        ("assert step != 6", [], 0, "A resume starts from the snapshot of step 4"),
        ("if step == 6: raise ConnectionResetError('storage')", [], 1, "the same fault came back"),
    ],
    ids=["same fault", "no restarts", "no progress", "a bug", "a lasting outage"],
)
def test_restarts_end(fault, options, restarts, message, project):
    result = project.relight("run", "--snapshot-every", "4", *options, script(project, fault))
    assert (result.returncode != 0, message in result.stderr) == (True, True), result.stderr
    report = project.report()
    assert (report["status"], report["restarts"]) == ("failed", restarts)
    assert [each["action"] for each in report["incidents"]] == ["restarted"] * restarts + ["stopped"]


def test_under_skip_a_batch_that_crashes_twice_is_dropped(project):
    script(project, "5 in ids[:, 0] and os.abort()", epochs=1)
    result = project.relight("run", "--on-bad-batch", "skip", "train.py")
    assert result.returncode == 0, result.stderr
    report = project.report()
    assert (report["status"], report["steps"], report["restarts"]) == ("finished", 12, 2)
    assert [(each["action"], 5 in each["samples"]) for each in report["incidents"]] == [
        ("restarted", True),
        ("skipped", True),
    ]


@pytest.mark.parametrize(
    ("number", "send"), [(signal.SIGTERM, os.killpg), (signal.SIGUSR1, os.kill), (signal.SIGUSR2, os.killpg)]
)
def test_a_signal_loses_no_step(number, send, project):
    wait = "step == 15 and once('waiting') and [time.sleep(0.01) for _ in iter(lambda: os.path.exists('sent'), True)]"
    command = ["run", "--dir", "run", "--snapshot-every", "1000", script(project, wait, workers=2)]
    process = project.start([*RELIGHT, *command])
    wait_until((project.path / "waiting").exists, "it is in step 15")
    send(process.pid, number)
    time.sleep(0.5)
    (project.path / "sent").touch()
    result = project.finish(process)
    assert (result.returncode, f"stopped by {number.name} at step 16" in result.stderr) == (128 + number, True)
    report = project.report("run")
    assert (report["status"], report["restarts"], report["incidents"]) == ("interrupted", 0, [])
    assert (report["checkpoint"]["step"], report["checkpoint"]["exact"]) == (16, True)
    assert "resuming from step 16" in project.relight(*command).stderr
    assert_ends_as_plain(project)


@pytest.mark.parametrize(("then", "step"), [("pass", 8), ("time.sleep(600)", 7)], ids=["training", "gone quiet"])
def test_sigterm_saves_an_unmodified_script_and_still_ends_it(then, step, project):
    script(project, f"if step == 7: os.kill(os.getpid(), signal.SIGTERM); {then}", resumable=False, epochs=1)
    assert project.relight("run", "--snapshot-every", "1000", "train.py").returncode == -signal.SIGTERM
    report = project.report()
    assert (report["status"], report["checkpoint"]["step"]) == ("interrupted", step)
    assert_same(load_file(report["checkpoint"]["weights"]), plain_weights(project, step))


def test_the_scripts_own_folder_is_followed_and_resumed(project):
    script(
        project, f"step == 9 and once('a') and {KILL}; step == 14 and once('b') and sys.exit(4)", options=", dir='mine'"
    )
    assert project.relight("run", "--snapshot-every", "1", "train.py").returncode == 4
    report = project.report()
    assert (report["dir"], report["restarts"], report["checkpoint"]["step"]) == ("mine", 1, 14)
    assert "resuming from step 14 of mine/checkpoints/14" in project.python("train.py").stderr
    assert_ends_as_plain(project)
    assert "mine holds a finished run" in project.python("train.py").stderr


@pytest.fixture
def unfinished(project):
    """A run that stopped at step 9, with checkpoints of steps 4 and 8."""
    written = "os.path.exists('relight-runs/train-1/checkpoints/4')"
    wait = f"step == 5 and [time.sleep(0.01) for _ in iter(lambda: {written}, True)]"
    script(project, f"if 'FIRST' in os.environ: {wait}; step == 9 and {KILL}")
    environment = {**saving_every(0.01), "FIRST": "1"}
    project.relight("run", "--snapshot-every", "4", "--max-restarts", "0", "train.py", env=environment)
    checkpoints = project.path / "relight-runs/train-1/checkpoints"
    assert sorted(path.name for path in checkpoints.iterdir()) == ["4", "8"]
    return checkpoints


def test_what_does_not_fit_or_is_damaged_destroys_nothing(unfinished, project):
    resume, before = ["run", "--dir", unfinished.parent, "train.py"], files_in(unfinished)
    changed = project.relight(*resume, env={"CLASSES": "4"})
    assert "cannot resume relight-runs/train-1: model does not fit: head.weight has shape (4, 8)" in changed.stderr
    assert "starting anew. relight-runs/train-1 is unfinished, at step 8" in project.relight("run", "train.py").stderr
    assert (changed.returncode, files_in(unfinished)) == (1, before)

    newest, older = unfinished / "8/model.safetensors", unfinished / "4/optimizer.safetensors"
    newest.write_bytes(before[newest][:100])
    older.write_bytes(before[older][:-1] + bytes([before[older][-1] ^ 1]))
    damaged = files_in(unfinished)
    assert "its checksum does not match. Name another folder to start anew." in project.relight(*resume).stderr
    assert files_in(unfinished) == damaged

    older.write_bytes(before[older])
    (project.path / "end.pt").unlink()
    messages = project.relight(*resume).stderr
    assert "passing over a checkpoint: relight-runs/train-1/checkpoints/8/model.safetensors is damaged" in messages
    assert "resuming from step 4" in messages
    assert_ends_as_plain(project)


def test_a_small_dev_shm_does_not_matter(project):
    # A large snapshot counts only once a thread has checked it.
    checked = "[each.join() for each in __import__('threading').enumerate() if each.name == 'relight-snapshot']"
    script(project, f"{checked}; step == 9 and once('a') and {KILL}", ballast=30_000_000, epochs=1, workers=1)
    result = confined(project, "mount -t tmpfs -o size=64m shm /dev/shm", "run", "--snapshot-every", "4", "train.py")
    assert (result.returncode, "restarting from step 8" in result.stderr) == (0, True), result.stderr
    assert_ends_as_plain(project)


def test_with_a_full_disk_the_run_restarts_from_memory(project):
    script(project, f"step == 9 and once('a') and {KILL}", ballast=1_000_000, epochs=1)
    mounts = "mkdir small; mount -t tmpfs -o size=1m disk small"
    env = {"TMPDIR": str(project.path / "small")}
    result = confined(project, mounts, "run", "--dir", "small/run", "--snapshot-every", "4", "train.py", env=env)
    assert result.returncode == 0, result.stderr
    assert "Not saved: the snapshot of step 8 could not be written: No space left on device." in result.stderr
    assert "resuming from step 8 of the snapshot in memory" in result.stderr
    assert_ends_as_plain(project)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize(("kills", "cause"), [(3, "killed"), (4, "host-out-of-memory")])
def test_the_oom_killer_is_told_from_a_plain_sigkill(version, kills, cause, project):
    """A real SIGKILL, with the cgroup's files as each version has them."""
    folder, usage, events = {
        1: ("sys/fs/cgroup/memory/job", "memory.usage_in_bytes", "memory.oom_control"),
        2: ("sys/fs/cgroup/job", "memory.current", "memory.events"),
    }[version]
    project.write({1: "4:memory:/job\n", 2: "0::/job\n"}[version], "proc/self/cgroup")
    project.write("1000\n", f"{folder}/{usage}")
    project.write("oom_kill 3\n", f"{folder}/{events}")
    project.write(f"import os\nprint('oom_kill {kills}', file=open('{folder}/{events}', 'w'), flush=True)\n{KILL}")
    with_fixture = (
        "import functools, pathlib; from relight.util import cgroup; from relight.cli.main import main;"
        "cgroup.memory = functools.partial(cgroup.memory, pathlib.Path.cwd()); main()"
    )
    assert project.call([sys.executable, "-c", with_fixture, "run", "train.py"]).returncode == -signal.SIGKILL
    assert [(each["cause"], each["certain"]) for each in project.report()["incidents"]] == [(cause, True)]


def test_a_signal_in_a_validation_waits_for_the_training_loop(project):
    project.write("""
        import os, signal, torch, relight
        model = torch.nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        run = relight.Run(model=model, optimizer=optimizer, dir="run")
        for epoch in run.epochs(2):
            for _ in run.batches(range(3)):
                optimizer.step()
            seen = 0
            for n in run.batches(range(4)):
                seen += 1
                if (epoch, n) == (0, 1):
                    os.kill(os.getpid(), signal.SIGTERM)
            print(epoch, seen)
    """)
    assert [project.python("train.py").stdout for _ in range(2)] == ["0 4\n", "1 4\n"]


def test_a_workers_own_programs_can_still_be_terminated(project):
    project.write("""
        import subprocess, torch
        def collate(_):
            program = subprocess.Popen(["sleep", "30"])
            program.terminate()
            return program.wait()
        print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=collate, multiprocessing_context="fork"))
    """)
    assert project.relight("run", "train.py").stdout == "-15\n"


def test_format_1_resumes(project):
    shutil.copytree(CHECKOUT / "tests/fixtures/format-1-resumable", project.path / "old")
    result = project.relight("run", "--dir", "old", CHECKOUT / "tests/fixtures/resumable.py")
    assert result.stdout == "[2.0, 2.0, 2.0, 2.0, 2.0, 2.0]\n"
    assert result.stderr.startswith("relight: resuming from step 3")
    assert [line.split()[:2] for line in result.stderr.splitlines()[1:]] == [["The", "script"], ["The", "arguments"]]


NOT_FORKED = """
    import os, sys, psutil, torch

    if __name__ == "__main__":
        for _ in torch.utils.data.DataLoader(range(100), num_workers=1, multiprocessing_context=sys.argv[1]):
            print(*(each.pid for each in psutil.Process().children(recursive=True)), flush=True)
            sys.stdin.readline()
            os.kill(os.getpid(), 9)
"""


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_that_was_not_forked_ends_with_the_trainer(method, project):
    process = project.start([*RELIGHT, "run", project.write(NOT_FORKED), method], stdin=subprocess.PIPE)
    family = [psutil.Process(int(pid)) for pid in process.stdout.readline().split()]
    assert family
    assert project.finish(process, "\n").returncode == -signal.SIGKILL
    wait_until(lambda: all(map(is_gone, family)), "the worker and its helpers are gone")


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_worker_that_was_not_forked_outlasts_a_sigterm_to_the_whole_job(method, project):
    project.write("""
        import sys, threading, time, torch
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()  # It could take the signal too.

        if __name__ == "__main__":
            model = torch.nn.Linear(1, 1)
            optimizer = torch.optim.SGD(model.parameters())
            batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context=sys.argv[1]))
            model(next(batches).float()).backward()
            optimizer.step()
            model(next(batches).float()).backward()
            print(flush=True)
            sys.stdin.readline()
            for _ in range(9):  # more than the worker has made in advance
                model(next(batches).float()).backward()
            optimizer.step()
            next(batches)
    """)
    process = project.start([*RELIGHT, "run", "train.py", method], stdin=subprocess.PIPE)
    process.stdout.readline()
    for each in psutil.Process(process.pid).children(recursive=True):
        each.terminate()
    result = project.finish(process, "\n")
    report = project.report()
    assert (report["status"], report["incidents"], report["checkpoint"]["step"]) == ("interrupted", [], 2), (
        result.stderr
    )


def test_a_worker_ends_also_if_the_trainer_dies_before_it_has_begun(project):
    project.write("""
        import os, time
        trainer, loading = os.getpid(), False

        def outlast_the_trainer():
            if loading:
                print(os.getpid(), flush=True)
                os.read(0, 1)
                os.kill(trainer, 9)
                while os.getppid() == trainer:
                    time.sleep(0.01)

        os.register_at_fork(after_in_child=outlast_the_trainer)  # Before relight's own.
        import relight, torch
        relight.protect()
        loading = True
        list(torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork"))
    """)
    process = project.start([sys.executable, "train.py"], stdin=subprocess.PIPE)
    worker = psutil.Process(int(process.stdout.readline()))
    process.stdin.close()
    try:
        assert process.wait(60) == -signal.SIGKILL
        wait_until(lambda: is_gone(worker), "the worker is gone")
    finally:
        if not is_gone(worker):
            worker.kill()
