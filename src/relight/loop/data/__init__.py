"""Following the batches that DataLoaders give."""
