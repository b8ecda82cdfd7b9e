"""Gets a plan's jobs executed: on local slots or on SLURM, both through submitit."""
