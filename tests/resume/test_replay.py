"""`relight replay`: the op, the module, the line and the sample, from the CPU."""

import json

import pytest

from relight.replay.bisect import bisect_batch

SCRIPT = """
    import os, torch
    from torch import nn
    from torch.nn.utils.rnn import pad_sequence
    from torch.utils.data import DataLoader

    class Head(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            weights = hidden.masked_fill(torch.tensor([True, False, False], device=x.device), float("-inf")).softmax(1)
            return {expression} + weights

    torch.manual_seed(0)
    data = torch.rand(40, 3) + 1
    data[22] = {bad_sample}
    device = os.environ["DEVICE"]
    model = nn.ModuleDict(dict(head=Head(3, 3, bias=False))).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    {setup}
    for x in {batches}:
        optimizer.zero_grad()
        {before}
        model["head"](x.to(device)).mean().backward()
        optimizer.step()
        torch.save(model.state_dict(), "own.pt")
"""
DEFAULTS = {"bad_sample": "0", "setup": "", "batches": "DataLoader(data, 8)", "before": "", "expression": "hidden"}
ROOT = "hidden.square().sum(1, keepdim=True).sqrt()"


def replayed(project, device="cpu", options=(), edit=lambda source: source, **parts):
    project.write(SCRIPT.format(**{**DEFAULTS, **parts}))
    project.relight("run", *options, "train.py", device=device)
    project.write(edit((project.path / "train.py").read_text()))
    (project.path / "own.pt").write_text("the script's own file")
    result = project.relight("replay", "--json", device=device)
    assert result.returncode == 0, result.stderr
    assert (project.path / "own.pt").read_text() == "the script's own file"
    return json.loads(result.stdout)


def facts(incident):
    return [incident[name] for name in ("cause", "step", "phase", "op", "module", "samples", "samples_exact")]


@pytest.mark.slow
def test_a_nan_made_in_backward(device, project):
    incident = replayed(project, device, expression=ROOT)
    assert facts(incident) == ["non-finite", 2, "backward", "sqrt", "head", [22], True]
    assert (incident["file"], incident["line"]) == ("train.py", project.line_of("sqrt"))


@pytest.mark.slow
def test_a_script_with_cuda_written_into_it_and_a_compiled_model(project):
    def for_a_gpu(source):
        source = source.replace(
            'os.environ["DEVICE"]', '"cuda:0"; assert torch.ones(1).cuda(); torch.cuda.synchronize()'
        )
        return source.replace("x.to(device)", "x.pin_memory().cuda(non_blocking=True) + torch.zeros(1, device='cuda')")

    setup = 'model["head"] = torch.compile(model["head"], backend="aot_eager")'
    incident = replayed(project, edit=for_a_gpu, expression="hidden * x.log()", setup=setup)
    assert facts(incident) == ["non-finite", 2, "forward", "log", "head", [22], True]


@pytest.mark.slow
def test_a_nan_in_the_data(project):
    batches = "DataLoader(data, 8, shuffle=True, num_workers=1, multiprocessing_context='fork')"
    incident = replayed(project, bad_sample="torch.nan", batches=batches)
    assert (incident["samples"], incident["module"]) == ([22], "head")
    assert "was given NaN, which was in the data" in incident["summary"]


@pytest.mark.slow
def test_a_nan_made_by_the_optimizer(project):
    incident = replayed(project, setup="model.half(); data = data.half()", expression="hidden * 0 + 0 *")
    assert facts(incident)[:4] == ["non-finite", 0, "optimizer", "addcdiv_"]
    assert incident["line"] == project.line_of("optimizer.step()")


@pytest.mark.slow
def test_the_sample_behind_a_position_is_found_by_halving(project):
    batches = "DataLoader([torch.ones(9 if n == 22 else 3) for n in range(40)], 8, collate_fn=pad_sequence)"
    before = "torch.ones(5)[torch.arange(len(x))]; x = x.T[:, :3]"
    incident = replayed(project, batches=batches, before=before)
    assert (facts(incident), incident["value"]) == (["index-out-of-range", 2, "forward", "index", None, [22], True], 8)


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{"batches": "data.split(8)"}, {"options": ["--on-bad-batch", "skip"]}], ids=str)
def test_without_a_recorded_batch_the_script_trains_up_to_the_step(parts, project):
    assert facts(replayed(project, expression=ROOT, **parts))[:5] == ["non-finite", 2, "backward", "sqrt", "head"]


