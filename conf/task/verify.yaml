# @package _global_
# A model reads other models' solutions, at a price, and submits an answer. As it stands: generated equations.
task:
  _target_: ablate.tasks.verify.Verify
  presets: { reward: priced, advantage: unscaled, model: tiny_verify }
  max_turns: 3 # after the last candidate
  max_completion_length: 8192 # the candidates' text counts
  max_turn_length: 1024
