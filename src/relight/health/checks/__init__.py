"""The checks for a run that does not learn."""
