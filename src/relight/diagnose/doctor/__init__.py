"""A set-up (GPUs, driver, Python, torch), read from a machine or a pasted report, and what is wrong with it."""
