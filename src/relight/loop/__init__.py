"""Following the script's training loop: its phase, its step count, its models and its batches."""
