"""Diagnosis without torch: the root cause in a log, and whether a set-up can use its GPU."""
