# @package _global_
# The tiny policy, with the warm start and the budget for recommend. Its vocabulary is bytes and SID tokens.
defaults: [tiny, _self_]
model:
  scratch: { layers: 2, width: 64, heads: 4, vocabulary: 262 }
warm_start:
  steps: 3000
  max_epochs: 14
  max_tokens: null
  learning_rate: 3e-3
  mistakes: 0
train:
  max_steps: 60
  prompts_per_step: 32
  learning_rate: 1e-4
  save_steps: 20
eval:
  batch_size: 32
