"""Healthy scripts that do unusual things to their process, to torch or to their folder."""

import json
import os

import pytest

from support.commands import frames_in_relight

pytestmark = pytest.mark.slow

HEAD = """
import os, signal, sys, torch
from torch import nn
torch.manual_seed(0)
model = nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
def step(value=1.0):
    optimizer.zero_grad()
    model(torch.full((4,), value)).sum().backward()
    optimizer.step()
"""

SCRIPTS = {
    "torch.save in a pool": """
from concurrent.futures import ProcessPoolExecutor
with ProcessPoolExecutor(1, torch.multiprocessing.get_context("fork")) as pool:
    pool.submit(torch.save, {"epoch": 1}, "own.pt").result()
print(torch.load("own.pt"))
""",
    "TorchScript calls autograd": """
import warnings; warnings.simplefilter("ignore")
@torch.jit.script
def force(x: torch.Tensor):
    torch.autograd.backward(x.sum())
    return torch.autograd.grad([x.pow(2).sum()], [x])[0]
print(force(torch.ones(3, requires_grad=True)))
""",
    "signatures": """
import inspect, re
for function in (torch.save, torch.autograd.grad, torch.autograd.backward, torch.amp.GradScaler.step):
    print(function.__name__, inspect.getfullargspec(function).args)
    print(re.sub("0x\\\\w+", "", str(inspect.signature(function))))
""",
    "arguments by keyword": """
scaler = torch.amp.GradScaler("cpu")
torch.autograd.backward(tensors=scaler.scale(outputs=model(torch.ones(4)).sum()))
scaler.step(optimizer=optimizer)
torch.save(f="own.pt", obj=model.state_dict())
print(torch.load("own.pt"))
""",
    "a step on fake tensors": """
from torch._subclasses import FakeTensorMode
with FakeTensorMode():
    model = nn.Linear(4, 1)
    optimizer = torch.optim.Adam(model.parameters())
    step(); step()
print("done")
""",
    "a dispatch mode that counts": """
from torch.utils._python_dispatch import TorchDispatchMode
class Count(TorchDispatchMode):
    ops = 0
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        Count.ops += 1
        return op(*args, **kwargs or {})
with Count():
    step(); step()
print(Count.ops)
""",
    "a save of a dict that holds itself": """
state = {}
state["all"] = state
torch.save(state, "own.pt")
print(signal.set_wakeup_fd(-1))
""",
    "parameters that are swapped": """
torch.__future__.set_swap_module_params_on_conversion(True)
step(); optimizer.zero_grad(); model.double().float(); step()
print(model.weight)
""",
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_output_is_that_of_python(name, project):
    plain = project.python(project.write(HEAD + SCRIPTS[name]))
    protected = project.relight("run", "--snapshot-every", "1", "train.py")
    assert (plain.returncode, plain.stderr) == (0, "")
    assert (protected.returncode, protected.stderr, protected.stdout) == (0, "", plain.stdout)


@pytest.mark.cold
@pytest.mark.parametrize("first", ["safetensors.torch", "torch.nn.functional"])
def test_the_order_of_imports_does_not_matter(first, project):
    project.write(f"""
        import {first}
        from safetensors.torch import save_file
        import torch
        table = torch.nn.Embedding(3, 1)
        optimizer = torch.optim.SGD(table.parameters())
        table(torch.tensor([0])).backward()
        optimizer.step()
        table(torch.tensor([7])).backward()
        print(hasattr(save_file, "__wrapped__"))
    """)
    result = project.relight("run", "--on-bad-batch", "skip", "train.py")
    assert result.stdout == "True\n", result.stderr
    assert project.report()["incidents"][0]["value"] == 7


@pytest.mark.cold
def test_the_scripts_modules_may_have_the_names_of_relights_libraries(project):
    for name in ("statistics", "resource"):
        project.write(f"print('my {name}')", f"{name}.py")
    result = project.relight("run", project.write(f"import resource{HEAD}import statistics\nstep()\nraise KeyError"))
    assert result.stdout == "my resource\nmy statistics\n", result.stderr
    assert project.report()["checkpoint"]["step"] == 1


@pytest.mark.parametrize("highest", [256, 65536])
def test_a_script_may_close_every_descriptor(highest, project):
    project.write(f"""{HEAD}
import tempfile
for number, _ in enumerate(torch.utils.data.DataLoader(range(10))):
    if number == 5:
        os.closerange(3, {highest})
        files = [tempfile.TemporaryFile() for _ in range(40)]
    step()
print(sum(os.fstat(file.fileno()).st_size for file in files), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
""")
    result = project.relight("run", "--snapshot-every", "1", "train.py")
    report = project.report()
    assert (result.stdout, report["steps"], report["checkpoint"]["step"]) == ("0\n", 10, 10), result.stderr


@pytest.mark.cold
def test_a_python_that_was_built_without_memfd_as_condas_is(project):
    project.write("import os\ndel os.memfd_create, os.pidfd_open" * hasattr(os, "pidfd_open"), "old/sitecustomize.py")
    project.write(f"{HEAD}step(); step()\nos.kill(os.getpid(), 9)")
    project.relight("run", "--snapshot-every", "1", "train.py", env={"PYTHONPATH": str(project.path / "old")})
    assert project.report()["checkpoint"]["step"] == 2


@pytest.mark.parametrize("before", ["", "step()"])
def test_a_script_may_empty_its_run_folder(before, project):
    clear = "import shutil; shutil.rmtree('out'); os.mkdir('out')"
    project.write(f"{HEAD}{before}\n{clear}\nstep(); step(); print('on', file=sys.stderr)\nos.kill(os.getpid(), 9)")
    result = project.relight("run", "--dir", "out", "--snapshot-every", "1", "train.py")
    report = project.report("out")
    assert "Saved: weights and optimizer" in result.stderr
    assert (report["checkpoint"]["step"], report["incidents"][0]["cause"]) == (2 + bool(before), "killed")
    assert (project.path / "out/output.log").read_text() == "on\n"


def test_a_run_in_the_temporary_folder_is_found(project, tmp_path_factory):
    (project.path / "relight-runs").touch()
    env = {"TMPDIR": str(tmp_path_factory.mktemp("temporary"))}
    assert "instead" in project.relight("run", project.write("raise KeyError"), env=env).stderr
    assert json.loads(project.relight("report", "--json", env=env).stdout)["status"] == "failed"


@pytest.mark.parametrize(
    "target",
    [
        "loop.models:ModelRegistry.search",
        "loop.data.batches:BatchTracker._begin",
        "loop.data.batches:BatchTracker._answered_request",
        "loop.tracker:LoopTracker._add_pass",
        "loop.steps:StepCounter.note_step",
        "guard.gate.optimizers:SharedGradients.take_for_check",
        "guard.gate.weight_check:WeightCheck.note_finite",
        "runtime.batch_notes:SharedMemory.note_batch",
        "runtime.threads:TrainingThreads.claim",
    ],
)
def test_a_fault_of_relights_does_not_reach_the_script(target, project):
    owner, _, name = target.rpartition(".")
    project.write(f"""{HEAD}
if sys.argv[1:]:
    import pkgutil
    assert hasattr(owner := pkgutil.resolve_name("relight.{owner}"), "{name}")
    setattr(owner, "{name}", None)
for x in torch.utils.data.DataLoader([1.0, 2.0, 3.0]):
    step(x.item())
print(model.weight)
""")
    result = project.relight("run", "train.py", "broken")
    assert (result.returncode, result.stdout) == (0, project.python("train.py").stdout), result.stderr
    assert "That is relight's fault, not the script's (relight/" in result.stderr


def test_a_fault_of_relights_that_does_escape_is_shown_as_its_own(project):
    project.write(f"""{HEAD}
import relight
run = relight.Run(model=model, optimizer=optimizer)
run._position = None
list(run.epochs(1))
""")
    result = project.relight("run", "train.py")
    assert frames_in_relight(result.stderr)
    assert "It was raised in relight/runtime/run.py:" in result.stderr


def test_an_error_that_a_signals_handler_raises_inside_a_hook_is_the_scripts(project):
    project.write(f"""{HEAD}
from relight.loop.steps import StepCounter
def ring(*_):
    raise TimeoutError
signal.signal(signal.SIGALRM, ring)
StepCounter.note_step = lambda *_: signal.raise_signal(signal.SIGALRM)
try:
    step()
except TimeoutError:
    print("caught")
""")
    result = project.relight("run", "train.py")
    assert (result.stdout, result.stderr) == ("caught\n", "")
