"""Copying the training state into shared memory."""
