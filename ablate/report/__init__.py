"""Collect, compare and render results. Reports only read data, and run no one's code."""
