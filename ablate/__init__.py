"""Reward ablations for GRPO training."""
