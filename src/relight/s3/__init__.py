"""Stages data from S3, and mirrors checkpoints to it. Only `location` and `targets` work without the s3 extra."""
