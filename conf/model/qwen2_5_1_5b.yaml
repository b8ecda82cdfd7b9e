# @package _global_
# For a GPU, trained in full.
model:
  name: Qwen/Qwen2.5-1.5B-Instruct
train:
  learning_rate: 1e-6
