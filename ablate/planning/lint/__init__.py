"""Warnings about a design that is legal, and probably not what was meant."""
