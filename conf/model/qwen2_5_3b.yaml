# @package _global_
# For a GPU, with LoRA; model.lora=null trains it in full.
model:
  name: Qwen/Qwen2.5-3B
  lora: { rank: 32 }
train:
  learning_rate: 1e-5
  save_steps: 10
