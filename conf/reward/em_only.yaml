# search_qa: exact match, whatever the format.
weights: { em: 1 }
