"""Gives each CUDA op its values, since the stand-in's kernels compute nothing.

An op runs its real host code, which checks the arguments, allocates, launches and syncs. Around that, the CPU kernel
computes the results from the same memory and writes them back. The simulated device's table says which ops assert.
"""

import ctypes
import functools
import importlib
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame

from support import cuda_host
from support.cuda_host.queue import WorkQueue
from support.sim import faults

DEVICE_ASSERT, ILLEGAL_ADDRESS = 710, 700
_CPU = torch.device("cpu")
_CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_LOWEST_ADDRESS = 1 << 16  # Linux maps nothing below it.

# These launch no kernel, or only reach one through other ops.
_WITHOUT_KERNELS = re.compile(
    "_copy_from|_?cudnn|_efficientzero|_has_|_local_scalar|_nested|_pin|_reshape_alias|_?resize|_sparse|_to_dense|"
    "_to_sparse|as_strided|empty|equal|is_pinned|is_set_to|record_stream|set_|unfold$|view"
)
# The host code reads the size of the result from what a kernel has written.
_SIZED_BY_A_KERNEL = ("nonzero", "_unique", "_unique2", "unique_consecutive", "unique_dim")


_ASSERTING = {op for row in (*faults.CPU_ERRORS, *faults.PRECHECKS) for op in row.ops.split()}


class _Depth(threading.local):
    """How many ops this thread is in. An inner one may be given garbage by a kernel that did nothing."""

    value = 0


_depth = _Depth()


