"""Runs the manual's Python blocks: `python manual_examples.py BLOCKS.json`, with the scene and the code of each.

A scene supplies a block's free names and checks what it did. Each runs in a fork, so torch is imported only once.
"""

import copy
import gc
import json
import os
import signal
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
import torch._dynamo  # Every optimizer imports it, which is slow.
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import relight

FOLDER = "relight-runs/train-1"


class Script:
    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 7)
        self.x, self.y = torch.randn(12, 4), torch.arange(12) % 3
        self.loader = DataLoader(TensorDataset(self.x, self.y), 4, shuffle=True)
        self.terminate_at = None

    def step(self, x, y):
        F.cross_entropy(self.model(x), y).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.scheduler.step()
        if self.scheduler.last_epoch == self.terminate_at:
            os.kill(os.getpid(), signal.SIGTERM)

    def train(self, epochs):
        for _ in range(epochs):
            for x, y in self.loader:
                self.step(x, y)
        return self

    def execute(self, code, **more):
        names = {"relight": relight, "F": F, "safetensors": safetensors, "step": self.step, **vars(self), **more}
        exec(code.replace("    ...\n", "    step(x, y)\n"), names)
        return names


def in_fork(work, *arguments):
    """The fork ends as a script does, through the exception hook and the exit handlers. Returns its exit code."""
    gc.freeze()  # Otherwise each fork's collections copy torch's heap, which takes seconds.
    child = os.fork()
    if not child:
        torch.set_num_threads(1)  # Or two of autograd's threads race to replace the parent's thread pool.
        work(*arguments)
        sys.exit()
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def assert_same(model, other, tolerance=0):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=tolerance)


def protects(code):
    script = Script()
    script.execute(code)
    with pytest.raises(RuntimeError, match="The loss is nan"):
        script.step(script.x * torch.nan, script.y)
    assert_same(script.model, Script().model)


def protects_a_notebook(code):
    from IPython.core.interactiveshell import InteractiveShell

    os.environ["IPYTHONDIR"] = os.path.abspath("ipython")
    script = Script()
    shell = InteractiveShell.instance(user_ns={"script": script})
    assert shell.run_cell(code).success
    assert "The loss is nan" in str(shell.run_cell("script.step(script.x * float('nan'), script.y)").error_in_exec)
    assert_same(script.model, Script().model)


def loads(code):
    def fail():
        relight.protect(dir=FOLDER)
        script = Script().train(41)
        raise ValueError(f"at step {script.scheduler.last_epoch}")

    made_once = Path("../rescued")
    if not made_once.exists():
        assert in_fork(fail) == 1
        Path("relight-runs").rename(made_once)
    Path("relight-runs").symlink_to(made_once)
    script = Script()
    assert script.execute(code).get("step") in (123, script.step)
    assert_same(script.model, Script().train(41).model)


def resumes(code):
    def until(step):
        relight.protect(dir=FOLDER)
        script = Script()
        script.terminate_at = step
        assert script.execute(code)["run"].step == 30
        return script

    assert in_fork(until, 14) == 128 + signal.SIGTERM
    expected = Script().train(10)
    assert_same(until(1).model, expected.model)  # A run that began anew would end at that step.


def splits(code):
    def two_rows_fit(module, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory.")

    expected, script = Script().train(1), Script()
    script.model.register_forward_pre_hook(two_rows_fit)
    script.execute(code, run=relight.Run(model=script.model, optimizer=script.optimizer))
    assert_same(script.model, expected.model, 1e-5)


def summarises(code):
    result = Script().execute(f"result = {code}")["result"]
    assert result.parameters == 67
    assert result.largest_batch > 12


def submits(code):
    os.environ["XDG_STATE_HOME"] = os.path.abspath("state")
    Path("train.py").write_text("import sys; print(sys.argv[1:])")
    names = {"relight": relight}
    exec(code, names)
    assert (names["status"]["status"], "['--epochs', '3']" in names["job"].logs()) == ("finished", True)


def loads_pretrained(code):
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers import AutoModelForSequenceClassification, DistilBertConfig

    torch.manual_seed(0)
    config = DistilBertConfig(vocab_size=9, dim=4, hidden_dim=4, n_layers=1, n_heads=1)
    base_model = AutoModelForSequenceClassification.from_config(config).eval()
    ids = torch.arange(8).view(2, 4)

    def fail(model):
        relight.protect(dir=FOLDER)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(123):
            model(ids, labels=torch.arange(2)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.save(model(ids).logits, "logits.pt")
        raise ValueError("at step 123")

    for number, line in enumerate(code.splitlines()):
        Path(str(number)).mkdir()
        os.chdir(str(number))
        model = copy.deepcopy(base_model)
        model = get_peft_model(model, LoraConfig(target_modules=["v_lin"])).eval() if "Peft" in line else model
        assert in_fork(fail, model) == 1
        names = {each.__name__: each for each in (AutoModelForSequenceClassification, PeftModel)}
        loaded = eval(line, {**names, "base_model": base_model})
        torch.testing.assert_close(loaded(ids).logits, torch.load("logits.pt"))


def play(number, scene, code):
    Path(str(number)).mkdir()
    os.chdir(str(number))
    log = os.open(f"../{number}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    globals()[scene](code)


if __name__ == "__main__":
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    blocks = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([in_fork(play, number, *block) for number, block in enumerate(blocks)]))
