"""The guarded ops: kernels that keep bad values from the real ones."""
