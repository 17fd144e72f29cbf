"""The ways to start one attempt of a run."""
