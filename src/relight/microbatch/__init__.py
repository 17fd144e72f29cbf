"""`run.backward`: splitting a batch that does not fit into micro-batches."""
