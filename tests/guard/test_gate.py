"""The gate, and each trap around it. A skipped run must equal a plain run that never saw the bad batch."""

import contextlib
import copy
import gc
import math
import threading
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from relight.guard.errors import BadBatchError
from support.devices import count_syncs
from support.protected import assert_same, state_of

FAULTS = {"index": "index-out-of-range", "label": "label-out-of-range", "nan": "non-finite"}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(10, 4), nn.BatchNorm1d(4), nn.Linear(4, 3)

    def forward(self, ids, x):
        return self.head(self.norm(self.table(ids) + x))


def new_model(device):
    torch.manual_seed(0)
    return Net().to(device)


def batches(device, count=6, bad=(), fault="index"):
    generator = torch.Generator().manual_seed(1)
    made = []
    for number in range(count):
        ids, x = torch.randperm(10, generator=generator)[:4], torch.randn(4, 4, generator=generator)
        labels = torch.randint(3, (4,), generator=generator)
        if number in bad:
            {"index": ids, "label": labels, "nan": x}[fault][1] = math.nan if fault == "nan" else 77
        made.append((ids.to(device), x.to(device), labels.to(device)))
    return made


def without(data, *numbers):
    return [batch for number, batch in enumerate(data) if number not in numbers]


def loader(data):
    return DataLoader(data, batch_size=None)


def loss_of(model, batch):
    return F.cross_entropy(model(*batch[:2]), batch[2])


def plain(model, data, **options):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, **options)
    for batch in data:
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()


def fused(model, data):
    plain(model, data, fused=True)


def with_closure(model, data, kind=torch.optim.Adam, **options):
    optimizer = kind(model.parameters(), lr=0.1, **options)
    for batch in data:

        def closure(batch=batch):
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            loss.backward()
            return loss

        optimizer.step(closure=closure)


def lbfgs(model, data):
    with_closure(model, data, torch.optim.LBFGS, max_iter=3)


def two_optimizers(model, data):
    first = torch.optim.SGD(model.head.parameters(), lr=0.1, momentum=0.9)
    second = torch.optim.Adam([*model.table.parameters(), *model.norm.parameters()], lr=0.1)
    for batch in data:
        model.zero_grad()
        loss_of(model, batch).backward()
        first.step()
        second.step()


def two_backward_passes(model, data):
    optimizers = [torch.optim.SGD(part.parameters(), lr=0.1) for part in (model.head, model.table)]
    for batch in data:
        for optimizer in optimizers:
            model.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()


