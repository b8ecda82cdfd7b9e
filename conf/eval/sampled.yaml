# Eight samples a question, for mean@8 and pass@k.
samples: 8
temperature: 1.0
