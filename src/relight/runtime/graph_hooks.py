"""Following optimizer steps that are captured in a CUDA graph. A replay calls no hook of the optimizer's."""

from typing import Any

from torch.cuda import CUDAGraph
from torch.optim import Optimizer

from relight.runtime.threads import TrainingThreads
from relight.util.patches import Function
from relight.util.weak import WeakMap, WeakSet


class GraphHooks:
    """Remembers which optimizers step in each graph, and makes each replay of such a graph a step of theirs."""

    def __init__(self, threads: TrainingThreads) -> None:
        self._threads = threads
        self._being_captured: WeakSet[Optimizer] = WeakSet()
        self._optimizers: WeakMap[CUDAGraph, WeakSet[Optimizer]] = WeakMap()

    def note_captured_step(self, optimizer: Optimizer) -> None:
        self._being_captured.add(optimizer)

    def around_capture_end(self, original: Function, graph: CUDAGraph, /, *args: Any, **kwargs: Any) -> Any:
        self._optimizers[graph], self._being_captured = self._being_captured, WeakSet()
        return original(graph, *args, **kwargs)

    def around_replay(self, original: Function, graph: CUDAGraph, /) -> None:
        if graph in self._optimizers and (optimizers := list(self._optimizers[graph])):
            self._threads.claim().steps.replay(lambda: original(graph), optimizers)
        else:
            original(graph)
