"""Noticing a loss that has blown up and stays there, and describing how that began."""
