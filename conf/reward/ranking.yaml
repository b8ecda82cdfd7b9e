# recommend: 1 for the target, and a cost for the other beams of its group, the more the higher they rank.
weights: { rule: 1, ndcg_rule: 1 }
