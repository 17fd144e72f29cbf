"""The interface of a check."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.optim import Optimizer

from relight.attribution.names import covering
from relight.health.worker_seeds import WorkerSeeds
from relight.loop.listener import Verdict
from relight.loop.tracker import LoopTracker


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What a check has found. One that `is_bug` almost surely becomes a warning, and any other a note in the report."""

    summary: str
    cure: str
    is_bug: bool
    module: str | None = None
    step: int | None = None  # at which it began, if that is known


@dataclass(kw_only=True)
class Observed:
    """What all checks may look at."""

    loop: LoopTracker
    worker_seeds: WorkerSeeds
    attempt: Callable[[], str]  # Its name keeps the keys of restarts apart in a store that outlasts them.
    verdict: Verdict | None = None  # the latest that has been read

    def names_of(self, parameters: list[Tensor]) -> list[str]:
        """Return the fewest modules and parameters that stand for these."""
        names = self.loop.models.parameter_names()
        nameless = [f"a tensor of shape {tuple(each.shape)}" for each in parameters if id(each) not in names]
        return covering([names[id(each)] for each in parameters if id(each) in names], names.values()) + nameless


class Check:
    """Looks for one fault in the training by one optimizer, and keeps `finding` up to date.

    It must keep neither the optimizer nor a model alive, and should wait for the device only once it has a suspect.
    """

    name: ClassVar[str]  # that of its cause
    on_all_ranks: ClassVar[bool] = False
    needs_all_gradients: ClassVar[bool] = False  # Under ZeRO a rank sees only its share.

    def __init__(self, observed: Observed) -> None:
        self.observed = observed
        self.finding: Finding | None = None
        self.has_suspect = False  # Setting it asks for an early next inspection, to confirm the suspect.

    def inspect(self, optimizer: Optimizer) -> None:
        """Look closely, right after an update. This is called at a few early ones, and then ever more rarely."""

    def on_backward(self, optimizer: Optimizer) -> None:
        """Look before a backward pass. This is called only between an inspection and the optimizer's next update."""

    def on_update(self, optimizer: Optimizer) -> None:
        """Look after every update of the optimizer, which has to be cheap."""

    def on_end(self) -> None:
        """Look a last time, when the script has ended well."""
