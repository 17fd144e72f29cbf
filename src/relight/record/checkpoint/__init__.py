"""Checkpoints on disk: their format, and writing them without torch."""
