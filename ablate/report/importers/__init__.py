"""Makes a study from results that other tools produced."""
