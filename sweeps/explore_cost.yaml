# How does the price of a look change what verify's policy does, and need the prompt state it?
# On a GPU, add model=qwen3_5_9b_rank64 and your own task.data.
overrides:
  - task=verify
  - reward.weights.per_explore=0.01,0.05,0.10,0.30
  - task.stated=true,false
  - model.lora={} # with the rank that the model's preset gives
  - eval.every=5
  - eval.intermediate_limit=100
  - eval.compress_intermediate=true
seeds: [42, 43, 44]
