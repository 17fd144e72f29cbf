"""The private names of torch's dispatcher, autograd and tensors, so that a new release breaks few files."""

import contextlib
import enum
import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._C import DispatchKey, DispatchKeySet
from torch._C._dynamo import eval_frame
from torch._ops import OpOverload
from torch.autograd.graph import Node
from torch.jit import _builtins as script_builtins
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from relight.torch_utils.cuda import may_sync

Function = TypeVar("Function", bound=Callable[..., Any])
Result = TypeVar("Result")
Op = OpOverload
Keys = DispatchKeySet
PARSE_TO = "_parse_to"
FAKE_TENSOR_LOG = "torch._subclasses.fake_tensor"
DispatchMode = TorchDispatchMode
leaves_in = tree_leaves
no_torch_function = torch._C.DisableTorchFunction
next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
_dispatch_modes = torch._C._len_torch_dispatch_stack
_graph_task = torch._C._current_graph_task_id

# The dispatcher


class DeviceKind(enum.Enum):
    """Where an op's kernel runs."""

    CPU = enum.auto()
    ACCELERATOR = enum.auto()
    ELSEWHERE = enum.auto()  # meta, fake, sparse, nested, lazy, or wrapped by a subclass or a transform


_DEVICE_KINDS = {"CPU": DeviceKind.CPU} | dict.fromkeys(("CUDA", "XPU", "MPS", "PrivateUse1"), DeviceKind.ACCELERATOR)


def device_kind(keys: Keys) -> DeviceKind:
    """Return where the kernel for these dispatch keys will run."""
    rest = keys & torch._C._dispatch_keyset_full_after(DispatchKey.AutogradOther)
    name = rest.remove(DispatchKey.ADInplaceOrView).remove(DispatchKey.BackendSelect).highestPriorityTypeId().name
    return _DEVICE_KINDS.get(name, DeviceKind.ELSEWHERE)


def overloads(name: str, only: str | None) -> list[Op]:
    """Return the dispatcher's overloads of an ATen op, less those that only decompose into another of them."""
    packet = getattr(torch.ops.aten, name)
    ops = [getattr(packet, overload) for overload in packet.overloads() if not only or overload in only.split()]
    ops = [op for op in ops if torch._C._dispatch_has_kernel(op.name())]
    return [op for op in ops if not _is_composite(op)] or ops


def _is_composite(op: Op) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")


def signature(op: Op) -> tuple[list[str], dict[str, Any], list[str]]:
    """Return the names of the arguments, their defaults, and the names of those that the op writes to."""
    arguments = op._schema.arguments
    defaults = {arg.name: arg.default_value for arg in arguments if arg.has_default_value()}
    written = [arg.name for arg in arguments if arg.alias_info is not None and arg.alias_info.is_write]
    return [arg.name for arg in arguments], defaults, written


class Interception(NamedTuple):
    """A dispatch key at which a kernel can be put in front of an op, and how that kernel passes the call on."""

    key: str
    carry_on: Callable[..., Any]
    keys_left: Keys  # of a call's keys, those that `carry_on` is to get


def interception_points(op: Op) -> list[Interception]:
    """Return the dispatch keys that together see every call of `op`."""
    below = torch._C._dispatch_keyset_full_after(DispatchKey.BackendSelect)
    points = [Interception("BackendSelect", op._handle.redispatch_boxed, below)]
    if _is_composite(op):  # It decomposes at the autograd key, unless inference mode leaves that key out.
        keys, every = [f"Autograd{backend}" for backend in _DEVICE_KINDS], torch._C._dispatch_keyset_full()
        points += [Interception(key, torch.library.get_kernel(op, key).call_boxed, every) for key in keys]
    return points


@may_sync
def unobserved(function: Callable[..., Result], *args: Any, **kwargs: Any) -> Result:
    """Call a function of relight's, hidden from the script's tensor subclasses and modes, which may log or trace."""
    with no_torch_function():
        if not _dispatch_modes():
            return function(*args, **kwargs)
        with _disable_current_modes():
            return function(*args, **kwargs)


def destroy(library: torch.library.Library) -> None:
    library._destroy()


# Dynamo


