# 100 steps of 8 prompts with 4 generations each. The model suggests the learning rate.
trl: {}
