"""Noticing a run that fails without an error: its loss diverges, or it does not learn."""
