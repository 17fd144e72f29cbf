"""Every function of another library that relight wraps, and the one way in which it does so."""

import enum
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from typing import Any

from relight.util.console import say_once
from relight.util.gaps import note_gap
from relight.util.import_hooks import when_imported

Function = Callable[..., Any]
Prepare = Callable[[Function, Function], object]
_LOADER = "torch.utils.data.dataloader:_BaseDataLoaderIter"
_GRAPH = "torch.cuda.graphs:CUDAGraph"
_ENGINE = "deepspeed.runtime.engine:DeepSpeedEngine"
_DDP = "torch.nn.parallel:DistributedDataParallel"


class Patch(enum.Enum):
    """One row is a group of targets, each as `module:attribute`, and the feature that needs them.

    A row without a feature is required. If a target of any other row is missing, only that feature is switched off.
    The libraries offer no hook for any of these.
    """

    # While a process is protected
    NEW_OPTIMIZER = "torch.optim:Optimizer.__init__", None
    BACKWARD = "torch.autograd:backward", None
    GRAD = "torch.autograd:grad", "Following gradients that are computed by hand"
    NEXT_BATCH = f"{_LOADER}.__next__", "Following the batches"
    NEXT_INDEX = f"{_LOADER}._next_index", "Naming the samples of a batch"
    OPEN_LOADER = "torch.utils.data:DataLoader.__iter__", "Keeping the script's place in its data"
    SCALER_STEP = "torch.amp:GradScaler.step", "Telling a GradScaler's overflow from a bad batch"
    SCALER_SCALE = "torch.amp:GradScaler.scale", "Recording the unscaled loss"
    DDP_POST_FORWARD = f"{_DDP}._post_forward", "Skipping a bad batch on all ranks of DDP"
    NEW_ENGINE = f"{_ENGINE}.__init__", "Saving the state of a DeepSpeed engine"
    ENGINE_UPDATE = f"{_ENGINE}._take_model_step", "Following the updates of a DeepSpeed engine"
    NEW_ZERO_REDUNDANCY = "torch.distributed.optim:ZeroRedundancyOptimizer.__init__", "Saving a ZeroRedundancyOptimizer"
    GRAPH_CAPTURE = f"{_GRAPH}.capture_end", "Counting the steps in a CUDA graph"
    GRAPH_REPLAY = f"{_GRAPH}.replay", "Counting the replays of a CUDA graph"
    GRAPH_WARMUP = "torch._inductor.cudagraph_trees:CUDAWarmupNode.run", "Keeping out of the memory of CUDA graphs"
    INDUCTOR = "torch._inductor.compile_fx:compile_fx", "Guarding compiled code"
    SAVE = "torch:save torch.serialization:save safetensors.torch:save_file", "The check before a script saves"
    PROCESS_START = "multiprocessing.process:BaseProcess.start", "Tying spawned workers to the trainer"
    SUBSTEP_END = (
        "transformers.trainer_callback:CallbackHandler.on_substep_end",
        "Following the Trainer's micro-batches",
    )
    INTERRUPT = "signal:default_int_handler", None
    RAISE_SIGNAL = "signal:raise_signal", None
    WAKEUP_FD = "signal:set_wakeup_fd", None
    ASYNCIO_SIGNAL = (
        "asyncio.unix_events:_UnixSelectorEventLoop._handle_signal",
        "Seeing the signals that asyncio takes",
    )
    EXIT = "sys:exit", None
    EXCEPTHOOK = "sys:excepthook", None
    THREAD_EXCEPTHOOK = "threading:excepthook", None
    NEW_GROUP = "torch.distributed.distributed_c10d:_update_default_pg", "Knowing a rank before it trains"
    # In a process that the command has started
    NEW_PARAMETER = "torch.nn:Module.register_parameter", None
    COMPILE = "torch:compile", None
    TASK_ERROR = (
        "concurrent.futures.process:_ExceptionWithTraceback.__init__ "
        "multiprocessing.pool:ExceptionWithTraceback.__init__",
        "Saving a pool's task that fails",
    )
    HARD_EXIT = "os:_exit", None
    PRINT_ERROR = "traceback:print_exc", None
    # In a loader's worker
    POPEN = "subprocess:Popen.__init__", None
    WORKER_FETCH = "torch.utils.data._utils.fetch:_MapDatasetFetcher.fetch", "Keeping the workers' random states"
    WORKER_WATCHDOG = "torch.utils.data._utils.worker:ManagerWatchdog.is_alive", "Outlasting the workers' fork server"
    WORKER_ERROR = "torch._utils:ExceptionWrapper.__init__", "Naming the sample that a worker has failed on"
    # During a resume of a script without a `Run`, which wraps NEXT_BATCH once more
    GET_CODE = "importlib.machinery:SourceFileLoader.get_code", None
    # Under `relight run`
    TRAINER_TRAIN = "transformers.trainer:Trainer.train", "Resuming the Trainer"
    LIGHTNING_FIT = (
        "lightning.pytorch.trainer.trainer:Trainer.fit pytorch_lightning.trainer.trainer:Trainer.fit",
        "Resuming Lightning",
    )
    # During `run.backward`
    DDP_PRE_FORWARD = f"{_DDP}._pre_forward", None
    # During a `fit` with the callback
    LIGHTNING_FETCHER = (
        "lightning.pytorch.loops.fetchers:_DataFetcher.setup pytorch_lightning.loops.fetchers:_DataFetcher.setup",
        None,
    )
    # In a sandbox, which wraps OPEN, SAVE, NEXT_BATCH and BACKWARD too
    DDP_FORWARD = f"{_DDP}.forward", None
    # In a replay, which wraps NEXT_BATCH, BACKWARD and SAVE once more
    DEFAULT_DEVICE = "torch.utils._device:DeviceContext.__init__", "Replaying a script that sets a default device"
    AUTOCAST = "torch:autocast.__init__", None
    LOAD = "torch:load", None
    CUDA_IS_AVAILABLE = "torch.cuda:is_available", None
    OPEN = "builtins:open io:open", None
    RENAME = "os:replace os:rename", None
    REMOVE = "os:remove os:unlink", None
    REMOVE_TREE = "shutil:rmtree", None

    def __init__(self, targets: str, feature: str | None) -> None:
        self.targets, self.feature = targets.split(), feature

    def target(self) -> Any:
        """Return what the first target's name now stands for."""
        module, _, path = self.targets[0].partition(":")
        return functools.reduce(getattr, path.split("."), sys.modules[module])

    def install(self, undo: ExitStack, around: Function, prepare: Prepare | None = None) -> None:
        """Send each call of a target to `around(original, *args, **kwargs)`, until `undo` is closed.

        A target whose module has not been imported is wrapped once it is. `prepare` is given each wrapper and its
        original. Raises AttributeError if a required target is missing.
        """
        wrappers: dict[Function, Function] = {}  # One for all names of a function, or pickle would refuse it.

        def wrap(target: str, owner: Any) -> None:
            *path, name = target.partition(":")[2].split(".")
            try:
                owner = functools.reduce(getattr, path, owner)
                original = getattr(owner, name)
            except AttributeError:
                if self.feature is None:
                    raise
                note_gap(self.feature, f"{target.replace(':', '.')} was not found")
                say_once(f"relight: {self.feature} is off: {target.replace(':', '.')} was not found. The run goes on.")
                return
            if original not in wrappers:
                wrappers[original] = _wrapper(original, around, undo)
                if prepare:
                    prepare(wrappers[original], original)
            setattr(owner, name, wrappers[original])
            undo.callback(_put_back, owner, name, wrappers[original], original)

        for target in self.targets:
            undo.callback(when_imported(target.partition(":")[0], functools.partial(wrap, target)))


def _wrapper(original: Function, around: Function, undo: ExitStack) -> Function:
    """Return a function that looks like `original`. Someone may keep it or wrap it, so after `undo` it does nothing."""
    active = [True]
    undo.callback(active.clear)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs) if active else original(*args, **kwargs)

    with suppress(ValueError):  # `getfullargspec` does not follow `__wrapped__`. Some builtins have no signature.
        vars(wrapper)["__signature__"] = inspect.signature(original)
    return wrapper


def _put_back(owner: Any, name: str, wrapper: Function, original: Function) -> None:
    if getattr(owner, name) is wrapper:
        setattr(owner, name, original)