class Subclassed(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def nested_steps(model, data):
    torch.optim.Adam([torch.zeros(1, requires_grad=True)])  # Now the parent's step has hooks of its own.
    with_closure(model, data, Subclassed)


def checkpointed(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids, x, labels in data:
        optimizer.zero_grad()
        F.cross_entropy(checkpoint(model, ids, x.clone().requires_grad_(), use_reentrant=True), labels).backward()
        optimizer.step()


def gradients_by_hand(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in data:
        gradients = torch.autograd.grad(loss_of(model, batch), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()


LOOPS = [
    plain,
    fused,
    with_closure,
    lbfgs,
    two_optimizers,
    two_backward_passes,
    nested_steps,
    checkpointed,
    gradients_by_hand,
]


def trained(loop, data, device):
    model = new_model(device)
    loop(model, data)
    return state_of(model)


@pytest.mark.parametrize("source", [list, loader])
@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("loop", LOOPS)
def test_skip_equals_a_run_without_the_batch(loop, fault, source, device, protect):
    data = batches(device, bad=[0, 3], fault=fault)
    expected = trained(loop, without(data, 0, 3), device)
    protected = protect("skip")
    assert_same(trained(loop, source(data), device), expected)
    found = [(each.cause, each.action, each.step) for each in protected.incidents]
    assert found == [(FAULTS[fault], "skipped", 0), (FAULTS[fault], "skipped", 3)]
    assert protected.steps == 6


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("loop", LOOPS)
def test_stop_leaves_the_state_of_the_step_before(loop, fault, device, protect):
    data = batches(device, bad=[3], fault=fault)
    expected = trained(loop, data[:3], device)
    protected, model = protect("stop"), new_model(device)
    incident = protected.incident_of(lambda: loop(model, loader(data)))
    assert (incident.cause, incident.action, incident.step) == (FAULTS[fault], "stopped", 3)
    assert_same(state_of(model), expected)


@pytest.mark.parametrize("policy", ["stop", "skip"])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_healthy_run_is_left_alone(loop, policy, device, protect, capfd):
    expected, random_state = trained(loop, loader(batches(device)), device), torch.get_rng_state()
    protected = protect(policy)
    assert_same(trained(loop, loader(batches(device)), device), expected)
    assert_same(torch.get_rng_state(), random_state)
    assert (protected.incidents, protected.steps, capfd.readouterr().err) == ([], 6, "")


def accumulating(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(data):
        loss_of(model, batch).backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()


def with_metrics(model, data):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for ids, x, labels in data:
        optimizer.zero_grad()
        scores = model(ids, x)
        with torch.no_grad():
            scores.gather(1, labels[:, None])
        F.cross_entropy(scores, labels).backward()
        optimizer.step()


def scaled(model, data, scale=2.0**16, **options):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, **options)
    scaler = torch.amp.GradScaler(model.head.weight.device.type, init_scale=scale)
    for batch in data:
        optimizer.zero_grad()
        scaler.scale(loss_of(model, batch) * (batch[3] if len(batch) > 3 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()


@pytest.mark.parametrize(
    ("loop", "steps"),
    [
        (plain, 6),
        (with_closure, 6),
        (two_optimizers, 6),
        (checkpointed, 6),
        (with_metrics, 6),
        (scaled, 6),
        (accumulating, 3),
        (lbfgs, 6),
    ],
)
@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_one_sync_a_step(loop, steps, policy, accelerator, protect):
    def syncs():
        model, data = new_model(accelerator), batches(accelerator)
        return count_syncs(lambda: loop(model, loader(data)))

    syncs()  # A GPU's libraries sync as they start up.
    before = syncs()
    protect(policy)
    assert syncs() - before == steps


@pytest.mark.parametrize("fault", FAULTS)
def test_a_skip_drops_the_whole_accumulation_window(fault, device, protect):
    data = batches(device, bad=[2], fault=fault)
    expected = trained(accumulating, without(data, 2, 3), device)
    protected = protect("skip")
    assert_same(trained(accumulating, loader(data), device), expected)
    assert [(each.step, each.samples) for each in protected.incidents] == [(1, [2])]


def test_schedulers_advance_over_a_skip(device, protect):
    protect("skip")
    model = new_model(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for batch in batches(device, 3, bad=[0]):
            loss_of(model, batch).backward()
            optimizer.step()
            scheduler.step()
    assert scheduler.get_last_lr() == [0.125]


def test_nan_in_the_second_optimizer_holds_back_the_first(device, protect):
    protected, model = protect("skip"), new_model(device)
    before = state_of(model)
    model.table.weight.register_hook(lambda gradient: gradient * math.nan)
    two_optimizers(model, batches(device, 1))
    assert_same(state_of(model), before)
    assert protected.incidents[0].summary == "The loss is finite, but the gradient of table.weight is not."


@pytest.mark.parametrize("options", [{}, {"fused": True}], ids=["unfused", "fused"])
def test_overflow_under_a_scaler_is_no_incident(options, device, protect):
    data = batches(device)
    data[2] += (1e38,)
    expected = trained(lambda *args: scaled(*args, **options), data, device)
    protected = protect("stop")
    assert_same(trained(lambda *args: scaled(*args, **options), loader(data), device), expected)
    assert protected.incidents == []


@pytest.mark.parametrize("source", [list, loader])
def test_an_offence_in_an_overflowing_step_does_not_drop_the_next(source, device, protect):
    data = batches(device, bad=[2])
    data[2] += (1e38,)
    expected = trained(scaled, without(data, 2), device)
    protected = protect("skip")
    assert_same(trained(scaled, source(data), device), expected)
    assert [(each.action, each.step) for each in protected.incidents] == [("skipped", 2)]


def test_a_scaler_that_drops_every_update_is_pointed_out(device, protect):
    protected = protect("stop")
    trained(scaled, batches(device, 30, bad=range(30), fault="nan"), device)
    (incident,) = protected.incidents
    assert incident.action == "warned"
    assert "dropped 10 updates in a row" in incident.details[-1]


def test_huge_finite_gradients_pass(device, protect):
    protected = protect("stop")
    for dtype in (torch.float16, torch.float32):
        weight = torch.zeros(64, dtype=dtype, device=device, requires_grad=True)
        optimizer = torch.optim.SGD([weight], lr=0)
        weight.grad = torch.full_like(weight, torch.finfo(dtype).max)
        optimizer.step()
    assert (protected.incidents, protected.steps) == ([], 2)


def test_a_non_finite_loss_with_finite_gradients_is_a_warning(device, protect):
    data = batches(device)
    data[4][2][:] = -100
    expected = trained(plain, data, device)
    protected = protect("stop")
    assert_same(trained(plain, loader(data), device), expected)
    found = [(each.cause, each.action, each.step, each.samples) for each in protected.incidents]
    assert found == [("non-finite", "warned", 4, [4])]


@pytest.mark.parametrize("write", ["index_add_", "setitem", "out"])
@pytest.mark.parametrize("target", ["head.weight", "norm.running_mean"])
def test_a_write_to_the_state_is_checked_at_once(write, target, device, protect):
    protect("stop")
    model = new_model(device)
    optimizer = torch.optim.SGD(model.parameters())
    before, state = state_of(model), model.state_dict(keep_vars=True)[target].data
    index, source = torch.tensor([0, 9], device=device), torch.ones_like(state[:2])
    writes = {
        "index_add_": lambda: state.index_add_(0, index, source),
        "setitem": lambda: state[1:].__setitem__(index, 1.0),
        "out": lambda: torch.index_add(state, 0, index, source, out=state),
    }
    with pytest.raises((IndexError, RuntimeError)):
        writes[write]()
    assert_same(state_of(model), before)
    optimizer.step()


def test_max_norm_can_be_skipped_and_renorms_no_stand_in(device, protect):
    protected = protect("skip")
    table = nn.Embedding(5, 8, max_norm=0.1).to(device)
    optimizer, before = torch.optim.SGD(table.parameters()), state_of(table)
    table(torch.tensor([9], device=device)).sum().backward()
    optimizer.step()
    assert_same(state_of(table), before)
    assert [(each.action, each.value) for each in protected.incidents] == [("skipped", 9)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("policy", ["stop", "skip"])
def test_evaluation_is_checked_at_once(mode, policy, device, protect):
    protect(policy)
    model = new_model(device)
    optimizer = torch.optim.SGD(model.parameters())
    loss_of(model, batches(device)[0]).backward()
    optimizer.step()
    with mode(), pytest.raises(IndexError):
        loss_of(model, batches(device, bad=[0])[0])


@pytest.mark.parametrize("moment", ["next batch", "torch.save", "save_file", "exit"])
def test_an_offence_without_an_update_is_settled(moment, accelerator, protect, tmp_path):
    import safetensors.torch

    protected, model = protect("stop"), new_model(accelerator)
    optimizer, before = torch.optim.SGD(model.parameters()), state_of(model)
    data = iter(loader(batches(accelerator, bad=[0])))
    scores = model(*next(data)[:2])
    moments = {
        "next batch": lambda: next(data),
        "torch.save": lambda: torch.save(scores, tmp_path / "saved"),
        "save_file": lambda: safetensors.torch.save_file({"scores": scores}, tmp_path / "saved"),
        "exit": protected.training.finish,
    }
    with pytest.raises(BadBatchError, match=r"table, an Embedding\(10, 4\), got index 77"):
        moments[moment]()
    assert not (tmp_path / "saved").exists()
    assert_same(state_of(model), before)
    optimizer.step()


def test_under_skip_a_bad_validation_batch_costs_no_good_update(device, protect):
    def validating(model, data, validation=()):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in loader(data):
            optimizer.zero_grad()
            loss_of(model.train(), batch).backward()
            optimizer.step()
            for other in loader(validation):
                loss_of(model.eval(), other)  # without no_grad

    expected = trained(validating, batches(device, 2), device)
    protected, model = protect("skip"), new_model(device)
    validating(model, batches(device, 2), batches(device, 3, bad=[2]))
    assert_same(state_of(model), expected)
    assert [(each.action, each.samples) for each in protected.incidents] == [("warned", [2])] * 2


def test_an_offence_still_counts_when_backward_comes_batches_later(device, protect):
    protected, model = protect("skip"), new_model(device).eval()
    model.table.requires_grad_(False)  # So no guarded op runs in backward to see the index again.
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), state_of(model)
    sum(loss_of(model, batch) for batch in loader(batches(device, 3, bad=[0]))).backward()
    optimizer.step()
    assert_same(state_of(model), before)
    assert protected.incidents[-1].action == "skipped"


def test_gradients_that_the_script_threw_away_cost_no_later_update(device, protect):
    def careful(model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for batch in loader(data):
            loss_of(model, batch).backward()
            if batch[0].max() < 10:
                optimizer.step()
            optimizer.zero_grad()

    data = batches(device, bad=[2])
    expected = trained(careful, without(data, 2), device)
    protect("skip")
    assert_same(trained(careful, data, device), expected)


def test_under_skip_nothing_is_swapped_while_the_data_is_prepared(device, protect):
    protect("skip")
    model = new_model(device)
    optimizer = torch.optim.SGD(model.parameters())
    with pytest.raises(IndexError):
        torch.ones(3, device=device)[torch.tensor([5], device=device)]
    optimizer.step()


@pytest.mark.parametrize(
    ("bad", "stopped_at", "why"),
    [
        (range(200), 9, "All 10 steps so far were bad"),
        (range(5, 200), 29, "25 steps in a row were bad"),
        ([n for n in range(200) if n % 3], 100, "67 of 101 steps were bad"),
    ],
)
def test_skipping_has_a_limit(bad, stopped_at, why, protect):
    protected = protect("skip")
    with pytest.raises(BadBatchError, match=why):
        trained(plain, batches("cpu", 200, bad=bad), "cpu")
    assert (protected.incidents[-1].action, protected.incidents[-1].step) == ("stopped", stopped_at)


def test_a_third_of_the_steps_may_be_skipped_and_the_log_stays_short(protect, capfd):
    protected = protect("skip")
    trained(plain, batches("cpu", 150, bad=range(0, 150, 3)), "cpu")
    protected.training.finish()
    assert [each.action for each in protected.incidents] == ["skipped"] * 50
    assert len(capfd.readouterr().err.splitlines()) < 20


def test_a_short_run_with_no_good_step_does_not_finish(protect):
    protected = protect("skip")
    trained(plain, batches("cpu", 3, bad=range(3)), "cpu")
    with pytest.raises(BadBatchError, match="All 3 steps were skipped"):
        protected.training.finish()


def test_training_goes_on_after_a_caught_stop(device, protect):
    data = batches(device, bad=[2], fault="nan")
    expected = trained(plain, without(data, 2), device)
    protect("stop")
    model = new_model(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    for batch in data:
        with contextlib.suppress(BadBatchError):
            optimizer.zero_grad()
            loss_of(model, batch).backward()
            optimizer.step()
    assert_same(state_of(model), expected)


def test_buffers_loaded_after_the_optimizer_was_made_survive_a_skip(device, protect):
    loaded = trained(plain, batches(device), device)
    protect("skip")
    model = new_model("cpu")
    optimizer = torch.optim.SGD(model.parameters())
    model.to(device).load_state_dict(loaded)
    for batch in loader(batches(device, 1, bad=[0], fault="nan")):
        loss_of(model, batch).backward()
        optimizer.step()
    assert_same(state_of(model), loaded)


def test_steps_are_counted_across_a_change_of_optimizer(protect):
    protected, model = protect(), new_model("cpu")
    made_early = [torch.optim.SGD(model.parameters()) for _ in range(2)]
    for optimizer in [*made_early, None, copy.deepcopy(made_early[0])]:
        optimizer = optimizer or torch.optim.SGD(model.parameters())
        for _ in loader(batches("cpu", 3)):
            optimizer.step()
    assert protected.steps == 12


def test_an_optimizer_made_before_protection_is_found(accelerator, protect):
    model = new_model(accelerator)
    optimizer = torch.optim.SGD(model.parameters())
    protected = protect("skip")
    loss_of(model, batches(accelerator, bad=[0])[0]).backward()
    optimizer.step()
    assert [(each.action, each.module) for each in protected.incidents] == [("skipped", "table")]


def test_another_thread_is_guarded(accelerator, protect):
    protect()
    errors = []

    def look_up():
        try:
            torch.ones(3, device=accelerator)[torch.tensor([5], device=accelerator)]
        except BadBatchError as error:
            errors.append(str(error))

    thread = threading.Thread(target=look_up)
    thread.start()
    thread.join()
    assert "index got index 5; it takes -3 to 2" in errors[0]


def test_no_model_is_kept_alive(device, protect):
    protect("skip")
    model = new_model(device)
    plain(model, loader(batches(device, bad=[2])))
    references = [weakref.ref(model), weakref.ref(model.head.weight)]
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_closing_removes_every_hook(protect):
    def hooks():
        kernel = torch._C._dispatch_has_kernel_for_dispatch_key("aten::embedding", "BackendSelect")
        return kernel, torch.save, torch.autograd.backward, torch.optim.Optimizer.__init__

    before = hooks()
    protected = protect()
    assert hooks() != before
    protected.close()
    assert hooks() == before
    trained(plain, batches("cpu"), "cpu")
    assert protected.steps == 0


@pytest.mark.slow
@pytest.mark.parametrize("whole_step", [False, True], ids=["model", "whole step"])
def test_compiling_works_without_a_warning_or_a_graph_break(whole_step, protect):
    def compiled(model, data):
        torch.compiler.reset()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        forward = model if whole_step else torch.compile(model, backend="aot_eager", fullgraph=True)

        def step(batch):
            optimizer.zero_grad()
            (loss_of(forward, batch) + F.one_hot(batch[2], 3).sum()).backward()
            optimizer.step()

        step = torch.compile(step, backend="aot_eager") if whole_step else step
        for batch in loader(data):
            step(batch)

    data = batches("cpu", bad=[3], fault="nan")
    expected = trained(compiled, without(data, 3), "cpu")
    protected = protect("skip")
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert_same(trained(compiled, data, "cpu"), expected)
    assert ([each.step for each in protected.incidents], protected.steps) == ([3], 6)
