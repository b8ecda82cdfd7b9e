# @package _global_
# For a large GPU, with the LoRA rank of the explore_cost study.
defaults: [qwen3_5_9b, _self_]
model:
  lora: { rank: 64 }
