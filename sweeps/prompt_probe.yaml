# What does the prompt alone do to verify's policy? Nothing is trained, and the seeds are sampling seeds.
# Add model=OWNER/NAME and task.eval_data=FILE. summary.csv gets a row for each trajectory.
probe: true
overrides:
  - task=verify
  - task.system_prompt=plain,checking
  - task.stated=true,false
  - eval.temperature=0.7
  - eval.limit=100
seeds: [42, 43, 44]
