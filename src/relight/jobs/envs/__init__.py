"""The Python environment that a job trains in."""
