"""With this folder on PYTHONPATH, a process gets a stand-in for a GPU right after it first imports torch.

That is the simulated device, or with CUDA_HOST=1 the values for the CUDA stand-in. torch is never imported from here:
relight's supervisor inherits the same environment and must stay free of it.
"""

import importlib
import os
import sys

TESTS = os.path.abspath(os.path.join(os.path.realpath(__file__), "../../.."))


class CallAfterImport:
    """Leaves finding a module to the other finders, and wraps the loader that they choose."""

    def __init__(self, name, target):
        self._name, self._target, self._searching = name, target, False

    def find_spec(self, name, path=None, target=None):
        # Another hook of this kind may ask every finder in turn, this one included.
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = CallingLoader(spec.loader, self._target)
        return spec


class CallingLoader:
    """A module's own loader, followed by a call of `target`, which is written as `module:function`."""

    def __init__(self, loader, target):
        self._loader, self._target = loader, target

    def __getattr__(self, name):
        return getattr(self._loader, name)

    def exec_module(self, module):
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        owner, function = self._target.split(":")
        getattr(importlib.import_module(owner), function)()


if TESTS not in sys.path:
    sys.path.append(TESTS)
if os.environ.get("CUDA_HOST"):
    if os.environ.get("CUDA_HOST_VALUES") != "0":
        sys.meta_path.insert(0, CallAfterImport("torch", "support.cuda_host.values:install"))
    sys.meta_path.insert(0, CallAfterImport("torch._inductor.config", "support.cuda_host.values:avoid_triton"))
else:
    if os.environ.setdefault("DEVICE", "sim") == "sim":
        os.environ.setdefault("ACCELERATE_TORCH_DEVICE", "sim")  # or Transformers' Trainer picks the CPU
    sys.meta_path.insert(0, CallAfterImport("torch", "support.sim:install"))
