"""Collects, compares and renders results. It only reads, and runs no one's code."""
