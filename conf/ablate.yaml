# Later groups win, so a `train` option of your own overrides what a model preset suggests.
defaults:
  - task: tool_use
  - model: tiny
  - reward: uniform # unless the task presets another
  - curriculum: none # likewise
  - seeds: one
  - train: default
  - advantage: group # unless the task presets another
  - eval: default
  - tracking: none
  - _self_
