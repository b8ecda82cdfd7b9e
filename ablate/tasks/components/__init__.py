"""The user's own reward components: finding them, and calling them as TRL does."""
