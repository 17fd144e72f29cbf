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
    *(
        Cause(name=name, title=title, advice=(advice,))
        for name, title, advice in (
            (
                "not-in-optimizer",
                "parameters are in no optimizer",
                "Give the optimizer every parameter that is to learn.",
            ),
            ("no-gradient", "parameters get no gradient", "Look for detach() or no_grad between them and the loss."),
            ("gradients-never-cleared", "gradients are never cleared", "Call optimizer.zero_grad() in each step."),
            ("updates-round-away", "updates round away in 16 bits", "Keep the trained weights in float32."),
            (
                "replicas-drifted",
                "the ranks' models have drifted apart",
                "Train through DDP's wrapper, not its module.",
            ),
            ("same-randomness-in-workers", "the loader's workers repeat random numbers", "Seed each worker by itself."),
            ("same-order-each-epoch", "every epoch has the same order", "Call sampler.set_epoch(epoch)."),
            ("left-in-eval-mode", "a model is trained in eval mode", "Call model.train() after each evaluation."),
        )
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
