"""The catalogue of causes, one module for each subject."""
