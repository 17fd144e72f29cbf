"""Recognising an allocation that failed, and reading what the script was doing."""

import linecache
import re
import traceback
from dataclasses import dataclass
from types import FrameType

import torch
from torch import nn

from relight.diagnose.logs.gpu_memory import sizes_in
from relight.incidents.causes.catalogue import cause_of_error
from relight.incidents.incident import Phase
from relight.loop.tracker import LoopTracker
from relight.torch_utils.callsite import is_script, running_frames, site_of_traceback
from relight.torch_utils.modules import distinct, in_training_mode, parameters_in

_ON_DEVICE, _ON_HOST = "gpu-out-of-memory", "host-out-of-memory"
_EVALUATING = re.compile(r"(^|_)(eval|evaluat(e|ion)|val|valid|validat(e|ion)|predict|infer|inference)(_|$)|^test$")


@dataclass(frozen=True, kw_only=True)
class OomContext:
    """What the script was doing when an allocation failed."""

    on_host: bool
    sizes: dict[str, float]  # from the allocator's message
    phase: Phase | None
    models: list[nn.Module]  # that are trained or being called
    outer_frames: list[FrameType]  # outermost first, up to the call of the model
    inner_frames: list[FrameType]
    fresh_from: int  # the first autograd node of the present batch
    evaluating: bool
    names_in_use: set[str]  # on the script's lines that were running
    names_in_code: set[str]  # anywhere in the functions that were running
    rows: int | None
    in_run_backward: bool = False
    can_halve: bool = True  # False where `run.backward` has made the batch smaller already


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, (torch.OutOfMemoryError, MemoryError)):
        return True
    return isinstance(error, RuntimeError) and _by_wording(error) in (_ON_DEVICE, _ON_HOST)


def cause_of(error: BaseException) -> str:
    return _ON_HOST if isinstance(error, MemoryError) or _by_wording(error) == _ON_HOST else _ON_DEVICE


def context_of(error: BaseException, loop: LoopTracker, fresh_from: int, trained_in_eval_mode: set[int]) -> OomContext:
    site, lines = site_of_traceback(error.__traceback__), list(traceback.walk_tb(error.__traceback__))
    unwound = [frame for frame, _ in lines]
    frames = list(dict.fromkeys([*running_frames(), *unwound]))
    inner = next((depth for depth, frame in enumerate(frames) if frame in unwound and _is_torchs(frame)), len(frames))
    running = (linecache.getline(frame.f_code.co_filename, line) for frame, line in lines if is_script(frame))
    batch = loop.batches.latest
    loop.models.search()
    trained = set(map(id, loop.models.parameters))
    models = [model for model in loop.models.roots if not trained.isdisjoint(map(id, parameters_in(model)))]
    return OomContext(
        on_host=cause_of(error) == _ON_HOST,
        sizes=sizes_in(str(error)),
        phase=site.phase,
        models=distinct([*models, *site.modules[-1:]]),
        outer_frames=frames[:inner],
        inner_frames=frames[inner:],
        fresh_from=fresh_from,
        evaluating=site.phase in ("forward", None) and _is_evaluating(site.modules, frames, loop, trained_in_eval_mode),
        names_in_use={name for line in running for name in re.findall(r"\w+", line)},
        names_in_code={name for frame in frames if is_script(frame) for name in frame.f_code.co_names},
        rows=len(batch.samples) if batch and batch.samples else None,
    )


def _by_wording(error: BaseException) -> str:
    return cause_of_error(f"{type(error).__name__}: {error}").name


def _is_torchs(frame: FrameType) -> bool:
    """Return whether the frame begins a pass or an update. A decorator such as `torch.autocast` does not."""
    return str(frame.f_globals.get("__name__")).startswith(("torch.nn.", "torch.autograd.", "torch.optim."))


def _is_evaluating(modules: list[nn.Module], frames: list[FrameType], loop: LoopTracker, exempt: set[int]) -> bool:
    """Guess whether the script is evaluating: from its functions' names, the model's mode, or an untrained loader.

    `exempt` has the ids of the models that the script trains in eval mode.
    """
    functions = [frame.f_code for frame in frames if is_script(frame)]
    trains = [bool({"backward", "step"} & set(code.co_names)) for code in functions]
    if any(_EVALUATING.search(code.co_name) and not any(trains[depth:]) for depth, code in enumerate(functions)):
        return True
    if any(not in_training_mode(model) and id(model) not in exempt for model in modules[-1:] or loop.models.roots):
        # Transformers hands a model out in eval mode, and some are fine-tuned like that.
        calls = {name for code in functions for name in code.co_names}
        if loop.step or "eval" in calls or "backward" not in calls:
            return True
    iterator = loop.batches.latest.loader.iterator() if loop.batches.latest else None
    return bool(loop.step and iterator is not None and not loop.batches.has_trained_on(iterator))
