# Your own prompts and reward functions: set task.data, task.eval_data and task.rewards.
_target_: ablate.tasks.prompts.Prompts
prompt_field: prompt
max_completion_length: 256
