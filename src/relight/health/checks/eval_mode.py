"""The check for a module that is trained in eval mode."""

import inspect
from collections.abc import Iterator

from torch import nn
from torch.optim import Optimizer

from relight.health.checks.base import Check, Finding, Observed
from relight.torch_utils import module_compat
from relight.torch_utils.modules import in_training_mode, joined, modules_in, parameters_in, parameters_of, unwrap
from relight.util.format import listed


class LeftInEvalMode(Check):
    """Finds a trained module in eval mode, whose dropout or batch norm is therefore off.

    One that was in training mode before was most likely left so by an evaluation. Otherwise it may be meant.
    """

    name = "left-in-eval-mode"

    def __init__(self, observed: Observed) -> None:
        super().__init__(observed)
        self._once_training: set[int] = set()
        self._suspects: set[int] = set()

    def inspect(self, optimizer: Optimizer) -> None:
        trained = {id(each) for each in parameters_of(optimizer) if each.grad is not None}
        found = [pair for root in self.observed.loop.models.roots for pair in self._in_eval_mode(unwrap(root), "")]
        found = [(path, each) for path, each in found if not trained.isdisjoint(map(id, parameters_in(each)))]
        found = [(path, each) for path, each in found if _switched_off_in(each)]
        confirmed = [(path, each) for path, each in found if id(each) in self._suspects]
        self._suspects, self.has_suspect = {id(each) for _, each in found}, len(found) > len(confirmed)
        self.finding = self._describe(confirmed) if confirmed else None

    def _in_eval_mode(self, module: nn.Module, path: str) -> Iterator[tuple[str, nn.Module]]:
        """Yield the outermost modules that are in eval mode with all their parts. A norm alone is frozen on purpose."""
        children = module_compat.own_children(module)
        if in_training_mode(module):
            self._once_training.add(id(module))
        elif children and not any(map(in_training_mode, modules_in(module))):
            yield path, module
            return
        for name, child in children:
            yield from self._in_eval_mode(child, joined(path, name))

    def _describe(self, found: list[tuple[str, nn.Module]]) -> Finding:
        left = [(path, each) for path, each in found if id(each) in self._once_training]
        paths = [path or f"the model ({type(each).__name__})" for path, each in left or found]
        layers = list(dict.fromkeys(kind for _, each in left or found for kind in _switched_off_in(each)))
        return Finding(
            summary=f"Training goes on with {listed(paths)} in eval mode, so its {listed(layers)} layers act as in an "
            f"evaluation.{' It was in training mode before.' if left else ''}",
            cure=f"Call model.train() {'after each evaluation' if left else 'first, unless this is meant'}.",
            is_bug=bool(left),
            module=(left or found)[0][0] or None,
        )


def _switched_off_in(module: nn.Module) -> list[str]:
    """Return the types of the layers that act differently in eval mode."""
    return [type(each).__name__ for each in modules_in(module) if _depends_on_mode(each)]


def _depends_on_mode(layer: nn.Module) -> bool:
    kind, attributes = type(layer), module_compat.attributes_of(layer)
    if attributes.get("track_running_stats") or ("Dropout" in kind.__name__ and attributes.get("p")):
        return True
    code = getattr(inspect.getattr_static(kind, "forward", None), "__code__", None)
    return not kind.__module__.startswith("torch.") and code is not None and "training" in code.co_names
