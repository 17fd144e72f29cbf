"""A forward and a backward pass on fake tensors, which have shapes and no values."""

import copy
import logging
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from relight.attribution import shapes
from relight.torch_utils import compat
from relight.torch_utils.tree import map_leaves, tensors_of
from relight.util.errors import reason

# Elsewhere they convert their mask, which takes as much as their input.
_FUSED_ONLY_ON_CUDA = ("aten::native_dropout", "aten::native_dropout_backward")


@dataclass(frozen=True, kw_only=True)
class Layer:
    """A module that the forward pass has called."""

    path: str
    kind: str
    shapes: tuple[tuple[int, ...], ...]  # of its outputs
    parameters: int  # with its submodules'


class Weight(NamedTuple):
    """The size of one parameter, and whether the step has given it a gradient."""

    elements: int
    bytes: int
    is_trained: bool


@dataclass
class Trace:
    """What one fake step has allocated, and the layers that it has called."""

    changes: list[int] = field(default_factory=list)  # bytes, as each storage is made or freed
    layers: dict[str, Layer | None] = field(default_factory=dict)  # in the order of their first calls
    weights: list[Weight] = field(default_factory=list)
    buffer_bytes: int = 0
    stand_in_loss: bool = False
    guessed: bool = False  # whether the model asked for a tensor's value

    @property
    def parameters(self) -> int:
        return sum(weight.elements for weight in self.weights)


@dataclass(frozen=True, kw_only=True)
class FakeStep:
    """Runs a copy of the model on fake tensors, and traces its memory."""

    model: nn.Module
    inputs: tuple[Any, ...]
    keywords: dict[str, Any]
    loss: Callable[[Any], Tensor] | None
    device: torch.device

    def trace(self, *, autocast: bool, rows: tuple[int, int] | None = None) -> Trace:
        """Trace one step. Inputs whose first dimension is `rows[0]` get `rows[1]` instead.

        Raises RuntimeError, which names the layer. If the model has asked for a boolean, both answers are tried.
        """
        trace = Trace()
        try:
            return self._trace(trace, autocast, rows, answer=False)
        except RuntimeError:
            if not trace.guessed:
                raise
        return self._trace(Trace(), autocast, rows, answer=True)

    def _trace(self, trace: Trace, autocast: bool, rows: tuple[int, int] | None, *, answer: bool) -> Trace:
        mode = compat.fake_mode()
        with torch.inference_mode(False), torch.enable_grad(), ExitStack() as undo:
            _silence(undo)
            model = self._fake_model(mode)
            undo.enter_context(mode)
            tracker = undo.enter_context(_Tracker(trace, model, answer))
            if self.device.type == "cpu":
                _imitate_an_accelerator(undo)
            inputs, keywords = map_leaves(lambda real: self._fake_input(real, rows), (self.inputs, self.keywords))
            with _recording_layers(model, trace), torch.autocast(self.device.type, torch.bfloat16, enabled=autocast):
                loss = self._loss_of(model(*inputs, **keywords), trace)
            if loss is not None and loss.requires_grad:
                compat.backward_unseen([loss], [torch.ones_like(loss)])
        weights = _sized(model.parameters())
        trace.weights = [Weight(weight.numel(), weight.nbytes, weight.grad is not None) for weight in weights]
        trace.buffer_bytes = sum(buffer.nbytes for buffer in _sized(model.buffers()))
        tracker.trace = Trace()  # What is freed from here on is no part of the step.
        return trace

    def _fake_model(self, mode: Any) -> nn.Module:
        own = [value for module in self.model.modules() for value in vars(module).values() if isinstance(value, Tensor)]
        fakes: dict[int, Any] = {}
        with mode:
            for real in _sized((*self.model.parameters(), *self.model.buffers(), *own)):
                fake = torch.empty(real.shape, dtype=real.dtype, device=self.device)
                fakes[id(real)] = nn.Parameter(fake, real.requires_grad) if isinstance(real, nn.Parameter) else fake
        model = copy.deepcopy(self.model, fakes).train()
        for lazy in filter(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())):
            lazy.materialize = _materializer(lazy, model, self.device)  # type: ignore[method-assign]
        return model

    def _fake_input(self, real: object, rows: tuple[int, int] | None) -> object:
        if not isinstance(real, Tensor):
            return real
        shape = (rows[1], *real.shape[1:]) if rows and real.shape[:1] == rows[:1] else real.shape
        return torch.empty(shape, dtype=real.dtype, device=self.device)

    def _loss_of(self, output: Any, trace: Trace) -> Tensor | None:
        if self.loss:
            return self.loss(output)
        outputs = [tensor for tensor in tensors_of(output) if tensor.requires_grad]
        if own := [tensor for tensor in outputs if not tensor.ndim]:
            return torch.stack(own).sum()
        if not outputs:
            return None
        trace.stand_in_loss = True
        scores = outputs[0].flatten(0, -2) if outputs[0].ndim > 1 else outputs[0][:, None]
        return nn.functional.cross_entropy(scores.real, torch.empty(len(scores), dtype=torch.long, device=self.device))


