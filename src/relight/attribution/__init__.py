"""Naming the module, the line, the value and the sample behind an incident."""
