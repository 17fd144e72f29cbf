"""Deciding what a script's training state is, without the script's help."""

import re
from collections.abc import Sequence

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from relight.loop.hand_update import HandUpdate
from relight.loop.history import TrainingHistory
from relight.loop.models import ModelRegistry
from relight.loop.tracker import LoopTracker
from relight.record.checkpoint.manifest import MAIN_MODEL
from relight.state.serialize.objects import NamedObject
from relight.torch_utils import module_compat
from relight.torch_utils.modules import (
    distinct,
    has_parameters,
    has_values,
    modules_in,
    outermost,
    parameters_in,
    parameters_of,
    unwrap,
    unwrap_optimizer,
)
from relight.torch_utils.variables import Variables, is_scheduler

_MAIN_OPTIMIZER = "optimizer"


def find_state(loop: LoopTracker, history: TrainingHistory, variables: Variables) -> list[NamedObject]:
    """Return the main model, the optimizers, other models that are trained or in a variable, schedulers and scalers."""
    leader = loop.main_optimizer
    optimizers = sorted(loop.models.optimizers, key=lambda optimizer: optimizer is not leader)
    leading = optimizers[:1] if leader is not None or history.latest is None else []
    models = _models_to_save(loop.models, history, leading, variables)
    optimizers = [optimizer for optimizer in optimizers if not isinstance(optimizer, HandUpdate)]
    fixed_names = {id(obj): MAIN_MODEL for obj in models[:1]} | {id(obj): _MAIN_OPTIMIZER for obj in optimizers[:1]}
    objects = (*models[:1], *optimizers, *models[1:], *companions_of(optimizers, loop.models, variables))
    if models and id(models[0]) not in variables:  # `restore(model=...)` then means that one, and not a newer model.
        variables = {key: variable for key, variable in variables.items() if variable[0] != MAIN_MODEL}
    return name_objects(objects, variables, {MAIN_MODEL, _MAIN_OPTIMIZER}, fixed_names)


def companions_of(optimizers: Sequence[Optimizer], models: ModelRegistry, variables: Variables) -> list[object]:
    """Return the learning rate schedulers of these optimizers, and the gradient scalers that are in use."""
    found = distinct([*(obj for _, obj in variables.values()), *models.companions])
    wanted = {id(unwrap_optimizer(optimizer)) for optimizer in optimizers}
    schedulers = [obj for obj in found if is_scheduler(obj) and id(unwrap_optimizer(vars(obj)["optimizer"])) in wanted]
    parts = {id(part) for scheduler in schedulers for part in module_compat.inner_schedulers(scheduler)}
    scalers = [obj for obj in found if issubclass(type(obj), GradScaler) and vars(obj).get("_enabled") and optimizers]
    return [obj for obj in (*schedulers, *scalers) if id(obj) not in parts]


def name_objects(
    objects: Sequence[object], variables: Variables, taken: set[str], fixed_names: dict[int, str] | None = None
) -> list[NamedObject]:
    """Name each object's file after its variable or its class, unless its id has a fixed name."""
    state: list[NamedObject] = []
    for obj in objects:
        variable = _variable_of(obj, variables)
        name = (fixed_names or {}).get(id(obj)) or unique_file_name(variable or _word_for(obj), taken)
        # `model` and `trainer.model` may be two objects. A restore could ask for neither if both went by that name.
        is_repeated = any(named.variable == variable for named in state)
        state.append(NamedObject(name, obj, None if is_repeated else variable))
    return state


def file_name_for(variable: str) -> str:
    """Return the letters, digits and underscores that name a variable's file. The result may be empty."""
    return re.sub(r"\W+", "_", variable).strip("_")[:60]


def unique_file_name(variable: str, taken: set[str]) -> str:
    """Return a file name that is not in `taken`, whatever its case, and add it there."""
    base = name = file_name_for(variable) or "object"
    number = 1
    while name.lower() in taken:
        number += 1
        name = f"{base}_{number}"
    taken.add(name.lower())
    return name


def _word_for(obj: object) -> str:
    return "scheduler" if is_scheduler(obj) else "scaler" if isinstance(obj, GradScaler) else type(obj).__name__.lower()


def _models_to_save(
    models: ModelRegistry, history: TrainingHistory, leading: list[Optimizer], variables: Variables
) -> list[nn.Module]:
    """Return the models, the most important first, less any whose parameters all belong to earlier ones."""
    # The variables count too, because gc.freeze() hides objects from a search of the heap.
    roots = [unwrap(root) for root in models.roots]
    inside = {id(module) for root in roots for module in modules_in(root)}
    others = [obj for _, obj in variables.values() if issubclass(type(obj), nn.Module) and id(obj) not in inside]
    roots += filter(has_parameters, outermost(others))
    led, trained = _ids_of(leading), _ids_of(models.optimizers)
    inner = [found for root in roots if (found := _model_inside(root, trained, variables)) is not None]
    candidates = distinct([*inner, *roots])
    last_steps = {id(model): history.last_step_of(model) for model in candidates}

    def importance(model: nn.Module) -> tuple[object, ...]:
        called_model, weights = _variable_of(model, variables) == MAIN_MODEL, parameters_in(model)
        led_size, trained_size = (sum(_size(one) for one in weights if id(one) in ids) for ids in (led, trained))
        last_step = last_steps[id(model)]
        by_training = last_step is not None, called_model and bool(led_size), led_size, last_step or 0, trained_size
        return *by_training, called_model, id(model) in variables, sum(map(_size, weights))

    kept, covered = [], set[int]()
    for model in sorted(candidates, key=importance, reverse=True):
        own = set(map(id, weights := parameters_in(model)))
        is_at_hand = (id(model) in variables and any(map(has_values, weights))) or last_steps[id(model)] is not None
        if (own & trained or (is_at_hand and model not in models.set_aside)) and not own <= covered:
            kept.append(model)
            covered |= own
    return kept


def _variable_of(obj: object, variables: Variables) -> str | None:
    return variables[id(obj)][0] if id(obj) in variables else None


def _ids_of(optimizers: list[Optimizer]) -> set[int]:
    return {id(parameter) for optimizer in optimizers for parameter in parameters_of(optimizer)}


def _size(parameter: Tensor) -> int:
    return 0 if nn.parameter.is_lazy(parameter) else parameter.numel()


def _model_inside(root: nn.Module, trained: set[int], variables: Variables) -> nn.Module | None:
    """Return the variable `model` inside `root` if `root` only adds what is not trained, as a loss or an average."""
    for module in modules_in(root)[1:]:
        if _variable_of(module, variables) == MAIN_MODEL:
            own, whole = set(map(id, parameters_in(module))), set(map(id, parameters_in(root)))
            if own == whole or (own & trained and whole & trained <= own):
                return module
    return None
