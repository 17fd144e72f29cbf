"""The record of each step's memory, the leak finder, the report of an OOM, and `relight.summary`."""
