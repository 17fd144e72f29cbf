"""Jobs on this machine, on Slurm or on Kubernetes, their data, and the bundle for support. Imports no torch."""