def dynamo_skip(function: Function) -> Function:
    """Hide a function from dynamo. `torch.compiler.disable` would import dynamo, and add a cost to each call."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


# TorchScript


def script_like(wrapper: Callable[..., Any], original: Callable[..., Any]) -> Callable[[], object]:
    """Make TorchScript take the wrapper for the same builtin as the original, and return what undoes that."""
    builtins = script_builtins._get_builtin_table()
    if id(original) in builtins:
        builtins[id(wrapper)] = builtins[id(original)]
    return lambda: builtins.pop(id(wrapper), None)


# Autograd


def in_backward() -> bool:
    return _graph_task() != -1


def in_function_transform() -> bool:
    """Return whether `torch.func.grad`, `vmap` or their like is running."""
    return torch._C._are_functorch_transforms_active()


def in_custom_function() -> bool:
    """Return whether a `Function.forward` is running. Unlike `no_grad`, it turns forward-mode gradients off too."""
    return not torch._C._is_fwd_grad_enabled()


def running_node() -> Node | None:
    return cast("Node | None", torch._C._current_autograd_node())


def node_number(node: Node) -> int:
    return node._sequence_nr()


def saved_by(node: Node) -> list[object]:
    """Return the node's saved tensors, as any hook has packed them. Unpacking would make a checkpoint recompute."""
    if not hasattr(torch._C._autograd.SavedTensor, "data"):
        return _unpacked_by(node)
    found = []
    for name in _saved_names(type(node)):
        with contextlib.suppress(RuntimeError):  # A list of them has been freed.
            slots = getattr(node, name)
            found += [slot.data for slot in (slots if isinstance(slots, tuple) else [slots]) if slot is not None]
    return [saved for saved in found if saved is not None]


def _unpacked_by(node: Node) -> list[object]:
    """Unpack the saved tensors, which is the only way in torch 2.9, and keep a checkpoint from recomputing."""
    from torch.utils import checkpoint

    def refuse(*_: object) -> None:
        raise RuntimeError

    found: list[object] = []
    original, vars(checkpoint)["_recomputation_hook"] = checkpoint._recomputation_hook, refuse
    try:
        for name in _saved_names(type(node)):
            with contextlib.suppress(RuntimeError):
                value = getattr(node, "saved_tensors" if name == "_raw_saved_tensors" else name.removeprefix("_raw"))
                found += value if isinstance(value, tuple) else [value]
    finally:
        vars(checkpoint)["_recomputation_hook"] = original
    return [saved for saved in found if saved is not None]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_value(node: Node, name: str) -> Any:
    """Return an argument that the forward op has saved, or None."""
    return getattr(node, f"_saved_{name}", None)


def output_shape(node: Node, output: int = 0) -> tuple[int, ...]:
    return tuple(cast(Any, node)._input_metadata[output].shape)


def backward_unseen(losses: Sequence[Tensor], gradients: Sequence[Tensor]) -> None:
    """Run a backward pass without `torch.autograd.backward`, whose wrapper would take it for training."""
    run = torch.autograd.graph._engine_run_backward
    run(tuple(losses), tuple(gradients), False, False, (), allow_unreachable=True, accumulate_grad=True)


# Tensors


def tensors_in(*trees: object) -> list[Tensor]:
    """Return the tensors in an op's arguments or results. Unlike `tree.tensors_of`, this enters no script's class."""
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


def norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    return torch._foreach_norm(list(tensors), 2, dtype=dtype)


def largest_magnitudes(tensors: list[Tensor]) -> Tensor:
    """Return a vector of each tensor's largest absolute value, or NaN if any is. Unlike a sum it cannot overflow."""
    return torch.stack(torch._foreach_norm(tensors, math.inf))


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def version(tensor: Tensor) -> int:
    """Return a count of the in-place ops on a tensor, except those on `.data` and batch norm's own."""
    is_lazy = type(tensor) is not Tensor and nn.parameter.is_lazy(tensor)
    return 0 if is_lazy or tensor.is_inference() else tensor._version


def storage_id(tensor: Tensor) -> int:
    has_storage = (type(tensor) is Tensor or not nn.parameter.is_lazy(tensor)) and torch._C._has_storage(tensor)
    return torch._C._storage_address(tensor) if has_storage else 0  # type: ignore[attr-defined]


def storages_of(tensor: Tensor) -> list[torch.UntypedStorage]:
    """Return a tensor's storages: several for a sparse tensor or a wrapper, none for a lazy or fake one."""
    if nn.parameter.is_lazy(tensor):
        return []
    if is_wrapper_subclass(tensor):
        inner = [value for value in vars(tensor).values() if isinstance(value, Tensor)]
        return [storage for part in inner for storage in storages_of(part)]
    if tensor.is_sparse:
        return [tensor._indices().untyped_storage(), tensor._values().untyped_storage()]
    return [tensor.untyped_storage()] if torch._C._has_storage(tensor) else []


def storage_key(storage: torch.UntypedStorage) -> int:
    """Return what `storage_id` gives for the storage's tensors."""
    return cast(int, storage._cdata)


