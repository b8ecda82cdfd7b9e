# @package _global_
# Small enough for a few LoRA steps on a CPU.
model:
  name: HuggingFaceTB/SmolLM2-135M-Instruct
  lora: { rank: 16 }
train:
  learning_rate: 2e-5
  save_steps: 10
