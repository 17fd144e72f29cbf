"""`%load_ext relight`, in a real kernel."""

import contextlib
import os
import re
import signal
from pathlib import Path

import pytest

from relight.record.events.reader import read_run_state
from relight.record.folder import runs_at
from support.commands import Project, frames_in_relight
from support.kernel import Kernel

pytestmark = pytest.mark.slow

PREAMBLE = """
import gc, os, sys, weakref
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = os.environ["DEVICE"]

def make(width=8):
    layers = nn.Embedding(20, width), nn.Flatten(), nn.BatchNorm1d(3 * width), nn.Linear(3 * width, 4)
    model = nn.Sequential(*layers).to(device)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)

def loss_of(model, words, labels):
    return nn.functional.cross_entropy(model(words.to(device)), labels.to(device))

def train(model, optimizer, after_step=lambda step: None):
    for step, batch in enumerate(DataLoader(TensorDataset(words, labels), batch_size=8), 1):
        loss_of(model, *batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step(step)

def digest(model):
    return [each.cpu().double().sum().item() for each in model.state_dict().values()]

def moments(optimizer):
    return [each["exp_avg"].cpu().double().sum().item() for each in optimizer.state.values()]
"""
FRESH = """
words, labels = torch.arange(120).view(40, 3) % 20, torch.arange(40) % 4
model, optimizer = make()
"""
POISON = "from support.devices import fail_access\nfail_access()\n"


@pytest.fixture(scope="module")
def shared_kernel(tmp_path_factory, accelerator_type):
    kernel = Kernel(tmp_path_factory.mktemp("kernel"), accelerator_type)
    kernel.run(PREAMBLE)
    yield kernel
    kernel.close()


@pytest.fixture
def kernel(shared_kernel, tmp_path):
    """For tests that leave the device alive. Each loads the extension anew, in a folder of its own."""
    shared_kernel.run(f"os.chdir({str(tmp_path)!r})\n%load_ext relight\nimport relight")
    shared_kernel.run(FRESH)
    yield shared_kernel
    shared_kernel.run("%unload_ext relight\nmodel = optimizer = run = sys.last_traceback = sys.last_value = None")
    shared_kernel.run("get_ipython().InteractiveTB.tb = None\ngc.collect();")


@pytest.fixture
def own_kernel(tmp_path, accelerator):
    kernel = Kernel(tmp_path, accelerator)
    yield kernel
    kernel.close()


def restart(kernel):
    """Returns what loading the extension said."""
    kernel.restart()
    said = kernel.run("%load_ext relight").stderr
    kernel.run(PREAMBLE + FRESH + "import relight")
    return said


def go_on(pid):
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


def restore_line(text):
    return re.search(r"relight\.restore\(.*\)", text)[0]


@pytest.mark.accelerator
def test_a_bad_index_is_an_error_in_the_cell_and_training_goes_on(kernel, tmp_path):
    kernel.run("words[19, 1] = 25\nseen = {}")
    cell = kernel.attempt("train(model, optimizer, lambda step: seen.update(last=digest(model)))")
    assert "module 0, an Embedding(20, 8), got index 25; it takes 0 to 19." in cell.error
    assert "sample 19" in cell.error
    assert re.search(r"In\[\d+\]:\d+ +return nn.functional.cross_entropy", cell.error)
    assert frames_in_relight(cell.traceback) == []
    assert "the weights are unharmed" in cell.stderr
    assert "got index" not in cell.stderr
    assert kernel.value("digest(model) == seen['last']")

    assert kernel.run("words[19, 1] = 0\ntrain(model, optimizer)").stderr == ""
    report = Project(tmp_path).report()
    assert (report["status"], report["steps"], report["incidents"][0]["samples"]) == ("running", 7, [19])

    status = kernel.run("%relight")
    assert "relight is on: 7 steps so far" in status.stdout
    assert "Snapshot in memory: step 7" in status.stdout
    assert "got index 25" in status.stdout
    assert "Host memory" in status.shown[0]["image/svg+xml"]


