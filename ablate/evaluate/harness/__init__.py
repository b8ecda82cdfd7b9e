"""Benchmarks that lm-evaluation-harness plays and scores."""
