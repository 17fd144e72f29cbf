"""Noticing weights that have turned NaN or infinite, without reading them all in every step."""

from torch import Tensor
from torch.optim import Optimizer

from relight.attribution.incidents import IncidentBuilder
from relight.incidents.incident import Incident
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.torch_utils.callsite import CallSite, current_site
from relight.torch_utils.finite import finiteness, has_nan, read_scalars
from relight.torch_utils.modules import distinct, is_trainable, parameters_of
from relight.util.weak import WeakSet

# An optimizer that cannot cope with its dtype or its settings shows it at once.
_FIRST_UPDATES_CHECKED = 5


class WeightCheck(LoopListener):
    """Says when the weights are worth a look: in a new optimizer's first updates, and after a snapshot has held NaN."""

    def __init__(self, loop: LoopTracker, builder: IncidentBuilder) -> None:
        self._loop, self._builder = loop, builder
        self.spoiled = False  # under `warn`: a bad update has been let through, and no good one has followed
        self.written_off: WeakSet[Optimizer] = WeakSet()  # the optimizers of such updates
        self.gradients_unseen = False  # of the latest update, which a CUDA graph has replayed
        self._accepted: set[int] = set()  # such as a mask, or a CRF's forbidden transitions
        self._updates = 0
        self._suspected = False
        self._finite_at_step: int | None = None
        self._last_update = CallSite()

    @property
    def due(self) -> bool:
        return self._updates <= _FIRST_UPDATES_CHECKED or self._suspected

    @property
    def are_cleared(self) -> bool:
        """Whether the weights have been looked at since the last doubt, and found in order."""
        return not (self._suspected or self.spoiled)

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._accepted -= set(map(id, parameters_of(optimizer)))
        self._updates = 0

    def write_off(self, optimizer: Optimizer | None) -> None:
        """Note that a bad update has been let through. The weights that it spoils are not reported again."""
        self.spoiled = True
        if optimizer is not None:
            self.written_off.add(optimizer)
            self._accepted.update(map(id, parameters_of(optimizer)))

    def note_good_update(self, optimizer: Optimizer) -> None:
        """Note that the script has recovered, or has gone on to another model, as a sweep does."""
        self.spoiled = False
        if optimizer in self.written_off:
            self.written_off.discard(optimizer)
            self._accepted -= set(map(id, parameters_of(optimizer)))

    def on_update(self, optimizer: Optimizer) -> None:
        if self.due:
            self._last_update = current_site()
        self._updates += 1

    def suspect(self) -> None:
        self._suspected = True

    def note_finite(self) -> None:
        self._suspected, self._finite_at_step = False, self._loop.step

    def check(self, *, step_is_bad: bool = False) -> Incident | None:
        """Return an incident if weights have turned non-finite, which no skip can undo. Costs a sync.

        Infinity counts only if `step_is_bad`: as long as the loss and the gradients are finite, it may be meant.
        """
        bad = [parameter for parameter in self._non_finite() if id(parameter) not in self._accepted]
        if self._updates and (step_is_bad or any_nan(bad)) and bad:
            total = len(distinct(list(filter(is_trainable, self._loop.parameters))))
            return self._builder.of_weights(self._finite_at_step, self._last_update, bad, total, self.gradients_unseen)
        self._accepted.update(map(id, bad))
        self.note_finite()
        return None

    def _non_finite(self) -> list[Tensor]:
        parameters = distinct(list(filter(is_trainable, self._loop.parameters)))
        finite = read_scalars([finiteness(parameter) for parameter in parameters])
        return [parameter for parameter, is_finite in zip(parameters, finite, strict=True) if not is_finite]


def any_nan(parameters: list[Tensor]) -> bool:
    """Return whether any of the trainable parameters holds NaN. Costs a sync."""
    return any(read_scalars([has_nan(parameter) for parameter in filter(is_trainable, parameters)]))
