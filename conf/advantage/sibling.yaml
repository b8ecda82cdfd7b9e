# Sibling-GRPO: the group's advantage, blended with contrasts between branches of the same prefix.
kind: sibling
alpha: 0.5
