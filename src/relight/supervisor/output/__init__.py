"""Passing the trainer's output on, and keeping a copy."""
