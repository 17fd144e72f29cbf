"""Saving and resuming the state of several ranks."""
