"""The SLURM launcher: an array for each stage, and a last job that resubmits or writes the table."""
