"""Runs a script with only the calls that any guard written in Python has to make, and draws no conclusion from them.

    python benchmarks/floor.py SCRIPT [ARGS...]

That is an empty kernel in front of each guarded op, which on an accelerator clamps a forward op's index. In each step
it is a note of the batch and of the random state, one walk of the stack, the gradients' norms, the memory in use, and
the writes of the step and its figures. `overhead.py --floor` shows with it how low relight's ratios could get.
"""

import functools
import os
import runpy
import sys
import tempfile

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from relight.guard.ops.table import TABLE
from relight.torch_utils import compat
from relight.torch_utils.callsite import current_site

UNBOUNDED = 1 << 62


def kernel_for(point):
    routes = {}

    def kernel(keys, *args, **kwargs):
        if (route := routes.get(keys.raw_repr())) is None:
            on_device = compat.device_kind(keys) is compat.DeviceKind.ACCELERATOR
            route = routes[keys.raw_repr()] = keys & point.keys_left, on_device
        if route[1] and not compat.in_backward():
            for argument in args[1:]:
                index = argument[0] if type(argument) is list and argument else argument
                if type(index) is torch.Tensor and index.dtype is torch.int64:
                    index.clamp(-UNBOUNDED, UNBOUNDED)
        return point.carry_on(route[0], *args, **kwargs)

    return compat.dynamo_skip(kernel)


def wrap(owner, name, before):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        before()
        return original(*args, **kwargs)

    setattr(owner, name, wrapper)


def check_gradients(optimizer, *_):
    gradients = [each.grad for group in optimizer.param_groups for each in group["params"] if each.grad is not None]
    if gradients[0].is_cpu:
        sum(torch.linalg.vector_norm(gradient).item() for gradient in gradients)
    else:
        compat.largest_magnitudes(gradients).to("cpu", non_blocking=True)


def main():
    library = torch.library.Library("aten", "IMPL")
    for op in (op for row in TABLE for name in row.ops.split() for op in compat.overloads(name, row.only)):
        for point in compat.interception_points(op):
            library.impl(op, kernel_for(point), point.key, with_keyset=True)
    with tempfile.TemporaryFile() as file, open("/proc/self/statm", "rb") as memory:
        write = functools.partial(os.pwrite, file.fileno(), bytes(128), 0)

        def record_step(*_):
            os.pread(memory.fileno(), 128, 0), write(), write()

        wrap(_BaseDataLoaderIter, "__next__", lambda: (torch.get_rng_state(), write()))
        wrap(torch.autograd, "backward", current_site)
        register_optimizer_step_pre_hook(check_gradients)
        register_optimizer_step_post_hook(record_step)
        sys.argv = sys.argv[1:]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
