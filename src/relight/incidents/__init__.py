"""What went wrong in a run, and the catalogue of its possible causes."""
