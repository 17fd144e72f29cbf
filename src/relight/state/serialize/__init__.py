"""Turning objects into JSON and tensors, and back."""
