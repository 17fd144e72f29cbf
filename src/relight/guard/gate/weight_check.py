"""Noticing weights that have turned NaN or infinite, without reading them all in every step."""

from torch.optim import Optimizer

from relight.attribution.incidents import IncidentBuilder
from relight.incidents.incident import Incident
from relight.loop.listener import LoopListener
from relight.loop.tracker import LoopTracker
from relight.torch_utils.callsite import CallSite, current_site
from relight.torch_utils.finite import finiteness, read_scalars
from relight.torch_utils.modules import has_values

# An optimizer that cannot cope with its dtype or its settings shows it at once.
_FIRST_UPDATES_CHECKED = 5


class WeightCheck(LoopListener):
    """Says when the weights are worth a look: in a new optimizer's first updates, and after a snapshot has held NaN."""

    def __init__(self, loop: LoopTracker, builder: IncidentBuilder) -> None:
        self._loop, self._builder = loop, builder
        self._from_the_start: set[int] = set()  # Some are infinite on purpose, such as a CRF's forbidden transitions.
        self._updates = 0
        self._suspected = False
        self._finite_at_step: int | None = None
        self._last_update = CallSite()

    @property
    def due(self) -> bool:
        return self._updates <= _FIRST_UPDATES_CHECKED or self._suspected

    def on_optimizer(self, optimizer: Optimizer) -> None:
        self._updates = 0

    def on_update(self, optimizer: Optimizer) -> None:
        if self.due:
            self._last_update = current_site()
        self._updates += 1

    def suspect(self) -> None:
        self._suspected = True

    def note_finite(self) -> None:
        self._suspected, self._finite_at_step = False, self._loop.step

    def check(self) -> Incident | None:
        """Return an incident if weights have turned non-finite, which no skip can undo. Costs a sync."""
        parameters = list({id(item): item for item in self._loop.models.parameters if has_values(item)}.values())
        finite = read_scalars([finiteness(parameter.detach()) for parameter in parameters])
        bad = [parameter for parameter, is_finite in zip(parameters, finite, strict=True) if not is_finite]
        if not self._updates:
            self._from_the_start.update(map(id, bad))
        if bad := [parameter for parameter in bad if id(parameter) not in self._from_the_start]:
            return self._builder.of_weights(self._finite_at_step, self._last_update, bad, len(parameters))
        self.note_finite()
        return None