def weak_tensor(tensor: Tensor) -> Callable[[], Tensor | None]:
    """Return a weak reference to a dense tensor's values. One to the tensor itself would make `swap_tensors` fail."""
    reference, dtype = StorageWeakRef(tensor.untyped_storage()), tensor.dtype
    view = tensor.storage_offset(), tensor.shape, tensor.stride()

    def dereference() -> Tensor | None:
        storage: Any = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
        is_whole = storage is not None and storage.nbytes() > 0  # FSDP frees a storage and keeps it.
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view) if is_whole else None

    return dereference


def is_bare(tensor: Tensor) -> bool:
    """Return whether this is a plain tensor, or a plain parameter outside ZeRO 3. Neither is a shard."""
    return type(tensor) is Tensor or (type(tensor) is nn.Parameter and "ds_tensor" not in tensor.__dict__)


def address_of(tensor: Tensor) -> tuple[int, int]:
    """Return where a tensor's values lie and how many there are. `detach` changes neither."""
    if is_bare(tensor) and torch._C._has_storage(tensor) and (address := tensor.data_ptr()):
        return address, tensor.numel()
    if type(tensor) is not Tensor:
        tensor = plain_values(tensor)
        if inner := inner_tensors(tensor):
            return address_of(next(iter(inner.values())))
    if tensor.layout is torch.sparse_coo or tensor.is_sparse_csr:
        tensor = sparse_values(tensor.detach())
    is_plain = type(tensor) in (Tensor, nn.Parameter) or not (
        nn.parameter.is_lazy(tensor) or is_wrapper_subclass(tensor)
    )
    return (tensor.data_ptr(), tensor.numel()) if is_plain and storage_id(tensor) else (id(tensor), -1)


def sparse_values(tensor: Tensor) -> Tensor:
    return tensor._values() if tensor.is_sparse else tensor.values()


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a DTensor or of a parameter under ZeRO 3, and any other tensor as it is."""
    return cast(Tensor, getattr(tensor, "_local_tensor", getattr(tensor, "ds_tensor", tensor)))


def is_wrapper_subclass(tensor: Tensor) -> bool:
    """Return whether the tensor's values live in other tensors, as with quantized weights."""
    return torch._C._dispatch_keys(tensor).has(DispatchKey.Python)


def inner_tensors(tensor: Tensor) -> dict[str, Tensor]:
    """Return the tensors in which a wrapper subclass says that it keeps its values, by their attributes."""
    if hasattr(type(tensor), "__tensor_flatten__") and not tensor.is_nested:
        with contextlib.suppress(NotImplementedError):
            return {name: getattr(tensor, name) for name in cast(Any, tensor).__tensor_flatten__()[0]}
    return {}


def quantized_from(values: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(values, scale, zero_point)
    return torch._make_per_channel_quantized_tensor(values, scale, zero_point, axis)


def is_fake(tensor: Tensor) -> bool:
    fake_tensor = sys.modules.get("torch._subclasses.fake_tensor")
    return type(tensor) is getattr(fake_tensor, "FakeTensor", None)


def plain_values(tensor: Tensor) -> Tensor:
    """Return a DTensor's shard, or the one tensor in which a wrapper subclass keeps its values. Else the tensor."""
    while type(tensor) is not Tensor and type(tensor := local_part(tensor)) is not Tensor:
        if type(tensor) is nn.Parameter or nn.parameter.is_lazy(tensor) or not is_wrapper_subclass(tensor):
            break
        members = [getattr(tensor, name, None) for name in (*vars(tensor), *getattr(tensor, "__slots__", ()))]
        inner = [member for member in members if isinstance(member, Tensor)]
        if [(member.shape, member.dtype) for member in inner] != [(tensor.shape, tensor.dtype)]:
            break
        tensor = inner[0]
    return tensor


# Memory


def allocator_is_ready() -> bool:
    """Return whether the accelerator has been used. Asking does not initialise it."""
    return torch.accelerator.current_accelerator() is not None and torch._C._accelerator_isAllocatorInitialized()


def allocator_stats(index: int) -> dict[str, Any]:
    """Return `torch.accelerator.memory_stats` without its flattening and sorting, which take most of its time."""
    return torch._C._accelerator_getDeviceStats(index)


def fake_mode() -> Any:
    from torch._subclasses import FakeTensorMode  # It takes a second to import.

    return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def needs_values(error: BaseException) -> bool:
    """Return whether an op has refused a fake tensor because its result depends on the values."""
    from torch._subclasses import fake_tensor

    return isinstance(error, (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException))


def reads_a_value(op: Op) -> bool:
    return op is torch.ops.aten._local_scalar_dense.default
