# search_qa: credit for evidence found, a price on wasted searches, and a penalty for malformed output.
weights: { shaped: 1 }
