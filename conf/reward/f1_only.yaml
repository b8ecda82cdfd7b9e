# search_qa: token F1 of the answer, whatever the format.
weights: { token_f1: 1 }