@functools.cache
def install() -> None:
    """Put a kernel in front of each CUDA kernel, and steer torch away from cuDNN. This does not start CUDA."""
    # torch.library.Library would remove its kernels at exit, while exit handlers may still need them.
    library, queue = torch._C._dispatch_library("IMPL", "aten", ""), WorkQueue()
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Each kernel overrides another.
        for full_name in [*torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"), "aten::copy_"]:
            namespace, _, name = full_name.partition("::")
            name, _, overload = name.partition(".")
            if namespace == "aten" and not _WITHOUT_KERNELS.match(name):
                op = getattr(getattr(torch.ops.aten, name), overload or "default")
                library.impl(full_name, "CUDA", _Kernel(op, queue).run, True)
    torch._C._cuda_getDeviceCount = functools.partial(_device_count, torch._C._cuda_getDeviceCount)
    torch.backends.cudnn.enabled = False
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cuda.enable_mem_efficient_sdp(False)
    torch.backends.cuda.enable_cudnn_sdp(False)
    skip = eval_frame._FrameAction.SKIP
    for function in (_Kernel.run, _Kernel._run, WorkQueue._call_back):
        function.__code__ = function.__code__.replace(
            co_filename="<CUDA kernel>"
        )  # Or it passes for the script's line.
        eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def _device_count(ask_cuda: Callable[[], int]) -> int:
    """Once a process has asked CUDA, its forks cannot use it. torchrun asks, and the tests fork its ranks."""
    return int(os.environ.get("CUDA_HOST_GPUS", 1)) if "torch.distributed.run" in sys.modules else ask_cuda()


def avoid_triton() -> None:
    """Have Inductor leave every op to ATen, since no generated kernel can run. Its CUDA graphs work as ever."""
    config = sys.modules["torch._inductor.config"]
    config.fallback_by_default = config.selective_decompose = True
    config.use_pre_grad_passes = config.use_joint_graph_passes = config.use_post_grad_passes = False
    config.use_dce = config.allow_buffer_reuse = config.reorder_for_peak_memory = False
    importlib.import_module("torch.utils._triton").triton_hash_with_backend = lambda: "no driver"


class _Kernel:
    """Runs one overload of one op."""

    def __init__(self, op: torch._ops.OpOverload, queue: WorkQueue) -> None:
        self._op, self._queue, self._name = op, queue, op._schema.name.removeprefix("aten::")
        self._host_code = torch.library.get_kernel(op, "CUDA").call_boxed
        if self._name == "pow" and op._overloadname in ("Scalar", "Scalar_out"):
            self._host_code = _power_of_number

    @functools.cached_property
    def _written(self) -> list[tuple[int, str]]:
        arguments = enumerate(self._op._schema.arguments)
        return [(position, each.name) for position, each in arguments if each.alias_info and each.alias_info.is_write]

    @functools.cached_property
    def _tensor_positions(self) -> list[int]:
        return [position for position, each in enumerate(self._op._schema.arguments) if str(each.type) == "Tensor"]

    def run(self, keys, /, *args, **kwargs):
        _depth.value += 1
        try:
            with torch._C.DisableTorchFunction():
                return self._run(keys, self._with_numbers_wrapped(args), kwargs)
        finally:
            _depth.value -= 1

    def _run(self, keys, args, kwargs):
        tensors = [tensor for tensor in _tensors_in([*args, *kwargs.values()]) if tensor.is_cuda]
        if self._name == "copy_" and len(tensors) < 2:  # The host code has cudaMemcpyAsync do it.
            return self._host_code(keys, *args, **kwargs)
        device = tensors[0].get_device() if tensors else torch.cuda.current_device()
        if any(0 < tensor.untyped_storage().data_ptr() < _LOWEST_ADDRESS for tensor in tensors):
            results = self._host_code(keys, *args, **kwargs)
            self._queue.launch(device, functools.partial(cuda_host.library().host_set_fault, ILLEGAL_ADDRESS))
            return results
        call = _CpuCall(self._op, _on_host(args), _on_host(kwargs), self._written, _seed_source(self._op, device))
        if self._name in _SIZED_BY_A_KERNEL and not self._written:
            torch.cuda.current_stream(device).synchronize()
            return _mapped(call.run(), lambda result: result.to(tensors[0].device, non_blocking=True))
        self._queue.launch(device, call.compute)
        results = self._host_code(keys, *args, **kwargs)
        targets = _on_host([*_written_in(args, kwargs, self._written), results])
        self._queue.launch(device, functools.partial(call.write, _tensors_in(targets), may_fault=_depth.value == 1))
        return results

    def _with_numbers_wrapped(self, args):
        """A number that torch had wrapped in a tensor arrives here as a number, which the boxed calls refuse."""
        args = list(args)
        for position in self._tensor_positions:
            if position < len(args) and isinstance(number := args[position], (int, float, complex)):
                dtype = torch.result_type(_tensors_in(args)[0], number)
                args[position] = torch.scalar_tensor(number, dtype=dtype, device=_CPU)
        return args


class _CpuCall:
    """One call of the CPU kernel. It works on copies of what the op writes to, which the host code may write to too."""

    def __init__(self, op, args, kwargs, written, seed: Callable[[], int] | None) -> None:
        self._op, self._args, self._kwargs, self._written, self._seed = op, args, kwargs, written, seed
        self._results: list[Tensor] = []
        self._error: Exception | None = None

    def run(self, args=None, kwargs=None):
        args, kwargs = args or self._args, kwargs or self._kwargs
        if self._seed is None:
            return self._op._handle.redispatch_boxed(_CPU_KEYS, *args, **kwargs)
        state = torch.get_rng_state()
        torch.default_generator.manual_seed(self._seed())
        try:
            return self._op._handle.redispatch_boxed(_CPU_KEYS, *args, **kwargs)
        finally:
            torch.set_rng_state(state)

    def compute(self) -> None:
        args, kwargs, self._error = list(self._args), dict(self._kwargs), None
        for position, name in self._written:
            owner, key = (kwargs, name) if name in kwargs else (args, position)
            if name in kwargs or position < len(args):
                owner[key] = _mapped(owner[key], Tensor.clone)
        if self._op.overloadpacket.__name__ in ("_softmax", "_log_softmax") and args[2]:  # Only CUDA converts here.
            args[0], args[2] = args[0].float(), False
        elif self._op.overloadpacket.__name__ in ("_softmax_backward_data", "_log_softmax_backward_data"):
            args[3] = args[0].dtype
        try:
            results = self.run(args, kwargs)
        except (IndexError, RuntimeError) as error:
            self._error = error.with_traceback(None)
            return
        if self._op._schema.name.startswith("aten::_embedding_bag") and isinstance(results, tuple):
            results = _with_bags_as_on_cuda(results, indices=args[1], offsets=args[2])
        self._results = _tensors_in([*_written_in(args, kwargs, self._written), results])

    def write(self, targets: list[Tensor], *, may_fault: bool) -> None:
        if self._error and may_fault and self._op.overloadpacket.__name__ not in _ASSERTING:
            raise NotImplementedError(f"The stand-in has no values for {self._op}: {self._error}")
        if self._error and may_fault:
            print(f"The stand-in asserts in {self._op}: {self._error}", file=sys.stderr)
            cuda_host.library().host_set_fault(DEVICE_ASSERT)
        results, self._results = self._results, []
        for target, result in zip(targets, results, strict=False):
            if target.numel() == result.numel() and torch._debug_has_internal_overlap(target) != 1:
                target.copy_(result.reshape(target.shape))


def _power_of_number(_keys, base, exponent, **kwargs):
    """torch's own host code wraps the base in a CUDA tensor of a kind that cannot be handed to Python."""
    return torch.pow(exponent.new_full((), base, dtype=torch.result_type(base, exponent)), exponent, **kwargs)


def _seed_source(op, device: int) -> Callable[[], int] | None:
    """Return what gives a random op its seed, from the state of the device's generator. The host code advances that."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    generator = torch.cuda.default_generators[device]

    def seed() -> int:
        return hash((generator.initial_seed(), generator.get_offset(), node)) % 2**63

    if torch.cuda.is_current_stream_capturing():  # The state can be read only at a replay.
        node = cuda_host.count(cuda_host.Counter.LAUNCHES)
        return seed
    node = 0
    return functools.partial(int, seed())


def _with_bags_as_on_cuda(results, *, indices: Tensor, offsets: Tensor):
    """The CPU leaves out the bag of each index and the size of each bag where its own backward pass needs neither."""
    bags = torch.searchsorted(offsets.contiguous(), torch.arange(indices.numel()), right=True) - 1
    return results[0], bags, torch.bincount(bags, minlength=offsets.numel()), results[3]


def _written_in(args, kwargs, written: list[tuple[int, str]]) -> list[object]:
    return [kwargs[name] if name in kwargs else args[position : position + 1] for position, name in written]


def _tensors_in(value) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _mapped(value, change):
    if isinstance(value, (list, tuple)):
        return type(value)([_mapped(item, change) for item in value])
    return change(value) if isinstance(value, Tensor) else value


def _on_host(value):
    """Return the value with CPU tensors over the same memory. Like a kernel's pointers, they keep nothing allocated."""
    if isinstance(value, Tensor):
        if not value.is_cuda:
            return value
        storage = value.untyped_storage()
        borrowed = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), _CPU, storage.nbytes())
        alias = torch.empty(0, dtype=value.dtype, device=_CPU)
        alias.set_(borrowed, value.storage_offset(), value.shape, value.stride())
        return alias.conj() if value.is_conj() else alias
    if isinstance(value, (list, tuple)):
        return [_on_host(item) for item in value]
    if isinstance(value, dict):
        return {name: _on_host(item) for name, item in value.items()}
    return _CPU if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value
