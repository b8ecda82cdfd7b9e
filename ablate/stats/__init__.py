"""Statistics as pure functions of numbers. `docs/reading-the-table.md` gives the formulas."""
