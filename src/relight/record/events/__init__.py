"""The run's event log: appending to it, and reading the run's state from it."""
