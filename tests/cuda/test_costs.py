"""What protection adds on the device, counted: syncs, launches, contexts, pinned memory and the peak of its memory."""

import gc
import itertools
import json

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

from relight.state.checkpoint_reader import CheckpointReader
from relight.state.serialize.objects import load_state
from relight.state.snapshot import slot_writer
from support import cuda_host, devices
from support.cuda_host import Counter
from support.protected import assert_same, state_of

MIB = 1 << 20


def language_model(width=16, layers=2):
    return nn.Sequential(
        nn.Embedding(64, width), *(nn.Linear(width, width) for _ in range(layers)), nn.Linear(width, 64)
    )


class Training:
    def __init__(self, model, *, scaled=False, **options):
        self.model, self.scaler = model.cuda(), torch.amp.GradScaler(enabled=scaled, init_scale=1)
        self.optimizer = torch.optim.AdamW(model.parameters(), **options)
        self.batches = iter(DataLoader(torch.arange(4096, device="cuda").view(-1, 8) % 64, None))

    def run(self, steps):
        for ids in itertools.islice(self.batches, steps):
            self.scaler.scale(nn.functional.cross_entropy(self.model(ids), ids)).backward()
            self.scaler.step(self.optimizer)
            self.scaler.update()
            self.optimizer.zero_grad()


def counted_in_a_step(**options):
    training = Training(**options)
    training.run(7)  # The weights are looked at in the first updates.
    launches = cuda_host.count(Counter.LAUNCHES)
    syncs = devices.count_syncs(lambda: training.run(2))
    return syncs / 2, (cuda_host.count(Counter.LAUNCHES) - launches) / 2


@pytest.mark.stand_in
@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}, {"fused": True, "scaled": True}], ids=str)
def test_a_step_takes_at_most_one_more_sync_and_a_few_launches_however_deep_the_model(options, protect):
    plain = [counted_in_a_step(model=language_model(layers=layers), **options) for layers in (1, 8)]
    protect(snapshot_every=1000)
    protected = [counted_in_a_step(model=language_model(layers=layers), **options) for layers in (1, 8)]
    shallow, deep = [(ours[0] - theirs[0], ours[1] - theirs[1]) for ours, theirs in zip(protected, plain, strict=True)]
    print("added syncs and launches:", deep)
    assert shallow == deep
    assert deep[0] == ("fused" not in options)
    assert deep[1] <= 30


@pytest.mark.stand_in
def test_a_snapshot_takes_no_sync_and_no_launch(protect):
    counts = []
    for every in (1000, 1):
        gc.collect()  # Beside an earlier optimizer, the gate would wait.
        protect(snapshot_every=every)
        counts.append(counted_in_a_step(model=language_model(), fused=True))
    assert counts[0] == counts[1]


def peak_of(work):
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return torch.cuda.max_memory_allocated() - before


def mostly_state():
    """Its weights and their state fill the card, and one of them is not contiguous."""
    model = language_model(width=1024, layers=2)
    model[1].weight.data = model[1].weight.data.t()
    return Training(model, fused=True)


@pytest.mark.parametrize("snapshot_every", [1000, 1], ids=["training", "snapshots"])
def test_the_peak_rises_by_two_percent_at_most(snapshot_every, protect):
    def train():
        training = mostly_state()
        training.optimizer.zero_grad = lambda: None  # The gradients stay, so a snapshot has none of their room.
        training.run(3)

    train()  # cuBLAS takes its workspaces.
    plain, protected = peak_of(train), protect(snapshot_every=snapshot_every)
    ratio = peak_of(train) / plain
    print("peak:", ratio)
    assert ratio <= 1.02
    protected.snapshotter.wait()
    assert protected.training.checkpointer.snapshot_step() == (2 if snapshot_every == 1 else 0)


def test_a_weight_that_is_copied_in_pieces_is_whole(protect):
    protected, training = protect(snapshot_every=1), mostly_state()
    training.run(1)
    expected = state_of(training.model)
    training.run(1)
    protected.snapshotter.wait()
    with protected.memory.newest() as slot:
        assert_same(CheckpointReader.of_slot(slot).state("model"), expected)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["Run", "restore"])
def test_a_resume_needs_no_more_memory_than_the_training(how, project, write):
    script = write("""
        import relight
        model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))).cuda()
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        batches, resumes = DataLoader(torch.ones(8, 1024), 2), os.path.exists("failed")
        if sys.argv[1] == "Run":
            batches = relight.Run(model=model, optimizer=optimizer, dir="run").batches(batches)
        for step, batch in enumerate(batches):
            model(batch.cuda()).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step == 1 and resumes and sys.argv[1] == "restore":
                assert relight.restore(model=model, optimizer=optimizer) == 3
            if step == 2 and once("failed"):
                print(torch.cuda.max_memory_allocated())
                raise KeyError
        print(torch.cuda.max_memory_allocated())
    """)
    trained, resumed = (project.relight("run", "--snapshot-every", "1", script, how) for _ in range(2))
    assert (resumed.returncode, "from step" in resumed.stderr) == (0, True), resumed.stderr
    print("peak:", int(resumed.stdout) / int(trained.stdout))
    assert int(resumed.stdout) <= 1.02 * int(trained.stdout)


