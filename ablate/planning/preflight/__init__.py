"""Checks that need the user's code, a tokenizer or TRL. They run in one subprocess."""
