"""The trainer's side of `relight replay`: running the failing step again on the CPU."""
