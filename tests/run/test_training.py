"""Whole scripts under the command: the diagnosis, the rescue, and a healthy run left alone."""

import os
import random
import signal
import time

import pytest
import torch
from safetensors.torch import load_file

from support.commands import CHECKOUT, RELIGHT, frames_in_relight
from support.frameworks import PRELOADED
from support.protected import assert_same

pytestmark = pytest.mark.slow

SCRIPT = """
    import os, sys
    import torch
    from torch import nn
    from torch.utils.data import DataLoader, TensorDataset
    {preamble}

    def main(steps=int(os.environ.get("STEPS", 10**9))):
        device = os.environ["DEVICE"]
        torch.manual_seed(0)
        ids, labels = torch.randint(100, (96, 5)), torch.randint(4, (96,))
        if "bad" in sys.argv:
            ids[70, 2] = 104
        net = nn.Sequential(nn.Embedding(100, 8), nn.Flatten(), nn.BatchNorm1d(40), nn.Dropout(), nn.Linear(40, 4))
        adam = torch.optim.Adam(net.to(device).parameters())
        try:
            loader = DataLoader(TensorDataset(ids, labels), 8, num_workers=1, multiprocessing_context="fork")
            for step, (x, y) in enumerate(loader):
                if step == steps:
                    break
                {in_loop}
                nn.functional.cross_entropy(net(x.to(device)), y.to(device)).backward()
                adam.step()
                adam.zero_grad()
        finally:
            print("device says", torch.ones(2, device=device).sum().item())
        torch.save({{"weights": net.cpu().state_dict(), "random": torch.get_rng_state()}}, "end.pt")

    {call}
"""


def script(project, preamble="", in_loop="pass", call="main()"):
    return project.write(SCRIPT.format(preamble=preamble, in_loop=in_loop, call=call))


def plain_end(project, steps, device="cpu"):
    result = project.python("train.py", device=device, env={"STEPS": str(steps)})
    assert result.returncode == 0, result.stderr
    return torch.load(project.path / "end.pt")


def test_a_bad_index_is_named_and_the_weights_are_rescued(device, project):
    result = project.relight("run", script(project), "bad", device=device)
    assert (result.returncode, result.stdout) == (1, "device says 2.0\n")
    line = project.line_of("cross_entropy")
    assert result.stderr.partition("\nrelight: ")[2].splitlines()[:6] == [
        "index out of range at step 8",
        "  module 0, an Embedding(100, 8), got index 104; it takes 0 to 99.",
        f"  train.py:{line}   nn.functional.cross_entropy(net(x.to(device)), y.to(device)).backward()",
        "  It comes from sample 70 of the dataset.",
        "",
        "Saved: weights and optimizer as of step 8, in relight-runs/train-1/checkpoints/8",
    ]
    assert "relight run --on-bad-batch skip train.py" in result.stderr
    assert frames_in_relight(result.stderr) == []
    report = project.report()
    assert (report["format"], report["status"], report["steps"], report["restarts"]) == (1, "failed", 8, 0)
    (incident,) = report["incidents"]
    expected = {
        "cause": "index-out-of-range",
        "certain": True,
        "action": "stopped",
        "step": 8,
        "phase": "forward",
        "op": "embedding",
        "module": "0",
        "file": "train.py",
        "line": line,
        "value": 104,
        "size": 100,
        "samples": [70],
        "samples_exact": True,
        "rank": 0,
        "ranks": None,
        "holder": None,
    }
    assert {name: incident[name] for name in expected} == expected
    assert report["checkpoint"]["step"] == 8
    assert_same(load_file(report["checkpoint"]["weights"]), dict(plain_end(project, 8, device)["weights"]))
    assert "sample 70" in project.relight("report").stdout


def test_without_relight_the_same_index_poisons_the_device(accelerator, project):
    result = project.python(script(project), "bad", device=accelerator)
    assert "device-side assert triggered" in result.stderr
    assert "device says" not in result.stdout


def test_skip_finishes(device, project):
    result = project.relight("run", "--on-bad-batch", "skip", script(project), "bad", device=device)
    assert (result.returncode, "1 of 12 steps skipped" in result.stderr) == (0, True)
    report = project.report()
    assert (report["status"], report["steps"], report["checkpoint"]) == ("finished", 12, None)
    assert [(each["action"], each["samples"]) for each in report["incidents"]] == [("skipped", [70])]


def test_a_healthy_script_is_left_alone(device, project):
    result = project.relight("run", script(project), device=device)
    assert (result.returncode, result.stdout, result.stderr) == (0, "device says 2.0\n", "")
    assert_same(torch.load(project.path / "end.pt"), plain_end(project, 12, device))
    assert sum(path.stat().st_size for path in (project.path / "relight-runs").rglob("*") if path.is_file()) < 4096


FAILING = "assert step < 5 or steps == 5, 'out of patience'"


