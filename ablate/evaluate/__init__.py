"""Checkpoints × benchmarks become traces and scores."""
