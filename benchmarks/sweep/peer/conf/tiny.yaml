defaults: [{ reward: baseline }, _self_]
workload: tools
model: ???
seed: 42
threads: 1
lora: null
curriculum: { components: [tool, argument, outcome], divisor: 3, steps: 30 }
max_turn_length: 96
eval_batch: 64
grpo:
  max_steps: 100
  num_generations: 4
  per_device_train_batch_size: 32
  learning_rate: 2e-4
  save_steps: 5
  max_completion_length: 512
  activation_checkpointing: false
