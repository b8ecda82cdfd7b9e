# task=mine: your data, and the file that scores completions.
defaults: [prompts]
data: data.csv # CSV, TSV, JSONL, JSON or parquet
hold_out: 0.2 # the share of it that is kept for evaluation; or 0, with `eval_data: FILE`
prompt_field: question
completion_field: answer # the tiny policy imitates it before GRPO, with 35% wrong answers on purpose
column_types: { answer: text } # a CSV's cells are text; or number, integer, boolean, json
max_completion_length: 8 # tokens; a pretrained model wants more, and `chat: true`
rewards: rewards.py
presets: { reward: mine, eval: mine }
