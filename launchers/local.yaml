# This machine: a slot for each visible GPU, or for a share of the CPU cores.
kind: local
