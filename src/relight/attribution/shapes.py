"""The shapes that a module got, and the shapes that it takes."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from relight.torch_utils.tree import leaves_of
from relight.util.format import listed, with_article

_MAX_DESCRIPTION_LENGTH = 60


def _spatial(channels: str, axes: str) -> Callable[[Any], str]:
    return lambda module: f"(batch, {getattr(module, channels)}, {axes})"


def _sequence(width: str) -> Callable[[Any], str]:
    return lambda module: f"({'batch, length' if module.batch_first else 'length, batch'}, {getattr(module, width)})"


_TAKES: tuple[tuple[Any, Callable[[Any], str]], ...] = (
    (nn.Linear, lambda module: f"(..., {module.in_features})"),
    (nn.Bilinear, lambda module: f"(..., {module.in1_features}) and (..., {module.in2_features})"),
    ((nn.Conv1d, nn.ConvTranspose1d), _spatial("in_channels", "length")),
    ((nn.Conv2d, nn.ConvTranspose2d), _spatial("in_channels", "height, width")),
    ((nn.Conv3d, nn.ConvTranspose3d), _spatial("in_channels", "depth, height, width")),
    ((nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm1d), _spatial("num_features", "...")),
    ((nn.BatchNorm2d, nn.InstanceNorm2d), _spatial("num_features", "height, width")),
    ((nn.BatchNorm3d, nn.InstanceNorm3d), _spatial("num_features", "depth, height, width")),
    (nn.GroupNorm, _spatial("num_channels", "...")),
    ((nn.LayerNorm, nn.RMSNorm), lambda module: f"(..., {', '.join(map(str, module.normalized_shape))})"),
    (nn.RNNBase, _sequence("input_size")),
    (nn.RNNCellBase, lambda module: f"(batch, {module.input_size})"),
    (nn.MultiheadAttention, _sequence("embed_dim")),
    ((nn.CrossEntropyLoss, nn.NLLLoss), lambda _: "scores (batch, classes, ...) and labels (batch, ...)"),
    ((nn.BCELoss, nn.BCEWithLogitsLoss, nn.MSELoss, nn.L1Loss), lambda _: "two tensors of one shape"),
)


def subject(path: str, module: nn.Module) -> str:
    """Return a module as the subject of a sentence, as in "decoder.pos_emb, an Embedding(55, 32),"."""
    return f"{path_in_words(path)}, {with_article(_described(module))},"


def path_in_words(path: str) -> str:
    return f"module {path}" if path[:1].isdecimal() else path or "the model"


def _described(module: nn.Module) -> str:
    if isinstance(module, (nn.Embedding, nn.EmbeddingBag)):
        return f"{type(module).__name__}{tuple(module.weight.shape)}"
    if isinstance(module, nn.Linear):
        return f"{type(module).__name__}({module.in_features}, {module.out_features})"
    settings = module.extra_repr()
    short = settings and len(settings) <= _MAX_DESCRIPTION_LENGTH and "\n" not in settings
    return f"{type(module).__name__}({settings})" if short else type(module).__name__


def shapes_taken(module: nn.Module) -> str | None:
    """Return in words the shapes that one of torch's own layers takes, or None for any other module."""
    return next((describe(module) for kinds, describe in _TAKES if isinstance(module, kinds)), None)


def inputs_of(call_locals: dict[str, Any]) -> list[Tensor]:
    """Return the tensors among the `args` and `kwargs` of a module's call."""
    arguments = [*call_locals.get("args", ()), *call_locals.get("kwargs", {}).values()]
    return [leaf for arg in arguments for leaf in ([arg] if isinstance(arg, Tensor) else leaves_of(arg).values())]


def shapes_got(inputs: list[Tensor]) -> str:
    return f"shape{'s' if len(inputs) > 1 else ''} {listed([tuple(tensor.shape) for tensor in inputs])}"


def shape_advice(module: nn.Module, inputs: list[Tensor]) -> list[str]:
    """Return advice for an input with the wrong number of features or channels, and none for any other."""
    shape = inputs[0].shape
    if isinstance(module, nn.Linear) and shape and shape[-1] != module.in_features:
        if shape[1:].numel() == module.in_features:
            return ["Flatten the input first: x.flatten(1)."]
        return [f"Make the layer take {shape[-1]} features, or the one before it give {module.in_features}."]
    channels = getattr(module, "in_channels", None) or getattr(module, "num_features", None)
    if isinstance(channels, int) and len(shape) > 1 and shape[1] != channels:
        if len(shape) > 2 and shape[-1] == channels:
            return ["The channels seem to come last: move them with x.movedim(-1, 1)."]
        return [f"Make the layer take {shape[1]} channels, or give it {channels}."]
    return []