class _Tracker(compat.DispatchMode):
    """Notes each storage that is made or freed, except the model's own, and answers a request for a value."""

    def __init__(self, trace: Trace, model: nn.Module, answer: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.trace, self._answer = trace, answer
        self._alive = set(map(compat.storage_id, (*model.parameters(), *model.buffers())))

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        try:
            result = op(*args, **kwargs or {})
        except RuntimeError as error:
            if not (compat.needs_values(error) and compat.reads_a_value(op)):
                raise
            self.trace.guessed = True
            return self._answer if args[0].dtype == torch.bool else 1.0 if args[0].is_floating_point() else 1
        for tensor in compat.tensors_in(result):
            if (key := compat.storage_id(tensor)) and key not in self._alive:
                storage = tensor.untyped_storage()
                self._alive.add(key)
                self.trace.changes.append(storage.nbytes())
                weakref.finalize(storage, self._freed, key, storage.nbytes())
        if op.name() in _FUSED_ONLY_ON_CUDA and not args[0].is_cuda:
            self.trace.changes += [args[0].nbytes, -args[0].nbytes]
        return result

    def _freed(self, key: int, size: int) -> None:
        self._alive.discard(key)
        self.trace.changes.append(-size)


class _DropoutWithAMask(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is nn.functional.dropout and kwargs["training"] and 0 < kwargs["p"] < 1 and not kwargs["inplace"]:
            return torch.native_dropout(args[0], kwargs["p"], True)[0]
        return function(*args, **kwargs)


def _imitate_an_accelerator(undo: ExitStack) -> None:
    """Make the CPU save what a GPU does: its dropout saves floats for a mask, and oneDNN's LSTM hides what it saves."""
    undo.enter_context(_DropoutWithAMask())
    undo.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]


@contextmanager
def _recording_layers(model: nn.Module, trace: Trace) -> Iterator[None]:
    """Add each module that is called to the trace, and name the module in any error that it raises."""
    paths = {module: path for path, module in model.named_modules()}
    calls: list[tuple[nn.Module, list[Tensor]]] = []

    def before(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        trace.layers.setdefault(paths[module])
        calls.append((module, shapes.inputs_of({"args": args, "kwargs": kwargs})))

    def after(module: nn.Module, args: object, output: object) -> None:
        calls.pop()
        trace.layers[paths[module]] = trace.layers[paths[module]] or Layer(
            path=paths[module],
            kind=type(module).__name__,
            shapes=tuple(tuple(tensor.shape) for tensor in tensors_of(output)),
            parameters=sum(parameter.numel() for parameter in _sized(module.parameters())),
        )

    with ExitStack() as hooks:
        for module in paths:
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        try:
            yield
        except Exception as error:
            if not calls:
                raise
            raise RuntimeError(_error_message(error, paths[calls[-1][0]], *calls[-1])) from error


def _error_message(error: Exception, path: str, module: nn.Module, inputs: list[Tensor]) -> str:
    subject = f"relight.summary: {shapes.subject(path, module)}"
    if compat.needs_values(error):
        return f"{subject} needs the values of a tensor for {reason(error)}, and fake tensors have none."
    taken = shapes.shapes_taken(module)
    got = f"got {shapes.shapes_got(inputs)}" if inputs else "failed"
    advice = shapes.shape_advice(module, inputs) if inputs else []
    return " ".join([f"{subject} {got}{f'; it takes {taken}' if taken else ''}.", *advice, f"({reason(error)})"])


def _materializer(lazy: Tensor, model: nn.Module, device: torch.device) -> Callable[..., None]:
    """Return a `materialize` that replaces the lazy tensor, since a fake one cannot be filled in place."""

    def materialize(shape: tuple[int, ...], **_: object) -> None:
        fake = torch.empty(shape, dtype=lazy.dtype, device=device)
        for module in model.modules():
            for name, tensor in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
                if tensor is lazy:
                    setattr(module, name, nn.Parameter(fake) if lazy.requires_grad else fake)

    return materialize


def _silence(undo: ExitStack) -> None:
    """Keep fake tensors from logging each op that raises, and from warning of kernels that look at their address."""
    logger = logging.getLogger(compat.FAKE_TENSOR_LOG)
    undo.callback(setattr, logger, "disabled", logger.disabled)
    logger.disabled = True
    undo.enter_context(warnings.catch_warnings())
    warnings.simplefilter("ignore")


def _sized(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    """Leave out the lazy tensors, which have no shape yet."""
    return (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))
