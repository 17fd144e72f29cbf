"""The back end for Slurm. It needs no accounting: state comes from squeue and from the run folder."""
