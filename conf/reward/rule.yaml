# recommend: 1 for the target.
weights: { rule: 1 }
