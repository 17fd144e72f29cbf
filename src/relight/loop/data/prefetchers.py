"""Recognising libraries that take batches from a DataLoader ahead of their use, by their frames on the stack."""

import inspect
from dataclasses import dataclass

from relight.torch_utils import distributed

_ACCELERATE, _TRAINER = "/accelerate/data_loader.py", "/transformers/trainer.py"


@dataclass(frozen=True, kw_only=True)
class PrefetchStyle:
    """How the code that reads a DataLoader treats its batches. The defaults describe a plain loop."""

    ahead: bool = False  # hands a batch on only once it has the next, to know which is the last
    grouped: bool = False  # takes all the batches of an update first, and then trains on one after the other
    evaluates: bool = False  # only evaluates, though gradients are on while it fetches


def current_prefetch_style() -> PrefetchStyle:
    calls = set()
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        code = frame.f_code
        calls |= {(file, code.co_name) for file in (_ACCELERATE, _TRAINER) if code.co_filename.endswith(file)}
    fetches_for_all_ranks = (_ACCELERATE, "_fetch_batches") in calls and distributed.world_size() > 1
    ahead = (_ACCELERATE, "__iter__") in calls and not fetches_for_all_ranks
    return PrefetchStyle(
        ahead=ahead,
        grouped=ahead and (_TRAINER, "get_batch_samples") in calls,
        evaluates=(_TRAINER, "evaluation_loop") in calls,
    )
