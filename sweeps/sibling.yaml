# Does a ranking reward, or Sibling-GRPO on top of it, recommend better than the plain hit?
# There is a block for each generated catalogue or, with task.folder=DIR, for each of MiniOneRec's categories.
overrides:
  task: recommend
by: task.category
baseline: rule
seeds: [42, 43, 44]
arms:
  rule: { reward: rule }
  ranking: { reward: ranking }
  sibling: { reward: ranking, advantage: sibling }