def test_loading_leaves_a_learning_rate_that_the_script_computes_from_alone():
    base, weights = torch.tensor(0.5, device="cuda"), [torch.ones(1, device="cuda", requires_grad=True) for _ in "ab"]
    optimizer = torch.optim.Adam([{"params": [weight]} for weight in weights], base, fused=True)
    state = optimizer.state_dict()
    for group, rate in zip(state["param_groups"], (0.25, 0.125), strict=True):
        group["lr"] = torch.tensor(rate)
    load_state(optimizer, state)
    assert [(group["lr"].item(), group["lr"].is_cuda) for group in optimizer.param_groups] == [
        (0.25, True),
        (0.125, True),
    ]
    assert base.item() == 0.5


def test_a_host_that_has_no_room_to_try_the_limit_still_takes_snapshots(protect, monkeypatch, capfd):
    monkeypatch.setattr(slot_writer, "_MIN_SPARE_BYTES", 1 << 60)
    monkeypatch.setattr(slot_writer, "_MAX_SPARE_BYTES", 1 << 60)
    monkeypatch.setattr(slot_writer, "free_host_memory", lambda: 1 << 62)
    protected = protect(snapshot_every=1)
    Training(language_model()).run(3)
    assert protected.training.checkpointer.snapshot_step() == 2
    assert "pinned memory is scarce" in capfd.readouterr().err


PINNING = """
    import json
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4))).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for x in DataLoader(torch.randn(8, 512), 2):
        model(x.cuda()).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    pinned = cuda_host.count(cuda_host.Counter.PINNED_BYTES)
    torch.empty(int(sys.argv[1]) << 20, dtype=torch.uint8, pin_memory=True)
    print(json.dumps({"pinned": pinned, "state": 3 * sum(weight.nbytes for weight in model.parameters())}), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.stand_in
@pytest.mark.parametrize(
    ("cap_mib", "wanted_mib", "slots_pinned"),
    [(1024, 256, 2), (0, 0, 0), (32, 32, 0), (274, 256, 0)],
    ids=["ample", "none", "just fits the slots", "runs out with the second slot"],
)
def test_pinned_memory_is_the_two_slots_or_is_left_to_the_script(cap_mib, wanted_mib, slots_pinned, project, write):
    cap = {"CUDA_HOST_PINNED_MIB": str(cap_mib)}
    result = project.relight("run", "--snapshot-every", "1", write(PINNING), wanted_mib, env=cap)
    assert "Traceback" not in result.stderr
    found = json.loads(result.stdout)
    assert found["pinned"] == pytest.approx(slots_pinned * found["state"], abs=MIB)
    assert result.stderr.count("pinned memory is scarce") == (not slots_pinned)
    assert project.report()["checkpoint"]["step"] == 4


@pytest.mark.slow
@pytest.mark.stand_in
@pytest.mark.parametrize("cap_mib", [1024, 1], ids=["pinned", "not pinned"])
@pytest.mark.parametrize(
    "ending", ["pass", "model(ids + 9).sum().backward(); optimizer.step()", "torch.empty(1 << 40, device=ids.device)"]
)
def test_a_script_on_the_second_gpu_gets_no_context_on_the_first(ending, cap_mib, project, write):
    script = write(f"""
        import atexit, relight
        model = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4), nn.Dropout()).to("cuda:1")
        optimizer = torch.optim.Adam(model.parameters())
        atexit.register(lambda: print(cuda_host.contexts()))
        run = relight.Run(model=model, optimizer=optimizer)
        for _ in run.epochs(2):
            for ids in run.batches(DataLoader(torch.arange(8), 2)):
                model(ids := ids.to("cuda:1")).sum().backward()
                optimizer.step()
                if run.step == 6:
                    {ending}
    """)
    settings = {"CUDA_HOST_GPUS": "2", "CUDA_HOST_PINNED_MIB": str(cap_mib)}
    result = project.relight("run", "--snapshot-every", "1", "--max-restarts", "0", script, env=settings)
    assert (result.stdout, result.returncode) == ("[1]\n", ending != "pass"), result.stderr


@pytest.mark.slow
@pytest.mark.stand_in
def test_a_script_on_the_cpu_starts_no_gpu(project, write):
    script = write("""
        import atexit
        atexit.register(lambda: print(cuda_host.contexts(), torch.cuda.is_initialized()))
        model = nn.Embedding(3, 2)
        optimizer = torch.optim.SGD(model.parameters())
        for ids in DataLoader(torch.arange(4), 1):
            model(ids).sum().backward()
            optimizer.step()
    """)
    result = project.relight("run", script)
    assert (result.stdout, "as of step 3" in result.stderr) == ("[] False\n", True), result.stderr
