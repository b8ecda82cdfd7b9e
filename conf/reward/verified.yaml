# For reasoning_gym: the verifier's score with its partial credit, and a little for the answer's tags.
weights: { score: 1.0, correct: 0.0, format: 0.1 }
