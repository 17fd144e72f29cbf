"""Advice on the policies for a bad batch."""

from relight.incidents.advice import Advice, Need

SKIP_ADVICE = Advice.when(Need.POLICY, "To drop such batches and go on: {skip}")
NO_SKIP_ADVICE = Advice.when(
    Need.POLICY,
    "The policy skip drops only a training step's update. This op ran outside a step, as in an evaluation, where "
    "going on would give a wrong result: mend the value there too.",
)
WARN_ADVICE = Advice.when(Need.POLICY, "If the script recovers by itself, or is a sweep, let it go on: {warn}")