@pytest.mark.accelerator
def test_healthy_cells_and_typos_get_no_word_and_the_same_numbers(kernel):
    source = "torch.manual_seed(0)\nmodel, optimizer = make()\ntrain(model, optimizer)\nprint(digest(model))"
    protected = [kernel.run(source) for _ in range(2)]
    typo = kernel.attempt("mdoel")
    assert typo.error.startswith("NameError")
    assert [each.stderr for each in (*protected, typo)] == ["", "", ""]
    assert "No incidents" in kernel.run("%relight").stdout
    kernel.run("%unload_ext relight")
    assert protected[0].stdout == protected[1].stdout == kernel.run(source).stdout


@pytest.mark.accelerator
@pytest.mark.parametrize("first", ["", "loss.backward()", "loss.backward(); 1 / 0"])
def test_a_step_that_is_spread_over_cells_never_applies_a_swapped_value(kernel, first):
    before = kernel.value("digest(model)")
    cell = kernel.attempt(f"loss = loss_of(model, words, labels + 1)\n{first}")
    assert not cell.ok
    assert "got label 4" in cell.error + cell.stderr
    going_on = kernel.attempt(("" if first else "loss.backward()\n") + "optimizer.step()\ndel loss")
    assert going_on.ok == bool(first)
    assert kernel.value("digest(model)") == before
    kernel.run("train(model, optimizer)")


@pytest.mark.accelerator
def test_skip_drops_the_batch(kernel):
    cell = kernel.run("relight.protect(on_bad_batch='skip')\nlabels[3] = 9\ntrain(model, optimizer)")
    assert "label out of range at step 0 (step skipped)" in cell.stderr


@pytest.mark.accelerator
def test_a_skipped_nan_step_does_not_advise_a_replay_that_would_be_refused(kernel, tmp_path):
    source = """
    relight.protect(on_bad_batch="skip")
    train(model, optimizer)
    (loss_of(model, words, labels) * float("nan")).backward()
    optimizer.step()
    """
    said = kernel.run(source).stderr
    assert "NaN or infinity at step 5 (step skipped)" in said
    assert "Look for a log of 0" in said
    assert "relight replay" not in said
    (incident,) = Project(tmp_path).report()["incidents"]
    assert "relight replay" not in " ".join(incident["advice"])


@pytest.mark.accelerator
def test_an_old_model_and_its_data_are_not_kept_alive(kernel):
    kernel.run("train(model, optimizer)\nlabels[20] = 7")
    assert not kernel.attempt("train(model, optimizer)").ok
    assert not kernel.attempt("model(words.to(device) + 1);").ok
    kernel.run(
        "old = [weakref.ref(each) for each in (model, optimizer, model[0].weight, model[2].running_mean, words)]"
    )
    kernel.attempt("mdoel")  # IPython itself holds the frames of the last error.
    kernel.run(FRESH + "gc.collect();")
    assert kernel.value("[each() is None for each in old]") == [True] * 5


@pytest.mark.accelerator
def test_an_interrupt_leaves_a_whole_snapshot(kernel):
    source = """
    import time
    train(model, optimizer, lambda step: step == 3 and (print("here", flush=True), time.sleep(600)))
    """
    cell = kernel.attempt(source, lambda cell: cell.stdout == "here\n" and kernel.manager.interrupt_kernel())
    assert cell.error.startswith("KeyboardInterrupt")
    assert cell.stderr == ""
    assert "Snapshot in memory: step 3" in kernel.run("%relight").stdout
    assert "8 steps" in kernel.run("train(model, optimizer)\nget_ipython().run_line_magic('relight', '')").stdout


def test_out_of_memory_frees_the_steps_tensors(kernel):
    source = """
    from support.devices import limit_memory
    limit_memory(64)

    class Greedy(nn.Module):
        def forward(self, given):
            held = [given * 2 for _ in range(100)]

    def step():
        try:
            Greedy()(torch.ones(1 << 20, device=device))
        except torch.OutOfMemoryError as error:
            raise RuntimeError(str(error)) from error

    before = torch.accelerator.memory_allocated()
    out = model(words.to(device))
    step()
    """
    cell = kernel.attempt(source)
    assert "out of memory" in cell.error
    assert "del out" in cell.stderr
    assert kernel.value("torch.accelerator.memory_allocated() - before") < 1 << 20
    kernel.attempt("%tb")
    kernel.run("del out\nlimit_memory(None)\ntrain(model, optimizer)")


