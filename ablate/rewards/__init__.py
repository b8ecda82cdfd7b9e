"""Weights, curricula, advantages and the order of the data, as pure functions."""
