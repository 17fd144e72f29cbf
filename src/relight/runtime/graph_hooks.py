"""Following backward passes and optimizer steps that are captured in a CUDA graph. A replay calls no hook."""

from typing import Any

from torch.cuda import CUDAGraph
from torch.optim import Optimizer

from relight.loop.listener import GraphContent
from relight.runtime.threads import TrainingThreads
from relight.torch_utils import compat, cuda
from relight.util.patches import Function
from relight.util.weak import WeakMap


class GraphHooks:
    """Remembers what each graph holds, and makes each of its replays that part of a training step."""

    def __init__(self, threads: TrainingThreads) -> None:
        self._threads = threads
        self._being_captured = GraphContent()
        self._contents: WeakMap[CUDAGraph, GraphContent] = WeakMap()

    def note_captured_backward(self) -> None:
        self._being_captured.has_backward = True

    def note_captured_step(self, optimizer: Optimizer, *, scaled: bool) -> None:
        optimizers = self._being_captured.optimizers
        optimizers[optimizer] = scaled or (optimizer in optimizers and optimizers[optimizer])

    def around_capture_end(self, original: Function, graph: CUDAGraph, /, *args: Any, **kwargs: Any) -> Any:
        self._being_captured.afterwards = cuda.take_calls_after_graph()
        self._contents[graph], self._being_captured = self._being_captured, GraphContent()
        return original(graph, *args, **kwargs)

    def around_replay(self, original: Function, graph: CUDAGraph, /) -> None:
        content = self._contents[graph] if graph in self._contents else GraphContent()

        def replay() -> None:
            original(graph)
            with compat.no_torch_function():
                cuda.call_after_graph(content.afterwards)

        if content.optimizers:
            self._threads.claim().steps.replay(replay, content)
            return
        if content.has_backward and not compat.in_backward():  # Autograd itself replays those of graphed callables.
            compat.unobserved(self._threads.claim().loop.begin_backward, [], by_hand=False)
        replay()
