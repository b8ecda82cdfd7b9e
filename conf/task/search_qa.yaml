# @package _global_
# A model answers questions by searching. As it stands: invented facts, and BM25.
task:
  _target_: ablate.tasks.search_qa.SearchQA
  presets: { reward: f1_only, model: tiny_search }
  instructions: ${model.follows_instructions}
  max_turns: 5 # four searches, and a last turn in which none runs
  max_completion_length: 4096 # retrieved text counts
  max_turn_length: 512
reward:
  default_weight: 0
