name: outcome_only
weights: { outcome: 3 }
