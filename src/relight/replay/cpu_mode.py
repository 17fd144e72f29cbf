"""Running a script on the CPU although it has a device written into it."""

import inspect
import re
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from relight.torch_utils import compat
from relight.torch_utils.callsite import is_script
from relight.torch_utils.patching import wrap
from relight.util.patches import Function, Patch


def force_cpu(undo: ExitStack, device_type: str | None, *, trains_up_to_step: bool) -> None:
    """Send whatever the script asks of an accelerator to the CPU. `device_type` is what the run had used."""
    mode = _OnCpu(device_type)

    def autocast(original: Function, owner: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> Any:
        dtype = dtype or (None if device_type == "cpu" else torch.float16)
        return original(owner, "cpu", dtype, *args, **kwargs)

    def load(original: Function, file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        return original(file, "cpu", *args, **kwargs)

    def available(original: Function) -> bool:
        """Tell the script, which may insist on a GPU, that there is one. A library would go on to use it."""
        frame = inspect.currentframe()
        caller = frame and frame.f_back and frame.f_back.f_back
        return device_type == "cuda" and caller is not None and is_script(caller)

    def compile(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Compiled dropout draws other random numbers, so the steps before the failing one have to be compiled too."""
        rewriting.close()  # The mode would break the graphs, and the compiler would believe in the card.
        return original(*args, **kwargs)

    (rewriting := undo.enter_context(ExitStack())).enter_context(mode)
    if device_type == "cpu" and trains_up_to_step:
        wrap(undo, Patch.COMPILE, compile)
    else:
        stop_compiling()
    wrap(undo, Patch.DEFAULT_DEVICE, lambda original, owner, device: original(owner, mode.on_cpu(device)))
    wrap(undo, Patch.AUTOCAST, autocast)
    wrap(undo, Patch.LOAD, load)
    wrap(undo, Patch.CUDA_IS_AVAILABLE, available)
    _stand_in_for_cuda(rewriting)


def stop_compiling() -> None:
    """Run compiled code eagerly from now on, so that every op is seen."""
    torch.compiler.set_stance("force_eager")


def _stand_in_for_cuda(undo: ExitStack) -> None:
    """Give the calls that scripts make most a harmless answer."""
    answers: dict[str, object] = dict.fromkeys(("synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"))
    answers |= dict.fromkeys(("current_device", "memory_allocated", "max_memory_allocated", "memory_reserved"), 0)
    answers |= {"get_device_name": "CPU", "is_bf16_supported": True, "get_device_capability": (8, 0)}
    card = SimpleNamespace(name="CPU", major=8, minor=0, total_memory=1 << 34, multi_processor_count=1)
    answers["get_device_properties"] = card
    stand_ins = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    stand_ins |= {name: getattr(torch.cpu, name) for name in ("Stream", "Event", "stream", "current_stream")}
    for kind in ("Float", "Double", "Half", "BFloat16", "Long", "Int", "Byte", "Bool"):
        stand_ins[f"{kind}Tensor"] = getattr(torch, f"{kind}Tensor")
    for name, stand_in in stand_ins.items():
        undo.callback(setattr, torch.cuda, name, getattr(torch.cuda, name))
        setattr(torch.cuda, name, stand_in)


class _OnCpu(TorchFunctionMode):
    """Rewrites the device in each torch call, and makes calls such as `.cuda()` do nothing."""

    def __init__(self, device_type: str | None) -> None:
        super().__init__()
        self._devices = re.compile(rf"(cuda|xpu|mps|{re.escape(device_type or 'cuda')})(:\d+)?")
        self._moves = {"cuda", "xpu", "pin_memory", "record_stream", device_type} - {"cpu"}

    def on_cpu(self, device: Any) -> Any:
        """Return "cpu" for an accelerator's name or index, and any other argument as it is."""
        is_other = isinstance(device, (str, torch.device)) and self._devices.fullmatch(str(device))
        return "cpu" if is_other or type(device) is int else device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in self._moves and args and isinstance(args[0], Tensor):
            return args[0]
        if "device" in kwargs:
            kwargs["device"] = self.on_cpu(kwargs["device"])
        if "pin_memory" in kwargs:
            kwargs["pin_memory"] = False
        if name in ("to", compat.PARSE_TO):
            args = [self.on_cpu(arg) for arg in args]
        if name == "type":
            args = [arg.replace(".cuda", "") if isinstance(arg, str) else arg for arg in args]
        return func(*args, **kwargs)
