"""Intervals, tests and power, as pure functions."""
