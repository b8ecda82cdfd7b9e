# sweep=mine: does partial credit help?
overrides:
  task: mine
  model: tiny # or OWNER/NAME, a folder, or a preset that `ablate --help` lists
baseline: correct_only
seeds: [42, 43, 44]
arms:
  correct_only: {}
  partial_credit: { reward.weights.copied: 0.5 }
  copied_only: { reward.weights.correct: 0, reward.weights.copied: 1 }
