# Does the shape of the answer's reward matter? Every tenth checkpoint is evaluated.
# For the seven public benchmarks, add task=search_qa_wiki and a model.
overrides:
  task: search_qa
  eval: curves
baseline: f1_only
seeds: [42, 43, 44]
arms:
  f1_only: { reward: f1_only }
  f1_format: { reward: f1_format }
  em_only: { reward: em_only }
