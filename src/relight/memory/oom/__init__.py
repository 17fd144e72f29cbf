"""Explaining an allocation that failed."""
