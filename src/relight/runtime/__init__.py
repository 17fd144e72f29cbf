"""The training process: starting the script, joining the parts of the protection, saving, and shutting down."""
