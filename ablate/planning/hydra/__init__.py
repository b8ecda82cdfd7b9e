"""Hydra's part of planning: overrides and config groups become one validated config."""
