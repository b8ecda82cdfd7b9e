# @package _global_
# For a GPU, trained in full.
model:
  name: Qwen/Qwen3.5-0.8B
  chat_template_kwargs: { enable_thinking: false }
train:
  learning_rate: 1e-6
