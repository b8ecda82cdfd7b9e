# Dr. GRPO: no division by the length, nor by the standard deviation.
trl: { loss_type: dr_grpo, scale_rewards: none }
