"""The only code that knows the artifact layout: atomic writes, claims, the format version."""
