import re

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from relight.memory.device import Capacity, read_counters
from relight.memory.oom import breakdown

UNITS = {"B": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


class Script:
    """1.5 MiB of weights, and 6 KiB of activations for each row."""

    def __init__(self, protected, device, width=256):
        self.protected, self.device, self.width = protected, device, width
        self.model = nn.Sequential(*(each for _ in range(6) for each in (nn.Linear(width, width), nn.Tanh()))).to(
            device
        )
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.step(8)

    def batch(self, rows):
        return torch.zeros(rows, self.width, device=self.device)

    def step(self, rows):
        self.optimizer.zero_grad(set_to_none=False)
        self.model(self.batch(rows)).mean().backward()
        self.optimizer.step()

    def fail(self, work):
        incident = self.protected.incident_of(work)
        rows = (re.fullmatch(r" +([\d.]+) (\w+)  (.*)", line) for line in incident.details)
        self.held = {row[3].rpartition(".")[2]: float(row[1]) * UNITS[row[2]] for row in rows if row}
        saved = [re.match(r"To save about ([\d.]+) (\w+)", each) for each in incident.advice]
        saved = [float(each[1]) * UNITS[each[2]] for each in saved if each]
        assert saved == sorted(saved, reverse=True)
        return incident


@pytest.fixture
def script(protect, accelerator, allow):
    script = Script(protect(), accelerator)
    allow(40)
    return script


def kinds(incident):
    words = ("no_grad", "loss.item()", "`del", "empty_cache", "mixed", "checkpointing", "halve", "other process")
    words += ("broadcast", "fused", "less state")
    return [next(word for word in words if word in each) for each in incident.advice]


def test_a_batch_that_is_too_large(script):
    incident = script.fail(lambda: script.step(8192))
    assert (incident.cause, incident.phase, incident.step) == ("gpu-out-of-memory", "forward", 1)
    assert re.search("It asked for (8|20).0 MiB more", incident.summary)  # CUDA's allocator asks for a whole segment.
    assert [script.held[each] for each in ("parameters", "gradients", "optimizer state")] == [1.5, 1.5, 3]
    assert script.held["activations"] == pytest.approx(40, abs=8)
    assert sorted(kinds(incident)) == ["checkpointing", "halve", "mixed"]


def test_what_a_failed_backward_pass_has_freed_is_counted(script):
    incident = script.fail(lambda: script.model(script.batch(5000)).square().mean().backward())
    assert incident.phase == "backward"
    assert 35 <= script.held["activations"] <= 60  # CUDA's allocator may have had room in a segment.


def test_what_is_done_already_is_not_advised(script):
    def train():
        with torch.autocast(script.device, torch.bfloat16):
            checkpoint_sequential(script.model, 3, script.batch(20_000), use_reentrant=False)

    assert kinds(script.fail(train)) == ["halve"]


@pytest.mark.parametrize("sign", ["eval mode", "name"])
def test_an_evaluation_without_no_grad(script, sign):
    def score():
        outputs = []
        while True:
            outputs.append(script.model(script.batch(512)))

    def validate():
        score()

    script.model.train(sign != "eval mode")
    incident = script.fail(validate if sign == "name" else score)
    assert kinds(incident)[:2] == ["no_grad", "loss.item()"]
    assert "checkpointing" not in kinds(incident)
    assert script.held["outputs, with its graphs"] > 35


def test_a_model_that_is_trained_in_eval_mode_is_not_evaluated(script):
    script.model.eval()
    script.step(8)
    assert "no_grad" not in kinds(script.fail(lambda: script.step(8192)))


def test_a_kept_loss(script):
    def train():
        total = 0
        while True:
            script.step(8)
            total += script.model(script.batch(1024)).mean()

    incident = script.fail(train)
    assert (kinds(incident)[0], incident.holder) == ("loss.item()", "total")
    assert not {"no_grad", "`del"} & set(kinds(incident))


def test_variables_to_delete_are_named_and_the_batch_is_not(script):
    def train():
        old = {"embeddings": script.batch(20 * 1024), "epoch": 3}
        teacher = nn.Linear(1024, 2048, bias=False, device=script.device)
        x = script.batch(5 * 1024)
        script.model(x)
        return old, teacher

    incident = script.fail(train)
    assert (script.held["old['embeddings']"], script.held["teacher"], script.held["x"]) == (20, 8, 5)
    assert re.findall(r"`del (.*?)`", " ".join(incident.advice)) == ["old['embeddings']", "teacher"]
    assert kinds(incident)[0] == "`del"


def test_a_list_is_named_although_the_failing_line_fills_it(script):
    def train():
        kept = []
        while True:
            kept.append(script.batch(1024))

    assert script.fail(train).holder == "kept"


def test_one_tensor_larger_than_the_device(script):
    assert kinds(script.fail(lambda: script.batch(2**30)))[0] == "broadcast"


def test_an_optimizer_that_does_not_fit(protect, accelerator, allow):
    protected = protect()
    script = Script(protected, accelerator, width=1536)  # CUDA's allocator keeps up to 20 MiB that it can still use.
    allow(1)
    incident = script.fail(script.optimizer.step)
    assert incident.phase == "optimizer"
    assert kinds(incident)[:2] == ["less state", "fused"]


def test_an_error_that_names_no_size_gets_no_advice_on_fragmentation(script, monkeypatch):
    def fail():
        raise torch.AcceleratorError("CUDA error: out of memory")

    monkeypatch.setattr(breakdown, "read_counters", lambda each: read_counters(each)._replace(reserved=2**30))
    incident = script.fail(fail)
    assert script.held["the allocator's cache"] > 500
    assert "fragmentation" not in " ".join(incident.advice)


def test_the_cache_and_other_processes_are_read_from_cudas_message(script, monkeypatch):
    def fail():
        raise torch.OutOfMemoryError(
            "CUDA out of memory. Tried to allocate 1.00 GiB. GPU 0 has a total capacity of 16.00 GiB of which 0.50 GiB "
            "is free. Process 17 has 9.00 GiB memory in use. Including non-PyTorch memory, this process has 6.50 GiB "
            "memory in use. Of the allocated memory 2.00 GiB is allocated by PyTorch, and 4.00 GiB is reserved by "
            "PyTorch but unallocated."
        )

    monkeypatch.setattr(breakdown, "read_capacity", lambda _: Capacity(16 * 2**30, 2**29))
    monkeypatch.setattr(breakdown, "read_counters", lambda each: read_counters(each)._replace(reserved=6 * 2**30))
    incident = script.fail(fail)
    names = ("other processes", "the allocator's cache", "the driver's context")
    assert [script.held[each] for each in names] == [9216, 4096, 512]
    assert kinds(incident)[:2] == ["other process", "empty_cache"]
    assert "15.5 GiB of 16.0 GiB in use" in incident.summary
