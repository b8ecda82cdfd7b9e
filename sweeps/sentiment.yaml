# distilgpt2 learns to continue reviews positively. What do a KL term and a penalty on repetition cost?
overrides:
  task: prompts
  task.data: ${shipped:sweeps}/sentiment/train.jsonl
  task.eval_data: ${shipped:sweeps}/sentiment/test.jsonl
  task.rewards: ${shipped:sweeps}/sentiment/rewards.py
  task.components.positive.model: distilbert/distilbert-base-uncased-finetuned-sst-2-english
  task.components.positive.label: POSITIVE
  task.max_completion_length: 16
  model: distilbert/distilgpt2
  model.lora.rank: 16
  reward.weights.positive: 1
  reward.weights.repetition: 0 # measured in every arm
  train.max_steps: 20
  train.prompts_per_step: 4
  train.num_generations: 4
  train.micro_batch: 16
  train.learning_rate: 1e-3
  train.threads: 1
  eval.metric: positive
  eval.lower_is_better: [repetition]
  eval.temperature: 1.0
  eval.samples: 2
  eval.batch_size: 50
baseline: classifier
seeds: [42, 43, 44]
arms:
  classifier: {}
  with_kl: { train.trl.beta: 0.1 }
  with_penalty: { reward.weights.repetition: -1 }
