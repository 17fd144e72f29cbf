"""The decision whether a series of losses has diverged."""

import math
import random

import pytest

from relight.health.divergence.detector import Change, DivergenceDetector, Reading


def learning(steps, start=2.3, floor=0.2, half_life=20):
    return [floor + (start - floor) * 0.5 ** (step / half_life) for step in range(steps)]


def outcome(losses, growth, *, seed, no_measure=False):
    """The changes that were seen, with the rise at the end. `growth` is that of the weights from step 100 on."""
    noise, detector, changes = random.Random(seed), DivergenceDetector(lambda: no_measure), []
    for step, loss in enumerate(losses):
        factor = growth[min(step - 100, len(growth) - 1)] if step >= 100 else 1
        if detector.add(step, Reading(loss * noise.lognormvariate(0, 0.1), growth=factor)) is Change.DIVERGES:
            changes.append(step)
    return changes + [len(losses)] * detector.conclude(), detector.rise


CALM = learning(100)
DIVERGING = {
    "explodes": (CALM + [0.3 * 5**step for step in range(12)], [1, 2]),
    "explodes, and the weights' norm hardly moves": (CALM + [0.3 * 5**step for step in range(12)], [1]),
    "climbs to a plateau": (CALM + [min(36, 0.3 * 1.4**step) for step in range(100)], [1, 3]),
    "climbs slowly": (CALM + [0.3 * 1.01**step for step in range(1200)], [1, 3]),
    "jumps with its weights": (CALM + [40] * 100, [20]),
    "one batch spoils the weights": (CALM + [1e6] + [200] * 100, [1, 30]),
    "collapses to chance": (CALM + [3, 900, 400, 20] + [2.3] * 100, [2, 10]),
    "falls far too slowly": (CALM + [1e6 * 0.995**step for step in range(200)], [50]),
    "the run ends while it rises": ([*CALM, 1, 20, 90], [2]),
    "overflows": ([*CALM, 1e9, math.inf], [1]),
    "a likelihood below 0 explodes": (learning(100, 1, -2) + [10.0**step for step in range(9)], [1, 5]),
}
HEALTHY = {
    "learns": (learning(1000), [1.1]),
    "one odd batch": (CALM + [1e7] + [0.3] * 100, [1]),
    "ends on an odd batch": ([*CALM, 1e7], [1]),
    "a spike that passes": (CALM + [5, 50, 200, 60, 9, 2] + [0.3] * 100, [2]),
    "a spike that is on its way down": ([*CALM, 5, *learning(200, 500, 0.25, 6)], [2]),
    "a new fold": (CALM * 5, [0.5]),
    "a warm restart": (CALM + learning(100, 3, 0.2, 10) * 4, [1.5]),
    "new labels": (CALM + learning(300, 25, 0.2, 40), [1, 2]),
    "a task on another scale": (CALM + learning(900, 1e6, 1e4, 30), [1, 40]),
    "a harder task": (CALM + [1.5] * 900, [1, 2]),
    "begins at 0": ([1e-9 * 2 ** min(step, 25) for step in range(300)], [1]),
    "changes its sign and grows": ([(-1) ** step * (1 + step / 4) for step in range(500)], [3]),
}


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("name", DIVERGING)
def test_it_diverges_once(name, seed):
    changes, rise = outcome(*DIVERGING[name], seed=seed)
    assert len(changes) == 1
    assert rise.has_diverged
    assert rise.good_step >= 99
    assert abs(DIVERGING[name][0][rise.good_step]) < 6 * CALM[0]


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.parametrize("name", HEALTHY)
def test_no_alarm(name, seed):
    assert outcome(*HEALTHY[name], seed=seed)[0] == []


@pytest.mark.parametrize(("name", "count"), [("climbs to a plateau", 0), ("collapses to chance", 0), ("explodes", 1)])
def test_a_loss_that_is_no_measure_counts_only_if_it_explodes(name, count):
    assert len(outcome(*DIVERGING[name], seed=0, no_measure=True)[0]) == count


def test_a_loss_may_come_back():
    changes, rise = outcome(CALM + [40] * 100 + [0.25] * 30, [20], seed=0)
    assert (len(changes), rise) == (1, None)


@pytest.mark.parametrize(("sign", "good_step"), [("rate", 90), ("gradient", 93), ("old rate", 109), ("none", 109)])
def test_the_good_step_lies_before_the_first_sign(sign, good_step):
    detector = DivergenceDetector()
    for step in range(120):
        rate = 1.0 if step >= {"rate": 90, "old rate": 20}.get(sign, math.inf) else 0.1
        gradient = 10.0 if sign == "gradient" and step >= 94 else 1.0
        detector.add(step, Reading(1.0 if step < 110 else 9.0 ** (step - 109), gradient), rate)
    assert (detector.rise.has_diverged, detector.rise.good_step) == (True, good_step)


def test_after_a_resumed_divergence_is_over_the_coming_losses_set_the_level():
    detector = DivergenceDetector()
    detector.resume_diverged(good_step=60, level=1.0)
    changes = [detector.add(step, Reading(0.5)) for step in range(100, 115)]
    assert changes[-1] is Change.SETTLES
    assert detector.add(115, Reading(1.5)) is None
    assert detector.rise is None


def test_a_second_divergence_is_not_dated_by_the_signs_of_the_first():
    detector = DivergenceDetector()
    for step, loss in enumerate([1] * 21 + [1e4, 1e6, 1e8, 1e10] + [1] * 38 + [1e4]):
        detector.add(step, Reading(loss, growth=2), learning_rate=2 if step in (20, 62) else 0.01)
        assert detector.has_diverged or step != 24
    assert detector.rise.good_step == 62
