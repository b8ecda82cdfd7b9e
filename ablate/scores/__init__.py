"""Reads stored evaluations as numbers. The scheduler and the report both decide from these."""
