# Weights & Biases: one run for each run, grouped by arm. tracking.mode=offline needs no account or network.
backend: wandb
project: ablate
