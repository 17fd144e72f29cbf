"""Deciding what a script's training state is, without the script's help."""

import re

from torch import nn
from torch.optim import Optimizer

from relight.loop.models import ModelRegistry
from relight.record.checkpoint.manifest import MAIN_MODEL
from relight.state.serialize.objects import NamedObject
from relight.torch_utils.modules import has_parameters, outermost, parameters_of, unwrap

Variables = dict[int, tuple[str, nn.Module | Optimizer]]  # the script's variable and its value, by the value's id

_MAIN_OPTIMIZER = "optimizer"


def find_state(models: ModelRegistry, leader: Optimizer | None, variables: Variables) -> list[NamedObject]:
    """Return the main model, the optimizers (`leader` first), then other models that are trained or in a variable."""
    optimizers = sorted(models.optimizers, key=lambda optimizer: optimizer is not leader)
    found = _models_to_save(models, optimizers, variables)
    fixed_names = {id(obj): MAIN_MODEL for obj in found[:1]} | {id(obj): _MAIN_OPTIMIZER for obj in optimizers[:1]}
    state: list[NamedObject] = []
    taken = {MAIN_MODEL, _MAIN_OPTIMIZER}
    for obj in (*found[:1], *optimizers, *found[1:]):
        variable = _variable_of(obj, variables)
        name = fixed_names.get(id(obj)) or _unique_file_name(variable or type(obj).__name__.lower(), taken)
        # `model` and `trainer.model` may be two objects. A restore could ask for neither if both went by that name.
        is_repeated = any(named.variable == variable for named in state)
        state.append(NamedObject(name, obj, None if is_repeated else variable))
    return state


def file_name_for(variable: str) -> str:
    """Return the letters, digits and underscores that name a variable's file. The result may be empty."""
    return re.sub(r"\W+", "_", variable).strip("_")[:60]


def _models_to_save(models: ModelRegistry, optimizers: list[Optimizer], variables: Variables) -> list[nn.Module]:
    """Return the models, the most important first, less any whose parameters all belong to earlier ones."""
    # The variables count too, because gc.freeze() hides objects from a search of the heap.
    roots = [unwrap(root) for root in models.roots]
    inside = {id(module) for root in roots for module in root.modules()}
    others = [obj for _, obj in variables.values() if isinstance(obj, nn.Module) and id(obj) not in inside]
    roots += filter(has_parameters, outermost(others))
    candidates = dict.fromkeys(_without_wrapper(root, variables) for root in roots)

    def importance(model: nn.Module) -> tuple[object, ...]:
        called_model = _variable_of(model, variables) == MAIN_MODEL
        leading, trained = _trained_size(model, optimizers[:1]), _trained_size(model, optimizers)
        size = sum(map(_size, model.parameters()))
        return called_model and bool(leading), leading, trained, called_model, id(model) in variables, size

    kept, covered = [], set[int]()
    for model in sorted(candidates, key=importance, reverse=True):
        own = set(map(id, model.parameters()))
        is_wanted = _trained_size(model, optimizers) or (id(model) in variables and model not in models.set_aside)
        if is_wanted and not own <= covered:
            kept.append(model)
            covered |= own
    return kept


def _variable_of(obj: object, variables: Variables) -> str | None:
    return variables[id(obj)][0] if id(obj) in variables else None


def _trained_size(model: nn.Module, optimizers: list[Optimizer]) -> int:
    """Return how many of the model's weights these optimizers update."""
    updated = {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}
    return sum(_size(parameter) for parameter in model.parameters() if id(parameter) in updated)


def _size(parameter: nn.Parameter) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()


def _without_wrapper(root: nn.Module, variables: Variables) -> nn.Module:
    """Return the variable `model` inside `root` if `root` adds no parameters to it, as a loss does. Else `root`."""
    inner = (module for module in root.modules() if _variable_of(module, variables) == MAIN_MODEL)
    return next((module for module in inner if len(list(module.parameters())) == len(list(root.parameters()))), root)


def _unique_file_name(variable: str, taken: set[str]) -> str:
    """Return a file name that is not in `taken`, whatever its case, and add it there."""
    base = name = file_name_for(variable) or "object"
    number = 1
    while name.lower() in taken:
        number += 1
        name = f"{base}_{number}"
    taken.add(name.lower())
    return name
