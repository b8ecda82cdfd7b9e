"""The warm start and GRPO, with TRL."""
