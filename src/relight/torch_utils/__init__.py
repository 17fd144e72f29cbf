"""Helpers for torch that know nothing of the training loop, and all of torch's private names."""