@pytest.mark.slow
def test_a_fault_that_does_not_come_back(project):
    before = "if not x.all() and os.environ.get('CUDA_VISIBLE_DEVICES') != '': os.abort()"
    incident = replayed(project, before=before)
    assert (incident["summary"], incident["certain"]) == ("The fault did not come back on the CPU.", False)
    assert "CUDA_LAUNCH_BLOCKING=1 relight run train.py" in incident["advice"][0]
    assert "environment variables" in incident["advice"][1]


@pytest.mark.slow
def test_an_assert_that_the_guard_cannot_see_is_replayed_by_itself(accelerator, project):
    setup = "import relight; run = relight.Run(model=model, optimizer=optimizer)"
    # Like a compiled kernel, this does not pass the guard's dispatch key when it runs on the device.
    look_up = "table, ids = torch.ones(3, device=device), (7 * (x == 0)).to(device)"
    keys = f"torch._C.DispatchKeySet(torch._C.DispatchKey.{'CUDA' if accelerator == 'cuda' else 'PrivateUse1'})"
    before = f"{look_up}; table.take(ids) if ids.is_cpu else torch.ops.aten.take.default.redispatch({keys}, table, ids)"
    project.write(
        SCRIPT.format(**{**DEFAULTS, "setup": setup, "before": before, "batches": "run.batches(DataLoader(data, 8))"})
    )
    result = project.relight("run", "train.py", device=accelerator)
    assert (result.returncode != 0, "replaying step 2 on the CPU" in result.stderr) == (True, True), result.stderr
    first, last = project.report()["incidents"]
    assert (first["cause"], first["action"]) == ("device-assert", "restarted")
    assert (facts(last), last["action"]) == (["index-out-of-range", 2, "forward", "take", None, [22], True], "stopped")


def test_what_cannot_be_replayed(project):
    project.relight("run", project.write("pass"))
    assert "has no incident to replay" in project.relight("replay").stderr
    project.relight("run", project.write("1 / 0"))
    result = project.relight("replay")
    assert (result.returncode, "ZeroDivisionError" in result.stderr) == (1, True)
    (project.path / "train.py").unlink()
    result = project.relight("replay")
    assert (result.returncode, "train.py is no longer in" in result.stderr) == (2, True)


@pytest.mark.parametrize("guilty", [[0], [12], [3, 9]])
def test_halving_finds_every_guilty_row(guilty):
    assert bisect_batch(13, lambda rows: len(rows) == 13 and any(row in guilty for row in rows)) == guilty


def test_halving_blames_no_row_if_it_takes_two_or_all_fail():
    assert bisect_batch(8, lambda rows: {1, 6} <= set(rows)) is None
    assert bisect_batch(8, lambda rows: True) is None
    assert bisect_batch(1000, lambda rows: True) is None


@pytest.mark.slow
def test_a_replay_leaves_existing_files_alone(project):
    for name in ("opened", "replaced", "removed", "folder/file"):
        project.write("precious", f"kept/{name}")
    before = (
        "os.environ.get('CUDA_VISIBLE_DEVICES') == '' and [open('kept/opened', 'wb').close(), torch.save(0, 'new'),"
        " os.replace('new', 'kept/replaced'), os.remove('kept/removed'), shutil.rmtree('kept/folder')]"
    )
    incident = replayed(project, expression=ROOT, setup="import shutil", batches="data.split(8)", before=before)
    assert incident["op"] == "sqrt"
    assert [path.read_text() for path in (project.path / "kept").rglob("*") if path.is_file()] == ["precious"] * 4


@pytest.mark.slow
def test_a_fault_that_depends_on_the_turn_of_the_loop(project):
    before = "x = x + 1 if optimizer.state and next(turns) < 1 else x if optimizer.state else x + 1"
    incident = replayed(project, expression=ROOT, setup="turns = iter(range(99))", before=before)
    assert facts(incident)[:4] == ["non-finite", 2, "backward", "sqrt"]
