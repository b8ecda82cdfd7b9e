# (reward − mean) / (SD + 1e-4) within each group, as in GRPO.
kind: group
