workload: word_problems
model: ???
data: ???
seed: 42
threads: 1
lora: { r: 16, lora_alpha: 32, target_modules: all-linear }
variety: 0
reward: { name: baseline }
grpo:
  max_steps: 3
  num_generations: 8
  per_device_train_batch_size: 8
  gradient_accumulation_steps: 2
  learning_rate: 2e-5
  save_steps: 10
  max_completion_length: 192
  reward_weights: [1, 0.5, "${variety}"]
  shuffle_dataset: false
  activation_checkpointing: false # it fits without, and is faster
