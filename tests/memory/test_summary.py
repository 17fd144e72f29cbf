import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from relight import summary
from relight.loop.tracker import StepPhase
from support.protected import assert_same, state_of


def mlp():
    """It has no biases: on CUDA their gradients take scratch memory, which counts in so small a model."""
    linear = functools.partial(nn.Linear, bias=False)
    layers = [linear(128, 512), nn.ReLU(), linear(512, 512), nn.GELU(), nn.Dropout(), linear(512, 10)]
    return nn.Sequential(*layers), torch.randn(1024, 128)


def wide():
    return nn.Sequential(nn.Linear(512, 1024), nn.ReLU(), nn.Linear(1024, 10)), torch.randn(4, 512)


def cnn():
    blocks = [(nn.Conv2d(n, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2)) for n in (3, 16)]
    return nn.Sequential(*blocks[0], *blocks[1], nn.Flatten(), nn.Linear(1024, 10)), torch.randn(16, 3, 32, 32)


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=500, n_positions=64, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config), torch.randint(500, (8, 64))


def measured_peak(model, x, device, *, mixed=False, make=torch.optim.Adam):
    before = torch.accelerator.memory_allocated()
    model, x = model.to(device), x.to(device)
    optimizer, labels = make(model.parameters()), torch.zeros(len(x), dtype=torch.long, device=device)
    for _ in range(2):
        torch.accelerator.reset_peak_memory_stats()
        with torch.autocast(device, torch.bfloat16, enabled=mixed):
            loss = F.cross_entropy(model(x), labels) if x.is_floating_point() else model(x, labels=x).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.accelerator.max_memory_allocated() - before


@pytest.mark.parametrize("make", [mlp, wide, cnn, gpt2])
def test_the_predicted_peak_is_within_a_tenth(make, accelerator, allow):
    model, x = make()
    found = summary(model, x, **({} if x.is_floating_point() else {"labels": x}))
    assert found.parameters == sum(each.numel() for each in model.parameters())
    assert found.peak_bytes == pytest.approx(measured_peak(*make(), accelerator), rel=0.1)
    assert found.mixed_peak_bytes == pytest.approx(measured_peak(*make(), accelerator, mixed=True), rel=0.1)


@pytest.mark.parametrize(
    "make",
    [
        lambda weights: torch.optim.SGD(weights),
        lambda weights: torch.optim.SGD(weights, momentum=0.9, weight_decay=0.1),
        lambda weights: torch.optim.AdamW(weights, amsgrad=True),
        lambda weights: torch.optim.Adam(weights, weight_decay=0.1),
        lambda weights: torch.optim.RMSprop(weights),
    ],
)
def test_the_optimizer_counts(make, accelerator, allow):
    model, x = wide()
    found = summary(model, x, optimizer=make(model.parameters()))
    assert found.peak_bytes == pytest.approx(measured_peak(*wide(), accelerator, make=make), rel=0.1)


@pytest.mark.parametrize("rows", [1, 32])
def test_the_largest_batch_fills_nine_tenths_of_the_card(rows, accelerator, allow):
    largest = summary(mlp()[0], torch.zeros(rows, 128), card_gib=1 / 32).largest_batch
    assert measured_peak(mlp()[0], torch.zeros(largest, 128), accelerator) == pytest.approx(0.9 * 2**25, rel=0.03)


def test_nothing_is_allocated_or_changed(protect, accelerator, allow, capsys):
    protected = protect()
    model, x = cnn()
    model.to(accelerator).eval()
    optimizer, state, random = torch.optim.SGD(model.parameters()), state_of(model), torch.get_rng_state()
    allow(0)
    found = summary(model, x[:1].expand(10**7, -1, -1, -1), optimizer=optimizer)
    assert found.peak_bytes > 2**40
    assert capsys.readouterr().out == f"{found}\n"
    assert "(10000000, 16, 16, 16)" in str(found)
    assert_same((state_of(model), torch.get_rng_state()), (state, random))
    assert not model.training
    assert model[0].weight.grad is None
    assert protected.training.gate._window.is_empty
    assert protected.training.loop.phase is StepPhase.IDLE


def test_meta_lazy_and_repeated_layers():
    with torch.device("meta"):
        blocks = nn.Sequential(*(nn.Sequential(nn.Linear(2**15, 2**15, bias=False), nn.ReLU()) for _ in range(5)))
    model = nn.Sequential(nn.LazyLinear(2**15, bias=False), blocks)
    found = summary(model, torch.zeros(2, 4), card_gib=24)
    assert (found.parameters, found.largest_batch) == (5 * 2**30 + 2**17, 0)
    assert "... 4 more, to 1.4" in str(found)
    assert "1.2.0" not in str(found)
    assert model[0].has_uninitialized_params()


def test_a_shape_mismatch_names_the_layer(capfd):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(100, 2))
    with pytest.raises(
        RuntimeError, match=r"module 2, a Linear\(100, 2\), got shape \(5, 144\); it takes \(\.\.\., 100"
    ):
        summary(model, torch.zeros(5, 3, 8, 8))
    assert capfd.readouterr() == ("", "")


class Curious(nn.Linear):
    def forward(self, x, select=False):
        assert (x == x).all()
        return super().forward(x[x[:, 0] > 0] if select else x)


def test_a_model_that_looks_at_values():
    assert "a guess was used" in str(summary(Curious(3, 3), torch.zeros(2, 3)))
    with pytest.raises(RuntimeError, match=r"the model, a Curious.*needs the values"):
        summary(Curious(3, 3), torch.zeros(2, 3), select=True)


@pytest.mark.parametrize("options", [{"card_gib": "24GB"}, {"card_gib": -1}, {"optimizer": "adam"}])
def test_a_wrong_option_is_named(options):
    with pytest.raises((TypeError, ValueError), match=f"relight.summary: {next(iter(options))} must be"):
        summary(nn.Linear(1, 1), torch.zeros(1, 1), **options)
