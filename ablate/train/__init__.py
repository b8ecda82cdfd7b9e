"""Warm start and GRPO. The only package that touches TRL's private methods."""
