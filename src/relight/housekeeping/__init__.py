"""Listing the runs on disk, and freeing their space."""
