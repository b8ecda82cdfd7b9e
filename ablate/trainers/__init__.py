"""What trains a run: TRL's GRPO, or the user's own command. `base.py` says how to add a trainer."""
