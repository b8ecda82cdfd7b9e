# reward=mine: a weight for each function in rewards.py.
weights: { correct: 1 }
default_weight: 0 # the others are measured, and not rewarded until an arm weighs them
