# @package _global_
# A model predicts a user's next item. As it stands: a generated catalogue. For MiniOneRec's files, set task.folder.
task:
  _target_: ablate.tasks.recommend.Recommend
  presets: { reward: ranking, model: tiny_recommend }
  instructions: ${model.follows_instructions}
  max_completion_length: 8
reward:
  default_weight: 0
warm_start: # it adds the SID tokens; set steps to 0 for a model that has learned them
  steps: 10000
  max_epochs: 3
  learning_rate: 3e-4
train:
  num_generations: 16
  trl:
    loss_type: grpo
    beta: 1e-3
    sync_ref_model: ${nonzero:${train.trl.beta}}
