"""Tests of a design on groups sampled from its start policy. Only the worker process imports torch."""

# Allocations between two garbage collections. At Python's pace they take a fifth of a check's few seconds.
RARELY = 500_000
