"""CUDA graphs: those that `torch.compile` makes, and those that hold the optimizer's step."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from relight.state.checkpoint_reader import CheckpointReader
from support import devices
from support.protected import assert_same, state_of


@pytest.mark.slow
@pytest.mark.cold
def test_compiled_models_train_as_under_python(project, write):
    script = write("""
        for mode in ("default", "reduce-overhead"):
            torch.compiler.reset()
            # Inductor leaves embedding_bag to ATen, and so to the guard.
            model = nn.Sequential(nn.EmbeddingBag(10, 8), nn.Linear(8, 1)).cuda()
            optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, mode=mode)
            for ids in DataLoader(torch.arange(24).view(12, 2) % 10, 2):
                torch.compiler.cudagraph_mark_step_begin()
                loss = compiled(ids.cuda()).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                print(f"{loss.item():.4f}")
        from torch._inductor.cudagraph_trees import get_manager
        assert list(get_manager(0).get_roots())
    """)
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(project.path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    protected, plain = project.relight("run", script, env=cache), project.python(script, env=cache)
    assert (protected.returncode, protected.stdout) == (0, plain.stdout), protected.stderr
    assert "relight" not in protected.stderr
    assert project.report()["steps"] == 12


class Graphed:
    """A training whose optimizer steps in a graph, with the forward and the backward pass if `whole`."""

    def __init__(self, *, whole=True):
        torch.manual_seed(0)
        self.model, self.whole = nn.Linear(4, 4).cuda(), whole
        self.optimizer = torch.optim.Adam(self.model.parameters(), capturable=True)
        self.input, self.graph = torch.ones(4, device="cuda"), torch.cuda.CUDAGraph()
        self.backward()
        self.optimizer.step()
        with torch.cuda.graph(self.graph):
            if whole:
                self.backward()
            self.optimizer.step()

    def backward(self):
        self.optimizer.zero_grad(set_to_none=False)
        self.model(self.input).square().sum().backward()

    def step(self, batch):
        self.input.copy_(batch)
        if not self.whole:
            self.backward()
        self.graph.replay()


def newest_snapshot(protected):
    protected.snapshotter.wait()
    with protected.memory.newest() as slot:
        return CheckpointReader.of_slot(slot)


@pytest.mark.parametrize("with_loader", [True, False])
def test_each_replay_is_a_step_and_snapshots_go_on(with_loader, protect):
    protected, training, after = protect(snapshot_every=4), Graphed(), {}
    batches = torch.randn(9, 4)
    for batch in DataLoader(batches, None) if with_loader else batches:
        training.step(batch)
        after[protected.training.loop.step] = state_of(training.model)
    assert list(after) == list(range(2, 11))
    snapshot = newest_snapshot(protected)
    assert snapshot.step == 8
    assert_same(snapshot.state("model"), after[8])


def test_a_replay_waits_for_the_copy_of_a_snapshot(protect):
    protected, training = protect(snapshot_every=1), Graphed()
    batches = iter(DataLoader(torch.randn(9, 4).cuda(), None))
    for _ in range(7):
        training.step(next(batches))
    before = state_of(training.model)
    with torch.cuda.stream(protected.snapshotter._streams[training.input.device]):
        devices.hold_stream(0.3)
    training.step(next(batches))
    assert_same(newest_snapshot(protected).state("model"), before)


def test_replays_add_no_sync(protect):
    protect(snapshot_every=1000)
    training, batch = Graphed(), torch.ones(4, device="cuda")
    for _ in range(6):  # The weights are looked at in the first updates.
        training.step(batch)
    assert devices.count_syncs(lambda: [training.step(batch) for _ in range(5)]) == 0


def test_nan_from_a_graph_stops_the_run_at_the_next_snapshot(protect):
    protected, training = protect(snapshot_every=10), Graphed()
    batches = [torch.full((4,), math.nan if step == 15 else 1.0) for step in range(40)]
    with pytest.raises(BadBatchError, match="After an update in a CUDA graph, there is NaN") as caught:
        [(training.step(batch), torch.cuda.synchronize()) for batch in batches]
    assert protected.training.loop.step <= 22
    saved = protected.shutdown(caught.value).saved.checkpoint
    assert saved.step == 10
    assert load_file(saved.file("model"))["weight"].isfinite().all()


def test_gradients_that_are_computed_outside_the_graph_pass_the_gate(protect):
    def trained(values):
        training = Graphed(whole=False)
        for value in values:
            training.step(torch.full((4,), value))
        return state_of(training.model)

    expected, protected = trained([1.0, 2.0]), protect("skip")
    assert_same(trained([1.0, math.nan, 2.0]), expected)
    assert [(incident.cause, incident.action) for incident in protected.incidents] == [("non-finite", "skipped")]


@pytest.mark.slow
def test_a_killed_run_goes_on_in_a_graph_that_was_captured_before_its_loop(project, write):
    script = write("""
        import relight
        model, x = nn.Linear(4, 4).cuda(), torch.ones(2, 4).cuda()
        optimizer = torch.optim.Adam(model.parameters(), torch.tensor(0.1).cuda(), capturable=True)
        run, graph = relight.Run(model=model, optimizer=optimizer), torch.cuda.CUDAGraph()
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.cuda.graph(graph):
            model(x).square().sum().backward()
            optimizer.step()
        for batch in run.batches(DataLoader(torch.randn(60, 4), 2)):
            x.copy_(batch)
            graph.replay()
            optimizer.param_groups[0]["lr"].mul_(0.9)
            if run.step == 25 and sys.argv[1:] and once("killed"):
                os.kill(os.getpid(), signal.SIGKILL)
        print(run.step, model.weight.tolist())
    """)
    whole, killed = (project.relight("run", "--snapshot-every", "10", script, *more) for more in ([], ["kill"]))
    assert whole.stderr.count("the whole step runs in a CUDA graph") == 1
    assert "restarting from step 20" in killed.stderr
    assert (killed.returncode, killed.stdout) == (0, whole.stdout), killed.stderr


def test_graphed_callables_and_a_scaler_in_a_capture(protect):
    protected = protect()
    model, ids = nn.Sequential(nn.Embedding(5, 4), nn.Linear(4, 1)).cuda(), torch.arange(5, device="cuda")
    optimizer, scaler = torch.optim.Adam(model.parameters(), capturable=True, fused=True), torch.amp.GradScaler()

    def step(forward):
        scaler.scale(forward(ids).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    step(model)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(model)
    graph.replay()
    step(torch.cuda.make_graphed_callables(model, (ids,)))
    assert (protected.training.loop.step, protected.incidents) == (3, [])
    assert optimizer.state[model[1].bias]["step"].item() == 3