@pytest.mark.accelerator
def test_weights_that_turn_nan_are_reported_and_do_not_haunt_the_next_model(kernel):
    kernel.run("train(model, optimizer)")
    cell = kernel.attempt("optimizer.param_groups[0]['lr'] = float('nan')\ntrain(model, optimizer)")
    assert "NaN" in cell.error
    assert "as of step 5" in cell.stderr
    assert kernel.run("net, opt = make()\nloss_of(net, words, labels).backward()\nopt.step()").stderr == ""
    assert re.search(r"(\d+) steps so far.*\nSnapshot in memory: step \1\n", kernel.run("%relight").stdout)
    kernel.run("del net, opt")


@pytest.mark.accelerator
def test_the_line_to_run_names_a_model_that_a_trainer_holds(kernel):
    source = """
    import types
    trainer = types.SimpleNamespace(**dict(zip(("model", "optimizer"), make())))
    train(trainer.model, trainer.optimizer)
    """
    kernel.run(source)
    cell = kernel.attempt(
        "trainer.optimizer.param_groups[0]['lr'] = float('nan')\ntrain(trainer.model, trainer.optimizer)"
    )
    assert restore_line(cell.stderr) == "relight.restore(model=trainer.model)"
    kernel.run("del trainer")


def test_unloading_removes_every_hook(kernel):
    kernel.run(
        """
        %unload_ext relight
        import atexit, signal, threading
        from torch.optim import optimizer as optimizers
        from torch.utils.data.dataloader import _BaseDataLoaderIter as Iterator

        def hooks():
            shell = get_ipython()
            owners = torch, torch.autograd, torch.optim.Optimizer, torch.amp.GradScaler, Iterator, shell
            return [
                [{name: each for name, each in vars(owner).items() if callable(each)} for owner in owners],
                list(optimizers._global_optimizer_pre_hooks), list(optimizers._global_optimizer_post_hooks),
                torch._C._dispatch_dump("aten::embedding"), list(sys.meta_path), sys.excepthook, threading.excepthook,
                signal.getsignal(signal.SIGTERM), list(shell.events.callbacks["post_run_cell"]),
                list(shell.magics_manager.magics["line"]),
            ]
        before = hooks()
        """
    )
    kernel.run("%load_ext relight")
    kernel.run("train(model, optimizer)\n%reload_ext relight")
    kernel.run("train(model, optimizer)\nassert hooks() != before")
    kernel.run("%unload_ext relight")
    assert kernel.value("[n for n, pair in enumerate(zip(before, hooks())) if pair[0] != pair[1]]") == []
    opened = []
    for descriptor in Path(f"/proc/{kernel.manager.provisioner.pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # It has just been closed.
            opened.append(os.readlink(descriptor))
    assert [each for each in opened if "relight-" in each] == []


@pytest.mark.accelerator
def test_a_cell_with_a_run_can_be_run_again(kernel):
    source = """
    torch.manual_seed(0)
    model, optimizer = make()
    run = relight.Run(model=model, optimizer=optimizer, dir={folder})
    for epoch in run.epochs(2):
        for batch in run.batches(DataLoader(TensorDataset(words, labels), batch_size=8, shuffle=True)):
            if run.step == {stop_at}:
                raise KeyboardInterrupt
            loss_of(model, *batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    print(run.step, digest(model))
    """
    first, second = (kernel.run(source.format(folder=None, stop_at=None)) for _ in range(2))
    assert (first.stdout, first.stderr) == (second.stdout, second.stderr)
    assert not kernel.attempt(source.format(folder="'kept'", stop_at=7)).ok
    resumed = kernel.run(source.format(folder="'kept'", stop_at=None))
    assert "resuming from step" in resumed.stderr
    assert resumed.stdout == first.stdout


@pytest.mark.accelerator
def test_loaded_in_the_middle_it_takes_a_snapshot_at_once(kernel):
    kernel.run("%unload_ext relight\ntrain(model, optimizer)")
    kernel.run("relight.protect()")
    assert "Snapshot in memory: step 5" in kernel.run("%relight").stdout


@pytest.mark.accelerator
def test_training_in_a_thread_is_left_alone_by_the_cells_beside_it(kernel):
    source = """
    import threading
    waiting, go_on = threading.Event(), threading.Event()

    def work():
        loss_of(model, words, labels).backward()
        waiting.set(), go_on.wait()
        optimizer.step()

    thread = threading.Thread(target=work)
    thread.start(), waiting.wait()
    """
    kernel.run(source)
    assert "No snapshot" in kernel.run("%relight").stdout
    kernel.run("go_on.set(), thread.join()")
    assert "Snapshot in memory: step 1" in kernel.run("%relight").stdout


def test_an_illegal_access_then_a_restart_then_a_restore(own_kernel):
    kernel = own_kernel
    kernel.run("%load_ext relight")
    assert "waiting for torch" in kernel.run("%relight").stdout
    kernel.run(PREAMBLE + FRESH + "train(model, optimizer)")
    kernel.run("net, opt = make(16)\nnet.to(device)")  # IPython now knows it as `_` too.
    kernel.run("train(net, opt)")
    trained = kernel.value("(digest(model), digest(net), moments(opt))")

    cell = kernel.attempt(POISON + "train(net, opt)")
    assert "illegal memory access" in cell.error
    assert "as of step 10" in cell.stderr
    line = restore_line(cell.stderr)
    assert line == "relight.restore(net=net, opt=opt, optimizer=optimizer, model=model)"
    assert line in kernel.attempt("torch.ones(1, device=device).item()").stderr
    assert "relight is off" in kernel.run("%relight").stdout

    assert line in restart(kernel)
    kernel.run("net, opt = make(16)")
    kernel.run("train(net, opt)")  # This kernel now has newer snapshots, of fresh weights.
    kernel.run("%reload_ext relight")
    assert kernel.value(line) == 10
    assert kernel.value("(digest(model), digest(net), moments(opt))") == trained
    assert "Snapshot in memory: step 10" in kernel.run("%relight").stdout


def test_a_kernel_that_is_killed_leaves_its_newest_weights(own_kernel, tmp_path):
    kernel = own_kernel
    kernel.run("%load_ext relight")
    kernel.run(PREAMBLE + FRESH + "labels[12] = 9")
    assert not kernel.attempt("train(model, optimizer)").ok
    kernel.run("labels[12] = 0\ntrain(model, optimizer)")
    trained = kernel.value("(digest(model), moments(optimizer))")
    writer = read_run_state(runs_at(tmp_path)[0]).writer.pid
    os.kill(writer, signal.SIGSTOP)  # As if it had gigabytes to write.
    try:
        os.killpg(kernel.manager.provisioner.pid, signal.SIGKILL)
        kernel.restart(now=True)
        kernel.run(PREAMBLE + FRESH + "import relight")
        cell = kernel.attempt(
            "print(relight.restore(model=model))", lambda cell: "waiting" in cell.stderr and go_on(writer)
        )
    finally:
        go_on(writer)
    assert cell.stdout == "6\n"

    kernel.run(FRESH)
    assert "relight.restore(model=model, optimizer=optimizer)" in kernel.run("%load_ext relight").stderr
    kernel.run("%reload_ext relight")  # Its untrained weights are snapshot, and reach the disk with the next restart.
    restart(kernel)
    assert kernel.value("relight.restore(model=model, optimizer=optimizer)") == 6
    assert list(tmp_path.glob("relight-runs/*/checkpoints/0"))
    assert kernel.value("(digest(model), moments(optimizer))") == trained
    kernel.run("train(model, optimizer)")
    assert "Snapshot in memory: step 11" in kernel.run("%relight").stdout


def test_loaded_after_the_fault_it_saves_what_is_on_the_host(own_kernel):
    kernel = own_kernel
    kernel.run(PREAMBLE + FRESH + "train(model, optimizer)")
    kernel.run("best = {'weights': {name: each.cpu() for name, each in model.state_dict().items()}, 'epoch': 1}")
    trained = kernel.value("digest(model)")
    assert not kernel.attempt(POISON + "train(model, optimizer)").ok

    said = kernel.run("%load_ext relight").stderr
    assert "Tensors on the GPU cannot be read" in said
    restart(kernel)
    kernel.run(restore_line(said))
    assert kernel.value("digest(model)") == trained
    assert "restore again" in kernel.attempt(POISON).stderr  # The cell raises nothing itself.
