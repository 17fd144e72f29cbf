"""Running a failed step again in forks of the trainer, to find the sample, the op or the write behind it.

With forks, each trial starts from the same state, and the script's set-up runs only once.
"""