@pytest.mark.parametrize(
    ("runner", "preamble", "call", "code"),
    [
        ("relight", "import gc", "gc.callbacks.append(lambda *_: gc.freeze()); main()", 1),
        ("relight", "", "try: main()\n    except Exception: sys.exit(3)", 3),
        ("relight", "import threading", "threading.Thread(target=main).start()", 0),
        ("relight", "import relight; relight.protect()", "main()", 1),
        ("python", "import relight; relight.protect()", "main()", 1),
        ("python", "import relight; relight.protect(); sys.excepthook = sys.__excepthook__", "main()", 1),
    ],
    ids=["frozen heap", "caught and exited", "in a thread", "protected twice", "protect", "hook replaced"],
)
def test_any_exception_is_rescued(runner, preamble, call, code, project):
    script(project, preamble, FAILING, call)
    result = project.relight("run", "train.py") if runner == "relight" else project.python("train.py")
    assert (result.returncode, result.stderr.count("Saved: weights and optimizer as of step 5")) == (code, 1)
    report = project.report()
    assert (report["status"], report["dir"]) == ("failed", "relight-runs/train-1")
    (incident,) = report["incidents"]
    assert (incident["cause"], incident["summary"]) == ("exception", "AssertionError: out of patience")
    assert incident["line"] == project.line_of("out of patience")
    assert len(load_file(report["checkpoint"]["weights"])) == 8


@pytest.mark.parametrize("seed", range(3))
def test_ctrl_c_never_leaves_half_an_update(seed, project):
    project.write("""
        import torch
        model = torch.nn.ParameterList(torch.zeros(1) for _ in range(300))
        optimizer = torch.optim.SGD(model.parameters(), lr=1, foreach=False)
        for parameter in model:
            parameter.grad = -torch.ones(1)
        optimizer.step()
        print(flush=True)
        while True:
            optimizer.step()
    """)
    process = project.start([*RELIGHT, "run", "train.py"])
    process.stdout.readline()
    time.sleep(random.Random(seed).uniform(0.05, 0.2))
    os.killpg(process.pid, signal.SIGINT)
    result = project.finish(process)
    assert (result.returncode, "relight: interrupted at step" in result.stderr) == (-signal.SIGINT, True)
    report = project.report()
    assert (report["status"], report["incidents"]) == ("interrupted", [])
    assert {each.item() for each in load_file(report["checkpoint"]["weights"]).values()} == {report["steps"]}


def test_an_offence_that_no_update_follows_fails_the_run(accelerator, project):
    project.write("""
        import os, torch
        model = torch.nn.Embedding(3, 2).to(os.environ["DEVICE"])
        optimizer = torch.optim.SGD(model.parameters())
        log = open("log.txt", "w")
        log.write("unflushed")
        model(torch.tensor([3], device=os.environ["DEVICE"]))
    """)
    result = project.relight("run", "train.py", device=accelerator)
    assert (result.returncode, "the model, an Embedding(3, 2), got index 3" in result.stderr) == (1, True)
    assert (project.report()["status"], (project.path / "log.txt").read_text()) == ("failed", "unflushed")


def test_a_script_without_an_optimizer(device, project):
    project.write("""
        import os, torch
        table = torch.nn.Embedding(3, 2).to(os.environ["DEVICE"])
        table(torch.tensor([3], device=os.environ["DEVICE"]))
        print("not reached")
    """)
    result = project.relight("run", "train.py", device=device)
    assert (result.returncode, result.stdout, "--on-bad-batch" in result.stderr) == (1, "", False)
    report = project.report()
    assert [(each["value"], each["line"], each["samples"]) for each in report["incidents"]] == [(3, 3, None)]
    assert list(load_file(report["checkpoint"]["weights"])) == ["weight"]


def test_a_workers_death_does_not_break_into_the_report_of_an_error(project):
    preamble = """
    import multiprocessing, signal
    held = iter(DataLoader(range(9), num_workers=1, multiprocessing_context="fork"))
    def hook(kind, error, trace):
        (worker,) = multiprocessing.active_children()
        worker.kill()
        os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
        signal.raise_signal(signal.SIGCHLD)
        print("the hook has ended")
    sys.excepthook = hook"""
    result = project.relight("run", script(project, preamble, "step == 5 and 1 / 0"))
    assert (result.returncode, result.stdout) == (1, "device says 2.0\nthe hook has ended\n"), result.stderr
    assert project.report()["checkpoint"]["step"] == 5


def test_a_refused_checkpoint_is_quoted_without_colours_and_blames_no_batch(project):
    load = "step == 5 and (torch.save(os.stat('.'), 'odd.pt'), torch.load('odd.pt'))"
    assert project.relight("run", script(project, in_loop=load)).returncode == 1
    (incident,) = project.report()["incidents"]
    assert (incident["cause"], incident["samples"]) == ("weights-only-load", None)
    assert "Weights only load failed" in incident["summary"]
    assert incident["summary"].isprintable()


