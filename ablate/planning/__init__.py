"""Overrides and sweep files become a frozen, validated plan."""
