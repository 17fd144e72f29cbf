"""The code that a job runs: a copy of it, or a record that shows when it has changed."""
