# search_qa: 0 if malformed; else F1, or 0.1 where that is 0.
weights: { f1_format: 1 }
