"""Protection follows into the processes that train, and leaves the others alone."""

import json
import os
import shlex
import shutil
import signal
import sys
import sysconfig
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load_file

from support.commands import CHECKOUT, RELIGHT, is_gone, wait_until
from support.ranks import processes_in
from support.services import unavailable

pytestmark = pytest.mark.cold
slow = pytest.mark.slow
PYTHON = sys.executable

# It updates by hand, which spares each process the import of torch._dynamo.
TRAINING = """
import os, sys, time

def train(width=3, end="finish"):
    import torch
    model = torch.nn.Linear(width, 2)
    for step in range(10_000 if end == "wait" else 8):
        model.zero_grad()
        label = 5 if (end, step) == ("bad", 4) else 1
        torch.nn.functional.cross_entropy(model(torch.ones(1, width)), torch.tensor([label])).backward()
        with torch.no_grad():
            for weight in model.parameters():
                weight -= 0.1 * weight.grad
        if (end, step) == ("kill", 6):
            os.kill(os.getpid(), 9)
        if (end, step) == ("wait", 4):
            print(os.getpid(), flush=True)
        time.sleep(0.01)
    if end == "exit":
        raise SystemExit(3)
    return model

if __name__ == "__main__":
    model = train(int(sys.argv[1]), sys.argv[2])
"""


def shell(project, commands, *options, start=False):
    project.write(TRAINING)
    command = [*RELIGHT, "run", *options, "bash", project.write(commands, "all.sh")]
    variables = {"PATH": f"{Path(PYTHON).parent}{os.pathsep}{os.environ['PATH']}"}
    return (project.start if start else project.call)(command, env=variables)


def width_in(training):
    return load_file(training["checkpoint"]["weights"])["weight"].shape[1]


def causes(report):
    return [(incident["cause"], incident["step"]) for incident in report["incidents"]]


@pytest.mark.parametrize(("commands", "code"), [("echo out; echo err >&2; cat", 0), ("exit 7", 7), ("kill $$", -15)])
def test_any_command_keeps_its_streams_and_its_exit_code(commands, code, project):
    plain, protected = (project.call([*start, "sh", "-c", commands], input="in") for start in ([], [*RELIGHT, "run"]))
    assert (protected.returncode, protected.stdout, protected.stderr) == (code, plain.stdout, plain.stderr)
    assert "no training was seen" in (text := project.relight("report").stdout)
    assert "no incidents" not in text
    assert project.report()["protection"]["training_seen"] is False


def test_a_python_without_torch_loads_next_to_nothing_and_runs_its_own_sitecustomize(project):
    project.write("print('mine')", "own/sitecustomize.py")
    code = "import json, sys; print(json.dumps([sys.path, sorted(sys.modules), sys.modules['sitecustomize'].__file__]))"
    command = ["sh", "-c", f'PYTHONPATH="$PYTHONPATH${{PYTHONPATH:+:}}own" "$0" -c "{code}"', PYTHON]
    plain, protected = (project.call([*start, *command]).stdout.splitlines() for start in ([], [*RELIGHT, "run"]))
    assert plain[0] == protected[0] == "mine"
    (path, modules, file), (its_path, its_modules, its_file) = json.loads(plain[1]), json.loads(protected[1])
    assert (its_path, its_file) == (path, file)
    added = {name.partition(".")[0] for name in set(its_modules) - set(modules)}
    assert added <= {"_relight_finder", "__future__", "importlib", "warnings", "_py_warnings", "_contextvars"}


def test_an_old_python_runs_untouched_and_that_is_said(project):
    old = CHECKOUT / "build" / "old-python" / "bin" / "python"
    if not old.exists():
        unavailable("Python 3.8 is not installed")
    project.write("import sys; print(sys.argv, 'sitecustomize' in sys.modules); sys.exit(4)")
    result = project.relight("run", old, "train.py", "x")
    assert (result.returncode, result.stdout) == (4, "['train.py', 'x'] False\n")
    assert result.stderr == f"relight: {old} runs unprotected: it is Python 3.8, and relight needs 3.10 or newer.\n"
    assert project.report()["protection"]["not_covered"][0]["what"] == str(old)


