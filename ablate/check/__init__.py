"""Tests of a design on groups sampled from its start policy. Only the worker process imports torch."""
