"""Measuring the memory that each of the script's variables keeps alive."""