@slow
def test_stages_and_a_sweep_each_keep_their_checkpoint(project):
    result = shell(
        project, "python train.py 3 finish\npython train.py 4 bad & PYTHONPATH=. python train.py 5 kill; wait"
    )
    assert result.returncode == 0
    report = project.report()
    assert report["status"] == "failed"
    found = {width_in(training): (training["status"], causes(training)) for training in report["trainings"]}
    assert found == {3: ("finished", []), 4: ("failed", [("label-out-of-range", 4)]), 5: ("failed", [("killed", 6)])}
    assert report["trainings"][0]["checkpoint"]["step"] == 8
    for text in (result.stderr, project.relight("report").stdout):
        assert text.count("label out of range at step 4") == text.count("killed at step 6") == 1
    assert "relight run --on-bad-batch skip bash all.sh" in result.stderr
    restoring = "import relight, torch; print(relight.restore(model=torch.nn.Linear(4, 2)))"
    assert project.python("-c", restoring).stdout == "4\n"


@slow
def test_a_command_that_ends_well_keeps_nothing(project):
    result = shell(project, "python train.py 3 finish & python train.py 4 finish; wait")
    assert (result.returncode, result.stderr) == (0, "")
    report = project.report()
    assert [(each["status"], each["steps"]) for each in report["trainings"]] == [("finished", 8)] * 2
    wait_until(lambda: not processes_in(project), "every process has ended")
    assert not list(project.path.glob("relight-runs/**/checkpoints/*"))


@slow
def test_sigterm_reaches_the_trainer_under_a_shell(project):
    process = shell(project, "python train.py 3 wait\necho more", "--snapshot-every=1000", start=True)
    trainer = psutil.Process(int(process.stdout.readline()))
    process.terminate()
    result = project.finish(process)
    assert (result.returncode, result.stdout, is_gone(trainer)) == (-signal.SIGTERM, "", True)
    report = project.report()
    assert (report["status"], report["checkpoint"]["step"]) == ("interrupted", report["steps"])


def test_sigterm_ends_a_script_under_a_shell_that_has_yet_to_train(project):
    starting = "import os, time; print(os.getpid(), flush=True); time.sleep(180)"
    process = shell(project, f"python -c '{starting}'\necho more", start=True)
    script = psutil.Process(int(process.stdout.readline()))
    process.terminate()
    assert (process.wait(), is_gone(script), project.report()["status"]) == (-signal.SIGTERM, True, "interrupted")


@slow
def test_sigterm_reaches_a_trainer_whose_watchdog_is_still_starting(project):
    project.write(
        """
        import json, os, signal, sys, time
        import torch

        def stop_the_watchdog():
            events = map(json.loads, open("run/events.jsonl"))
            (pid,) = [each["process"]["pid"] for each in events if each["event"] == "keeper"]
            os.kill(pid, signal.SIGSTOP)
            print(pid, flush=True)

        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(2)).sum().backward()
        stop_the_watchdog()
        time.sleep(600)
    """,
        "slow.py",
    )
    process = shell(project, "python slow.py\necho more", "--dir=run", start=True)
    watchdog = psutil.Process(int(process.stdout.readline()))
    process.terminate()
    wait_until((project.path / "run/ranks/stop").exists, "the trainer has been asked to stop")
    watchdog.resume()
    assert (project.finish(process).returncode, project.report("run")["status"]) == (-signal.SIGTERM, "interrupted")


@slow
def test_a_trainer_that_outlives_the_command_speaks_for_itself(project):
    shell(project, "(while [ ! -e go ]; do sleep 0.1; done; python train.py 3 bad) >log 2>&1 &")
    assert project.report()["status"] == "finished"
    (project.path / "go").touch()
    wait_until(lambda: not processes_in(project), "the trainer has ended")
    assert "Saved: weights as of step 4" in (project.path / "log").read_text()
    assert causes(project.report()) == [("label-out-of-range", 4)]


@slow
def test_a_failing_exit_that_no_hook_sees(project):
    assert shell(project, "python train.py 3 exit").returncode == 3
    report = project.report()
    assert (report["status"], report["steps"], width_in(report)) == ("failed", 8, 3)


@slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_child_of_multiprocessing(method, project):
    project.write(TRAINING, "lib.py")
    project.write(f"""
        import multiprocessing, lib
        if __name__ == "__main__":
            child = multiprocessing.get_context("{method}").Process(target=lib.train, args=(3, "bad"))
            child.start(); child.join()
            assert child.exitcode == 0
    """)
    result = project.relight("run", "train.py")
    report = project.report()
    assert (result.returncode, causes(report)) == (1, [("label-out-of-range", 4)]), result.stderr
    assert report["checkpoint"]["step"] == 4


@slow
def test_a_pool_that_trains_ends_as_it_does_under_python(project):
    project.write(TRAINING, "lib.py")
    project.write("""
        import multiprocessing, torch, lib
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(lib.train, [3, 4, 5, 6], chunksize=1)
    """)
    result = project.relight("run", "train.py")
    assert (result.returncode, result.stderr) == (0, "")
    report = project.report()
    assert (report["status"], sum(each["steps"] for each in report["trainings"])) == ("finished", 32)


