"""`relight.summary`: a model's layers, and the memory that training it will take."""

import contextlib
import gc
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from relight.memory.device import devices_in_use, read_capacity
from relight.memory.estimate.fake_step import FakeStep, Layer, Trace
from relight.memory.estimate.prediction import OptimizerCost, Prediction
from relight.torch_utils.modules import unwrap
from relight.torch_utils.tree import tensors_of
from relight.util.format import format_bytes, table

_GIB = 1 << 30
_COMMON_CARDS_GIB = (16, 24, 40, 80)
_USABLE_BYTES = 0.9 * _GIB  # of each GiB. The rest is for the driver's context, workspaces and fragmentation.
_MAX_LINES = 60
_MAX_SHAPES = 2


@dataclass(frozen=True, kw_only=True)
class Summary:
    """The figures of `relight.summary`. `str()` gives what was printed.

    A largest batch is None without a card, or without a batch dimension.
    """

    parameters: int
    peak_bytes: int
    mixed_peak_bytes: int | None
    largest_batch: int | None
    mixed_largest_batch: int | None
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return self._text


def summary(
    model: nn.Module,
    /,
    *inputs: Any,
    optimizer: Optimizer | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    card_gib: float | None = None,
    **keywords: Any,
) -> Summary:
    """Print the layers, their output shapes, and the peak memory of a training step. Allocates nothing.

    `inputs` and `keywords` go to the model; only their shapes count. `loss` takes the model's output; by default it is
    the model's own, or a cross-entropy. `optimizer` defaults to Adam. A layer that rejects its input is named in a
    RuntimeError.
    """
    _check(model, optimizer, card_gib)
    # The device decides which kernels run, and so what is saved.
    device = next(iter(devices_in_use(model.parameters(), even_if_empty=True)), torch.device("cpu"))
    step = FakeStep(model=unwrap(model), inputs=inputs, keywords=keywords, loss=loss, device=device)
    rows = next((len(tensor) for tensor in tensors_of((inputs, keywords)) if tensor.ndim), 0)
    cost = OptimizerCost.of(optimizer) if optimizer else OptimizerCost()
    try:
        traces = [_traces(step, rows, autocast=False)]
        with contextlib.suppress(RuntimeError):  # Some ops refuse autocast.
            traces.append(_traces(step, rows, autocast=True))
    finally:
        gc.collect()  # Or a search for the script's models might find a fake one.
    predictions, trace = [Prediction(by_rows, cost) for by_rows in traces], traces[0][rows]
    if card_gib is None and device.type != "cpu" and (total := read_capacity([device]).total) > 0:
        card_gib = total / _GIB
    cards = _COMMON_CARDS_GIB if card_gib is None else [card_gib]
    fitting = {card: [prediction.largest_batch(card * _USABLE_BYTES) for prediction in predictions] for card in cards}
    lines = [*_layer_lines(trace), "", *_memory_lines(predictions, rows, fitting), *_notes(trace, cost, predictions)]
    largest = [*(fitting[card_gib] if card_gib else []), None, None]
    print(text := "\n".join(lines))
    return Summary(
        parameters=trace.parameters,
        peak_bytes=predictions[0].peak(rows),
        mixed_peak_bytes=predictions[1].peak(rows) if predictions[1:] else None,
        largest_batch=largest[0],
        mixed_largest_batch=largest[1],
        _text=text,
    )


def _check(model: object, optimizer: object, card_gib: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"relight.summary: model must be a torch.nn.Module, and is of type {type(model).__name__}")
    if not (optimizer is None or isinstance(optimizer, Optimizer)):
        raise TypeError(f"relight.summary: optimizer must be an optimizer, and is of type {type(optimizer).__name__}")
    if not (card_gib is None or (isinstance(card_gib, (int, float)) and 0 < card_gib < math.inf)):
        raise ValueError(f"relight.summary: card_gib must be a number above 0, such as 24, and is {card_gib!r}")


def _traces(step: FakeStep, rows: int, *, autocast: bool) -> dict[int, Trace]:
    """Trace the step with the given rows, and with other numbers of rows if the model takes them."""
    traces = {rows: step.trace(autocast=autocast)}
    with contextlib.suppress(RuntimeError, ValueError):  # The model or the loss takes just this size.
        # With a single row, ops take short cuts.
        others = [] if not rows else [2, 4] if rows == 1 else [2 * rows]
        traces |= {other: step.trace(autocast=autocast, rows=(rows, other)) for other in others}
    return traces


def _layer_lines(trace: Trace) -> list[str]:
    layers = [layer for layer in trace.layers.values() if layer]
    lines = _folded(layers)
    for depth in range(max((layer.path.count(".") for layer in layers), default=0), 0, -1):
        if len(lines) > _MAX_LINES:
            lines = _folded([layer for layer in layers if layer.path.count(".") < depth])
    trained = sum(weight.elements for weight in trace.weights if weight.is_trained)
    heading = ("Layer", "Type", "Output", "Parameters")
    return [*table([heading, *lines], "<<<>"), f"{trace.parameters:,} parameters, {trained:,} of them trained"]


def _folded(layers: list[Layer]) -> list[tuple[str, str, str, str]]:
    """Return a line for each layer, but only one for all the repeats of a numbered block."""
    lines: list[tuple[str, str, str, str]] = []
    previous: dict[str, tuple[Layer, int]] = {}  # for each list, its last block and how many have been like it
    hidden = None
    for layer in layers:
        if hidden and layer.path.startswith(hidden):
            continue
        parent, _, name = layer.path.rpartition(".")
        last, alike = previous.get(parent, (None, 0))
        is_same = last and (last.kind, last.shapes, last.parameters) == (layer.kind, layer.shapes, layer.parameters)
        alike = alike + 1 if is_same and name.isdecimal() else 0
        previous[parent], hidden = (layer, alike), f"{layer.path}." if alike else None
        if alike > 1:
            lines.pop()
        shapes = ", ".join(map(str, layer.shapes[:_MAX_SHAPES])) + (", ..." if len(layer.shapes) > _MAX_SHAPES else "")
        path = f"... {alike} more, to {layer.path}" if alike > 1 else layer.path or "(the model)"
        lines.append((path, layer.kind, shapes, f"{layer.parameters * max(1, alike):,}"))
    return lines


def _memory_lines(predictions: list[Prediction], rows: int, fitting: dict[float, list[int | None]]) -> list[str]:
    figures = {
        "parameters and buffers": [prediction.parameters for prediction in predictions],
        "gradients": [prediction.gradients for prediction in predictions],
        "optimizer state": [prediction.optimizer_state for prediction in predictions],
        "peak, with activations": [prediction.peak(rows) for prediction in predictions],
    }
    heading = [f"A training step with a batch of {rows}" if rows else "A training step", "fp32", "mixed"]
    lines = [[f"  {name}", *map(format_bytes, sizes)] for name, sizes in figures.items()]
    for card, batches in fitting.items():
        if None not in batches:
            lines.append([f"  largest batch in {card:.3g} GiB", *(f"{size:,}" if size else "none" for size in batches)])
    columns = 1 + len(predictions)
    return table([heading[:columns], *lines], "<>>"[:columns])


def _notes(trace: Trace, optimizer: OptimizerCost, predictions: list[Prediction]) -> Iterator[str]:
    loss = ", and a cross-entropy of the output" if trace.stand_in_loss else ""
    yield f"This assumes {optimizer.name}{loss}. A tenth of the card is left for the driver and fragmentation."
    if trace.guessed:
        yield "The model reads a tensor's value, for which a guess was used."
    if len(predictions) == 1:
        yield "The model does not run under autocast."
