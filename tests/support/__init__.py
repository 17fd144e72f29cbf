"""What the tests share."""

from pathlib import Path

SITE = Path(__file__).resolve().parent / "site"
"""With this folder on PYTHONPATH, a process gets its stand-in for a GPU as soon as it imports torch."""