@slow
@pytest.mark.parametrize("pool", ["ProcessPoolExecutor(1, context)", "context.Pool(1)"])
def test_a_pools_task_that_fails_is_saved_and_the_next_is_a_training_of_its_own(pool, project):
    project.write(TRAINING, "lib.py")
    project.write(f"""
        import multiprocessing, torch, lib
        from concurrent.futures import ProcessPoolExecutor
        def task(width):
            lib.train(width, "bad" if width == 3 else "finish")
        context = multiprocessing.get_context("fork")
        with {pool} as pool:
            for width in 3, 4:
                try:
                    list(pool.map(task, [width]))
                except IndexError:
                    print("failed", width)
    """)
    result = project.relight("run", "train.py")
    assert (result.returncode, result.stdout) == (0, "failed 3\n"), result.stderr
    first, second = project.report()["trainings"]
    assert (causes(first), first["checkpoint"]["step"], width_in(first)) == ([("label-out-of-range", 4)], 4, 3)
    assert (second["status"], second["steps"]) == ("finished", 8)


@slow
def test_a_pools_worker_ends_though_its_sigterm_has_not_woken_it(project):
    project.write(TRAINING, "lib.py")
    project.write("""
        import multiprocessing, os, signal, threading, torch, lib
        def task(_):
            lib.train()
            # A signal to another thread leaves the main one asleep, as one does that comes just before it blocks.
            threading.Timer(1, lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM)).start()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            type(pool)._repopulate_pool_static = lambda *_: None  # No other worker takes its place.
            (worker,) = multiprocessing.active_children()
            pool.map(task, [0])
            worker.join(60)
            print(worker.exitcode is not None or not os.path.exists(f"/proc/{worker.pid}"), flush=True)
            os._exit(0)  # The dead worker has kept the queue's lock.
    """)
    assert project.relight("run", "train.py").stdout == "True\n"


@slow
def test_a_sweep_that_prunes_a_trial_has_finished(project):
    project.write(TRAINING, "lib.py")
    project.write("""
        import subprocess, sys, lib
        with subprocess.Popen([sys.executable, "lib.py", "3", "wait"], stdout=subprocess.PIPE) as poor:
            poor.stdout.readline()
            poor.terminate()
        subprocess.run([sys.executable, "lib.py", "4", "finish"])
    """)
    result = project.relight("run", "train.py")
    report = project.report()
    assert (result.stderr, report["status"]) == ("", "finished")
    assert [each["status"] for each in report["trainings"]] == ["interrupted", "finished"]


@slow
def test_a_relight_run_under_another(project):
    result = shell(project, f"{shlex.join(RELIGHT)} run train.py 3 bad")
    assert result.stderr.count("relight: label out of range") == 1, result.stderr
    report = project.report("relight-runs/all-1")
    assert (causes(report), report["checkpoint"]["step"]) == ([("label-out-of-range", 4)], 4)


@slow
def test_waiting_for_a_model_changes_no_result(project):
    project.write("""
        import os, torch
        x, grad = torch.ones(1, requires_grad=True), torch.autograd.grad
        if not os.fork():
            torch.autograd.grad = lambda *args: [2 * each for each in grad(*args)]
            os._exit(status=int(torch.autograd.grad(x.sum(), x)[0]))
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        print(torch.compile(lambda: torch.nn.LayerNorm(1, 1, False)(x), backend="eager", fullgraph=True)().item())
    """)
    result = project.relight("run", "env", PYTHON, "train.py")
    assert (result.returncode, result.stdout) == (0, "2\n0.0\n"), result.stderr


@slow
def test_workers_and_helpers_are_no_trainers(project):
    project.write("""
        import multiprocessing, sys, torch
        model = torch.nn.Linear(1, 1)  # A spawned process runs this too.

        def collate(items):
            return torch.nn.Identity()(torch.tensor([["relight.runtime.wiring" in sys.modules]]).float())

        def infer():
            torch.nn.Linear(1, 1)(torch.ones(1)).backward()

        if __name__ == "__main__":
            options = dict(num_workers=1, collate_fn=collate, multiprocessing_context="spawn")
            for x in torch.utils.data.DataLoader(range(3), **options):
                assert not x.item()
                model(x).sum().backward()
                model.bias.data -= 1
            helper = multiprocessing.get_context("fork").Process(target=infer)
            helper.start(); helper.join()
    """)
    result = project.relight("run", "env", PYTHON, "train.py")
    assert (result.returncode, result.stderr) == (0, "")
    assert [each["steps"] for each in project.report()["trainings"]] == [3]


