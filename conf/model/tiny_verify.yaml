# @package _global_
# The tiny policy, with the warm start and the budget that teach it verify's built-in problems.
defaults: [tiny, _self_]
task:
  max_turn_length: 16
model:
  scratch: { layers: 2, width: 64, heads: 4, vocabulary: 270 }
  lora: { rank: 8 }
warm_start:
  steps: 900
  max_epochs: null
  max_tokens: null
  batch_size: 32
  learning_rate: 3e-3
  mistakes: 0.35
train:
  max_steps: 30
  learning_rate: 2e-3
  save_steps: 5
eval:
  batch_size: 200
