"""Keeping bad values from the device (the guarded ops) and from the weights (the gate)."""
