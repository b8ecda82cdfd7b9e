workload: essays
model: ???
data: ???
seed: 42
threads: 1
lora: { r: 16, lora_alpha: 32, target_modules: all-linear }
variety: 0
reward: { name: "reward.weights.variety=${variety}" }
grpo:
  max_steps: 5
  num_generations: 8
  per_device_train_batch_size: 8
  learning_rate: 2e-5
  save_steps: 10
  max_completion_length: 32
  reward_weights: [1, "${variety}"]
