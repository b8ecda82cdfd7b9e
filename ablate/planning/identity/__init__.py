"""The ids of results: what each depends on, and whether a stored one is still good."""
