# @package _global_
# For a large GPU, with LoRA.
model:
  name: Qwen/Qwen3.5-9B
  lora: { rank: 32 }
  chat_template_kwargs: { enable_thinking: false }
train:
  learning_rate: 1e-5
  save_steps: 10
warm_start:
  lora_rank: 32
