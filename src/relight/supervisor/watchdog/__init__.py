"""Detecting and explaining hangs."""
