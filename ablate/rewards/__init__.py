"""Weights and curricula, as pure functions."""
