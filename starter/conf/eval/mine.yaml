# What the table compares, whichever functions the arms reward.
metric: correct
