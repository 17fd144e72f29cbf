"""Running a failed step again in forks of the trainer, to find the sample, the op or the write behind it."""
