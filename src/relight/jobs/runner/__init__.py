"""What runs inside a job's allocation."""
