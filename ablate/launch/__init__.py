"""Carries out a plan: backends give jobs a place to run, and a supervisor sees each one through."""
