"""CUDA graphs: those that `torch.compile` makes, and those that hold the optimizer's step."""

import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from relight.loop.tracker import StepPhase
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
        optimizer = torch.optim.Adam(model.parameters(), foreach=False)
        step = torch.compile(lambda: optimizer.step(), mode="reduce-overhead")
        for _ in range(4):
            torch.compiler.cudagraph_mark_step_begin()
            model(ids.cuda()).sum().backward()
            step()
        print(f"{model[1].bias.item():.4f}")
        from torch._inductor.cudagraph_trees import get_manager
        assert list(get_manager(0).get_roots())
    """)
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(project.path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    protected, plain = project.relight("run", script, env=cache), project.python(script, env=cache)
    assert (protected.returncode, protected.stdout) == (0, plain.stdout), protected.stderr
    assert "relight" not in protected.stderr
    assert project.report()["steps"] == 16


@pytest.mark.slow
@pytest.mark.cold
def test_the_guard_answers_from_inside_a_compiled_cuda_graph(project, write):
    script = write("""
        from torch._inductor import config, cudagraph_trees
        config.use_post_grad_passes = True  # The stand-in turns them off.
        model = nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 1)).cuda()
        optimizer, compiled = torch.optim.SGD(model.parameters(), 0.1), torch.compile(model, mode="reduce-overhead")
        for ids in DataLoader(torch.tensor([*range(10), 3, 12, 4, 5]), 2):
            torch.compiler.cudagraph_mark_step_begin()
            compiled(ids.cuda()).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        assert list(cudagraph_trees.get_manager(0).get_roots())
    """)
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(project.path / "cache"), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    result = project.relight("run", "--on-bad-batch=skip", script, env=cache)
    assert result.returncode == 0, result.stderr
    found = [[each[name] for name in ("step", "op", "value", "samples")] for each in project.report()["incidents"]]
    assert found == [[5, "embedding", 12, [11]]]


class Graphed:
    """A training whose passes and whose update are each run directly or in the graph of that name."""

    def __init__(self, passes="one", update="one", *, scaled=False, repairs=False):
        torch.manual_seed(0)
        self.model, self.input = nn.Linear(4, 4).cuda(), torch.ones(4, device="cuda")
        self.optimizer = torch.optim.Adam(self.model.parameters(), capturable=True, fused=True)
        self.scaler, self.repairs = torch.amp.GradScaler(enabled=scaled), repairs
        self.backward()
        self.update()
        self.parts = [self.backward, self.update]
        for name in dict.fromkeys(filter(None, [passes, update])):
            places = [place for place, given in enumerate([passes, update]) if given == name]
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                [self.parts[place]() for place in places]
            self.parts[places[0] : places[-1] + 1] = [graph.replay]

    def backward(self):
        self.scaler.scale(self.model(self.input).square().sum()).backward()

    def update(self):
        for weight in self.model.parameters() if self.repairs else ():
            weight.grad.nan_to_num_(0, 0, 0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad(set_to_none=False)

    def step(self, batch):
        self.input.copy_(batch)
        for part in self.parts:
            part()


def trained_on(values, *graphs, **options):
    training = Graphed(*graphs, **options)
    for value in values:
        training.step(torch.full((4,), value))
    return state_of(training.model)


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


@pytest.mark.parametrize("graphs", [(None, "update"), ("passes", "update"), ("passes", None)], ids=str)
def test_gradients_that_are_ready_before_the_update_pass_the_gate(graphs, protect, capfd):
    expected, protected = trained_on([1.0, 2.0, 3.0], *graphs), protect("skip")
    assert_same(trained_on([1.0, math.nan, 2.0, 3.0], *graphs), expected)
    assert [(incident.cause, incident.action) for incident in protected.incidents] == [("non-finite", "skipped")]
    assert "not checked" not in capfd.readouterr().err


@pytest.mark.parametrize("option", ["scaled", "repairs"])
def test_a_graph_that_copes_with_an_overflow_is_left_to(option, protect):
    values, options = [1.0, math.inf, 2.0], {option: True}
    expected, protected = trained_on(values, None, "update", **options), protect()
    assert_same(trained_on(values, None, "update", **options), expected)
    assert protected.incidents == []


def test_no_snapshot_falls_between_the_replays_of_an_accumulation(protect):
    protected, training = protect(snapshot_every=1), Graphed("passes", "update")
    passes, update = training.parts
    passes()
    update()
    passes()
    for _ in DataLoader([0, 1]):
        assert protected.training.loop.phase is StepPhase.GRADS_PENDING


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
    assert whole.stderr.count("a CUDA graph holds the backward pass and the update") == 1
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
