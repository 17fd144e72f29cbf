"""Describing how a divergence began: the learning rate, the batches, and the layers whose gradients grew first."""

import math
from collections import defaultdict, deque
from statistics import median
from typing import Any, NamedTuple

from relight.attribution.names import layer_of
from relight.health.divergence.detector import Rise
from relight.incidents.incident import Incident
from relight.loop.data.batches import samples_of
from relight.loop.listener import GradientSizes
from relight.loop.models import ModelRegistry
from relight.util.format import listed, samples_named

_STEPS_BEFORE, _STEPS_AFTER = 72, 8
_GREW = 3  # times a gradient's usual size
_MAX_LAYERS = 3


class StepFacts(NamedTuple):
    """The raw facts of a step."""

    step: int
    learning_rate: float
    keys: Any  # what the sampler gave for its batch
    gradients: GradientSizes | None


class OnsetRecord:
    """Keeps the facts of the last few steps, and during a rise those around its beginning."""

    def __init__(self, models: ModelRegistry) -> None:
        self._models = models
        self._steps: deque[StepFacts] = deque(maxlen=_STEPS_BEFORE + _STEPS_AFTER)

    def add(self, facts: StepFacts, rise: Rise | None) -> None:
        if rise is None or facts.step < rise.step + _STEPS_AFTER:
            self._steps.append(facts)

    def forget_after(self, step: int) -> None:
        while self._steps and self._steps[-1].step >= step:
            self._steps.pop()

    def describe(self, rise: Rise, step: int) -> Incident:
        """Return the incident for a rise that has lasted until `step`."""
        peak = max(rise.first.loss, rise.peak)
        since = "" if rise.losses[-1] == peak else f", and is {rise.losses[-1]:.3g}"
        summary = f"The loss was about {rise.usual:.3g} up to step {rise.step - 1}. "
        summary += f"By step {step} it has reached {peak:.3g}{since}."
        # The first sign comes from its own batch, or from the update before it.
        suspects = [facts for facts in self._steps if rise.good_step <= facts.step <= rise.good_step + 1]
        batches = {facts.step: samples for facts in suspects if (samples := samples_of(facts.keys))}
        details = [*self._learning_rate(rise)]
        details += [f"The batch of step {number} held {samples_named(samples)}." for number, samples in batches.items()]
        layers = self._layers(rise)
        if layers:
            details.append(f"The gradients grew first in {listed([text for _, text in layers])}.")
        samples = [sample for each in batches.values() for sample in each]
        return Incident(
            cause="divergence",
            step=rise.good_step,
            module=layers[0][0] if layers else None,
            samples=samples or None,
            samples_exact=False if samples else None,
            summary=summary,
            details=details,
        )

    def _learning_rate(self, rise: Rise) -> list[str]:
        rates = [facts for facts in self._steps if facts.step <= rise.step and not math.isnan(facts.learning_rate)]
        if not rates:
            return []
        latest = [facts for facts in rates if facts.step >= rise.good_step] or rates[-1:]
        highest = max(latest, key=lambda facts: facts.learning_rate)
        lower = [each for each in rates if each.step < highest.step and each.learning_rate < highest.learning_rate / 2]
        before = f", up from {lower[-1].learning_rate:.3g} at step {lower[-1].step}" if lower else ""
        return [f"The learning rate was {highest.learning_rate:.3g} at step {highest.step}{before}."]

    def _layers(self, rise: Rise) -> list[tuple[str, str]]:
        """Return the layers whose gradients grew first, and of those the most, each with the words for that."""
        known = [(facts.step, facts.gradients) for facts in self._steps if facts.gradients]
        series: dict[int, list[tuple[int, float]]] = defaultdict(list)
        for step, gradients in known:
            if gradients.are_norms == known[-1][1].are_norms:
                for parameter, size in zip(gradients.parameters, gradients.sizes, strict=True):
                    series[parameter].append((step, size))
        names = self._models.parameter_names()
        growths = [
            (*growth, layer_of(names[key])) for key in series if key in names and (growth := _growth(series[key], rise))
        ]
        layers: dict[str, str] = {}
        for step, factor, layer in sorted(growths, key=lambda growth: (growth[0], -growth[1])):
            layers.setdefault(layer, f"{layer} ({factor:.3g} times, at step {step})")
        return list(layers.items())[:_MAX_LAYERS]


def _growth(sizes: list[tuple[int, float]], rise: Rise) -> tuple[int, float] | None:
    """Return the step and the factor with which a gradient began the growth that it had when the loss rose."""
    usual = median([size for step, size in sizes if step <= rise.good_step] or [0])
    began = None
    for step, size in sizes if usual else ():
        began = (began or (step, size / usual)) if size > _GREW * usual else None
        if began and step >= rise.step:
            return began
    return None
