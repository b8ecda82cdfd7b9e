# @package _global_
# Dr. GRPO: no division by the length, nor by the standard deviation.
train:
  trl: { loss_type: dr_grpo }
advantage:
  scale: none