def test_a_full_disk_is_said_and_leaves_no_half_checkpoint(project):
    preamble = "import resource; both = os.getpid(), os.getppid()"
    fill_disk = "step == 5 and [resource.prlimit(pid, resource.RLIMIT_FSIZE, (3000, 3000)) for pid in both]"
    result = project.relight("run", script(project, preamble, f"{fill_disk}; {FAILING}"))
    assert result.returncode == 1
    assert "Not saved: the weights could not be written: File too large." in result.stderr
    assert project.report()["checkpoint"] is None
    assert list((project.path / "relight-runs/train-1/checkpoints").iterdir()) == []


RANKS = """
    import sys, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed.fsdp import fully_shard
    rank, sharded = int(sys.argv[1]), sys.argv[3] == "FSDP2"
    dist.init_process_group("gloo", "file://" + sys.argv[2], rank=rank, world_size=2)
    model = nn.Embedding.from_pretrained(torch.zeros(10, 2), freeze=False)
    if sharded:
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    parallel = model if sharded else nn.parallel.DistributedDataParallel(model)
    for step in range(4):
        optimizer.zero_grad()
        parallel(torch.tensor([77 if (rank, step, sharded) == (1, 2, False) else step])).sum().backward()
        if (rank, step, sharded) == (1, 2, True):
            model.weight.grad.to_local()[0] = torch.nan  # In one shard only, and not the one with the step's row.
        optimizer.step()
    print((model.weight.full_tensor() if sharded else model.weight)[:, 0].neg().int().tolist())
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(("kind", "cause"), [("DDP", "index-out-of-range"), ("FSDP2", "non-finite")])
def test_ranks_skip_together(kind, cause, project):
    command = [*RELIGHT, "run", "--on-bad-batch", "skip", "--dir"]
    arguments = [[f"rank{rank}", project.write(RANKS), rank, project.path / "store", kind] for rank in range(2)]
    ranks = [project.start([*command, *each], env={"GLOO_SOCKET_IFNAME": "lo"}) for each in arguments]
    for rank, process in enumerate(ranks):
        result = project.finish(process)
        assert result.stdout.endswith("[1, 1, 0, 1, 0, 0, 0, 0, 0, 0]\n"), result.stderr
        found = [(each["cause"], each["step"], each["rank"]) for each in project.report(f"rank{rank}")["incidents"]]
        assert found == [(cause, 2, 1)]


LATE_GLOO_THREAD = """
    import hashlib, sys, threading, torch, torch.distributed as dist
    rank, store, has_begun = int(sys.argv[1]), dist.FileStore(sys.argv[2], 2), threading.Event()
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))

    def linger(_):
        has_begun.set()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 300_000)  # It runs without the GIL, and then needs it.
        print("gloo is done")

    if rank:
        store.wait(["attached"])
        dist.all_reduce(torch.ones(1))
    else:
        dist.all_reduce(torch.ones(1), async_op=True).get_future().then(linger)
        store.set("attached", "")
        has_begun.wait()
    if sys.argv[3] == "destroy":
        dist.destroy_process_group()
        del model  # DDP was the last to hold the group.
"""


@pytest.mark.parametrize("ending", ["exit", "destroy"])
def test_a_rank_ends_well_although_a_thread_of_gloo_is_late(ending, project):
    script, store = project.write(LATE_GLOO_THREAD), project.path / "store"
    commands = [[*RELIGHT, "run", "--dir", f"rank{rank}", script, rank, store, ending] for rank in range(2)]
    ranks = [project.start(command, env={"GLOO_SOCKET_IFNAME": "lo"}) for command in commands]
    first, second = map(project.finish, ranks)
    assert (first.returncode, second.returncode, first.stdout) == (0, 0, "gloo is done\n"), first.stderr


@pytest.mark.cold
def test_the_demo(project):
    result = project.relight("demo", env={"TMPDIR": str(project.path)})
    assert result.returncode == 0, result.stderr
    assert "pos_emb, an Embedding(55, 32), got index 60" in result.stdout
    new, rescued = (float(line.split()[-1]) for line in result.stdout.splitlines() if line.startswith("loss with"))
    assert rescued < new / 10
    undisturbed, killed = (line for line in result.stdout.splitlines() if "SHA-256" in line)
    assert (killed, "relight: resuming from step" in result.stderr) == (undisturbed, True)


@pytest.mark.preload(*PRELOADED)
def test_the_gpt2_example(project):
    from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config

    # The real tokenizer and the real text, with a small model of the same architecture.
    AutoTokenizer.from_pretrained("distilbert/distilgpt2").save_pretrained(project.path / "small")
    model = AutoModelForCausalLM.from_config(GPT2Config(n_embd=8, n_layer=1, n_head=1))
    model.save_pretrained(project.path / "small")
    arguments = [CHECKOUT / "examples/finetune_gpt2.py", "--model", "small"]
    assert project.relight("run", *arguments).returncode == 1
    report = project.report()
    (incident,) = report["incidents"]
    assert (incident["module"], incident["value"], incident["samples_exact"]) == ("transformer.wte", 50257, True)
    model.load_state_dict(load_file(report["checkpoint"]["weights"]), strict=True)
    assert project.relight("run", "--on-bad-batch", "skip", *arguments).stdout.endswith("finished\n")
