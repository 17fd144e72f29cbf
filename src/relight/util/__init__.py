"""Plumbing that knows nothing of training: files, locks, processes, messages."""
