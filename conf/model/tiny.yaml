# @package _global_
# A two-layer Llama, built and warm-started on first use. It shows the machinery, not what large models do.
model:
  scratch: { layers: 2, width: 64, heads: 4, vocabulary: 1024 }
  follows_instructions: false
warm_start:
  steps: 700
  max_epochs: 40
  max_tokens: 1500000
  learning_rate: 3e-3
  mistakes: 0.35
train:
  learning_rate: 2e-4
  save_steps: 5
  threads: 1
eval:
  batch_size: 64
