"""Following NaN and infinity from op to op, back to the one that made them.

Many are harmless, such as those of a mask, so the first to appear proves nothing. All are traced, and only one that
reaches the loss, a gradient or a weight is reported.
"""

import math
import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from relight.attribution.violation import NanOrigin
from relight.incidents.incident import Phase
from relight.torch_utils import compat, finite
from relight.torch_utils.callsite import CallSite, current_site

_WITH_POLES = (
    r"div|reciprocal|addcdiv|rsqrt|x?log(2|10|1p|y|it)?(_backward)?|atanh|erfinv|.*gamma|linalg_.*det|foreach_.*"
)
_SUMS_OF_PRODUCTS = r"(add|badd)?b?mm|mv|dot|sum|convolution(_backward)?"  # Inside, two infinities may cancel.


class NanTrace(compat.DispatchMode):
    """Checks the outputs of every op, and keeps the origin of each storage that holds NaN or infinity."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._origins: dict[int, NanOrigin] = {}  # by storage
        self._sites_of_nodes: dict[int, CallSite] = {}
        self._first_node = compat.next_node_number()
        self.paused = False
        self.latest: NanOrigin | None = None  # of the newest non-finite result

    def origin_of(self, tensor: Tensor) -> NanOrigin | None:
        """Return where the tensor's NaN or infinity came from, or None if it has none or was made before the trace."""
        self.paused = True
        try:
            return self._origins.get(compat.storage_id(tensor)) if _is_non_finite(tensor) else None
        finally:
            self.paused = False

    def first_origin(self, tensors: Iterable[Tensor]) -> NanOrigin | None:
        return next(filter(None, map(self.origin_of, tensors)), None)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, site = kwargs or {}, self._note_site()
        if self.paused or func.is_view:
            return func(*args, **kwargs)
        name, written = func.overloadpacket.__name__, compat.signature(func)[2]
        inputs = compat.tensors_in(args, {key: value for key, value in kwargs.items() if key not in written})
        overwrites = name in ("copy_", "zero_", "fill_") or name.endswith("_like") or name.startswith("new_")
        read = inputs[1:] if overwrites else inputs
        # Checked first, since the op may write to its inputs.
        bad_inputs = [(tensor, _has_nan(tensor)) for tensor in read if _is_non_finite(tensor)]
        result = func(*args, **kwargs)
        for output in compat.tensors_in(result if result is not None else args[:1] if written else ()):
            storage = compat.storage_id(output)
            if "empty" not in name and _is_non_finite(output):
                self._origins[storage] = self._origin(name, site, output, bad_inputs, (*args, *kwargs.values()))
                self.latest = self._origins[storage]
            elif not written:
                self._origins.pop(storage, None)
        return result

    def _note_site(self) -> CallSite:
        """Return the present op's call site. In a backward pass, that is the site of the forward op."""
        if node := compat.running_node():
            return self._sites_of_nodes.get(compat.node_number(node), CallSite())
        site = current_site()
        for number in range(self._first_node, compat.next_node_number()):
            self._sites_of_nodes[number] = site
        self._first_node = compat.next_node_number()
        return site

    def _origin(
        self, op: str, site: CallSite, output: Tensor, bad_inputs: list[tuple[Tensor, bool]], args: tuple[Any, ...]
    ) -> NanOrigin:
        """Return the origin of a non-finite output: that of an input if it explains the output, else this op.

        `bad_inputs` are the non-finite inputs, each with whether it held NaN.
        """
        made_nan = _has_nan(output)
        traced = [(self._origins.get(compat.storage_id(tensor)), nan) for tensor, nan in bad_inputs]
        for origin, nan in sorted(traced, key=lambda pair: not pair[1]):
            if origin and not (origin.on_purpose and made_nan and not nan):
                return origin
        overflowed = not bad_inputs and _overflows(op.strip("_"), args, made_nan=made_nan)
        reduced = args[0].numel() // output.numel() if args and isinstance(args[0], Tensor) else None
        phase: Phase = site.phase if site.phase in ("optimizer", "data") else "forward"
        if node := compat.running_node():
            op, phase = _forward_name(node.name()), "backward"
        had_nan = any(nan for _, nan in bad_inputs)
        # An infinity that was there before the step is a mask too, until it makes a NaN.
        written_out = any(isinstance(arg, float) and math.isinf(arg) for arg in args) or bool(bad_inputs)
        on_purpose = written_out and not made_nan
        untraced = any(origin is None for origin, _ in traced)
        came_with_input, is_half = had_nan or (untraced and not made_nan), output.dtype == torch.float16
        return NanOrigin(op, site, phase, made_nan, on_purpose, came_with_input, overflowed, reduced, is_half)


def _overflows(op: str, args: tuple[Any, ...], *, made_nan: bool) -> bool:
    """Return whether an op whose finite inputs have given a result that is not finite can only have overflowed."""
    if op == "pow":
        return not made_nan and isinstance(args[1], (int, float)) and args[1] > 0
    return bool(re.fullmatch(_SUMS_OF_PRODUCTS, op)) if made_nan else not re.fullmatch(_WITH_POLES, op)


def _is_non_finite(tensor: Tensor) -> bool:
    is_float = (tensor.is_floating_point() or tensor.is_complex()) and tensor.element_size() > 1
    with torch.no_grad():
        return is_float and not tensor.is_meta and not tensor.is_nested and not finite.finiteness(tensor)


def _has_nan(tensor: Tensor) -> bool:
    return bool(tensor.isnan().any())


def _forward_name(node: str) -> str:
    """Return the op that an autograd node belongs to, such as "sqrt" for SqrtBackward0."""
    words = re.sub(r"Backward\d*$", "", node.rpartition(":")[2])
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", words).lower()
