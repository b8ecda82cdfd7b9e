# verify: 1 for a right answer, less the row's own prices. weights.per_explore and .per_usd replace those.
weights: { correct: 1 }
