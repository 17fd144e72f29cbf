"""Causes of a run that raises no error, and does not learn. A log shows them mostly in its figures."""

from relight.incidents.causes.schema import Cause, sure

ROWS = (
    Cause(
        name="no-learning-signal",
        title="the loss and the gradients are zero",
        patterns=(sure("All labels in your dataset are -100"),),
        advice=(
            "Look at the labels of one batch: if truncation or the prompt's mask has made all of them -100, the loss "
            "is 0 and nothing is trained.",
            "In reinforcement learning, check that the rewards within a group differ, and that some completions end.",
        ),
    ),
    Cause(
        name="learning-rate-zero",
        title="the learning rate is zero",
        advice=("Give the scheduler the run's number of optimizer steps, and step it once for each of them.",),
    ),
    Cause(
        name="divergence",
        title="the loss has diverged",
        advice=(
            "Go back to a checkpoint from before the rise, with a lower learning rate or a longer warm-up.",
            "Clip the gradients, and look at the batches just before the rise.",
        ),
    ),
)
