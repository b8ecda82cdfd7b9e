# The loss of the GRPO paper: a mean for each sequence, and a KL penalty.
trl: { loss_type: grpo, beta: 0.04 }
