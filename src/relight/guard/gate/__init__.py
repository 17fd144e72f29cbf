"""The gate: the check before each update."""