@slow
def test_the_error_of_a_child_that_never_trained_comes_before_its_launchers(project):
    project.write("import torch\nopen('data.bin')", "child.py")
    project.write("import subprocess, sys\nsubprocess.run([sys.executable, 'child.py'], check=True)")
    assert project.relight("run", "train.py").returncode == 1
    (incident,) = project.report()["incidents"]
    assert (incident["file"], incident["line"], incident["summary"][:17]) == ("child.py", 2, "FileNotFoundError")


@slow
@pytest.mark.parametrize("start", [[], ["env"]], ids=["as its script", "followed"])
def test_an_environment_with_torch_and_without_relight(start, project):
    assert project.python("-m", "venv", "--without-pip", "env").returncode == 0
    (packages,) = project.path.glob("env/lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(word in entry.name for word in ("relight", "psutil", "safetensors", "click", ".pth")):
            (packages / entry.name).symlink_to(entry)
    assert project.call(["env/bin/python", "-c", "import relight"]).returncode == 1
    result = project.relight("run", *map(shutil.which, start), "env/bin/python", project.write(TRAINING), "3", "bad")
    report = project.report()
    assert (causes(report), report["checkpoint"]["step"]) == ([("label-out-of-range", 4)], 4), result.stderr
    assert json.loads(project.relight("replay", "--json").stdout)["cause"] == "label-out-of-range"


@slow
def test_a_process_that_relight_cannot_enter_is_named(project):
    project.write("import os, time, torch\nwhile not os.path.exists('go'): time.sleep(0.1)")
    project.write(TRAINING, "first.py")
    process = project.start([*RELIGHT, "run", "sh", "-c", '"$0" first.py 3 finish; env -i "$0" train.py', PYTHON])
    assert "runs unprotected: it has loaded torch, but was started without" in process.stderr.readline()
    (project.path / "go").touch()
    assert project.finish(process).returncode == 0


RESUMABLE = """
import os, sys, torch, relight
model = torch.nn.Linear(int(sys.argv[1]), 1)
run = relight.Run(model=model, **({"dir": sys.argv[2]} if sys.argv[2:] else {}))
print(sys.argv[1], "from", run.step, flush=True)
for _ in run.batches(range(9)):
    model(torch.ones(int(sys.argv[1]))).backward()
    if run.step == int(sys.argv[1]) and not os.path.exists("again"):
        raise KeyError
"""


@slow
def test_each_run_resumes_from_its_own_place_in_whatever_order(project):
    project.write(RESUMABLE, "resumable.py")
    options = "--dir=run", "--snapshot-every=1"
    result = shell(project, "python resumable.py 3; python resumable.py 5; python resumable.py 7 named", *options)
    assert "To resume: relight run --dir run bash all.sh" in result.stderr
    (project.path / "again").touch()
    result = shell(project, "python resumable.py 7 named; python resumable.py 5; python resumable.py 3", *options)
    assert (result.returncode, result.stdout) == (0, "7 from 7\n5 from 5\n3 from 3\n"), result.stderr
    assert [each["dir"] for each in project.report("run")["trainings"]] == ["named", "run/trainings/2", "run"]


@slow
def test_tasks_that_share_no_process_group_are_trainings_of_their_own(project):
    project.write(TRAINING)
    tasks = [
        project.start(
            [*RELIGHT, "run", "train.py", width, end],
            env={"SLURM_PROCID": str(rank), "SLURM_STEP_NUM_TASKS": "2", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0"},
        )
        for rank, (width, end) in enumerate([("3", "finish"), ("4", "bad")])
    ]
    assert [project.finish(task).returncode for task in tasks] == [0, 1]
    report = project.report()
    assert sorted(each["status"] for each in report["trainings"]) == ["failed", "finished"]
    assert (report["status"], causes(report), width_in(report)) == ("failed", [("label-out-of-range", 4)], 4)


@slow
def test_an_optimizer_that_outlives_its_model_does_not_hide_the_last_whole_snapshot(project):
    project.write("""
        import gc, torch
        def train():
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.Adam(model.parameters())
            for batch in torch.utils.data.DataLoader(torch.ones(5, 2)):
                model(batch).sum().backward()
                optimizer.step()
            return optimizer
        optimizer = train()
        gc.collect()
    """)
    project.relight("run", "--snapshot-every", "4", "sh", "-c", '"$0" train.py; exit 1', sys.executable)
    checkpoint = project.report()["checkpoint"]
    assert (checkpoint["step"], Path(checkpoint["weights"]).name) == (4, "model.safetensors")
