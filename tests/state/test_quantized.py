"""Quantized frozen weights are saved with the rest of the model."""

import os

import pytest
import torch
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor

import relight
from relight.state.inventory import State
from relight.state.rescue import rescue
from relight.state.serialize.objects import NamedObject
from relight.util.errors import RecordError
from support.commands import CHECKOUT, WITH_SUPPORT
from support.quantized import assert_held_once_and_restored

pytestmark = pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")

LIBRARIES = CHECKOUT / "build/quantizers"


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scales", torch.rand(512).to(torch.float8_e8m0fnu))

    def forward(self, x):
        return x * self.scales.float()


def dynamic(config):
    quantization = torch.ao.quantization
    return lambda model: quantization.quantize_dynamic(model, {nn.Linear: getattr(quantization, config)})


KINDS = {
    "qint8": dynamic("default_dynamic_qconfig"),
    "qint8 by channel": dynamic("per_channel_dynamic_qconfig"),
    "a dtype that safetensors lacks": lambda model: model.append(Scaled()),
}


@pytest.mark.parametrize("kind", KINDS)
def test_torchs_own(kind, protect):
    assert_held_once_and_restored(KINDS[kind], 2, protect())


@pytest.mark.slow
@pytest.mark.cold
def test_torchao_and_bitsandbytes(project):
    assert LIBRARIES.exists(), "run `make build/quantizers`"
    path = os.pathsep.join([str(LIBRARIES), WITH_SUPPORT["PYTHONPATH"]])
    result = project.python("-m", "support.quantized", env={"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"})
    assert result.stdout.split() == ["torchao", "nf4", "int8"], result.stderr


def holding(**buffers):
    model = nn.Module()
    for name, tensor in buffers.items():
        model.register_buffer(name, tensor)
    return model


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (TwoTensor(torch.zeros(3), torch.zeros(3)), r"pair.a has shape \(3,\), and the saved one \(2,\)"),
        (TwoTensor(torch.zeros(2).half(), torch.zeros(2).half()), "quantized in another way than the saved one"),
        (torch.zeros(2), "quantized in another way than the saved one"),
    ],
    ids=["shape", "dtype", "not quantized"],
)
def test_a_model_that_is_quantized_in_another_way_does_not_fit(other, message):
    model = holding(pair=other, table=torch.zeros(2), scales=torch.zeros(2))
    with pytest.raises(RecordError, match=message):
        relight.restore(model=model, dir=CHECKOUT / "tests/fixtures/format-2")


def test_a_checkpoint_of_format_2_opens():
    table, scales = torch.quantize_per_tensor(torch.zeros(2), 1, 0, torch.qint8), torch.ones(2).to(torch.float8_e8m0fnu)
    model = holding(pair=TwoTensor(torch.zeros(2), torch.zeros(2)), table=table, scales=scales)
    assert relight.restore(model=model, dir=CHECKOUT / "tests/fixtures/format-2") == 3
    assert (model.pair.a.tolist(), model.pair.b.tolist()) == ([1, 2], [3, 4])
    assert (model.table.dequantize().tolist(), model.scales.float().tolist()) == ([0.5, -1.5], [0.25, 8])


def test_quantized_state_of_an_optimizer_is_named_as_left_out(protect):
    """A new optimizer has no tensor of that class to be filled."""
    optimizer = torch.optim.SGD((model := nn.Linear(2, 2)).parameters())
    optimizer.state[model.bias]["moment"] = TwoTensor(torch.zeros(2), torch.zeros(2))
    state = State([NamedObject("model", model), NamedObject("optimizer", optimizer)])
    checkpoint = rescue(protect().folder, state, 1, exact=True)
    assert (checkpoint.exact, checkpoint.notes) == (False, ["Left out of optimizer: state.1.moment (a TwoTensor)."])
