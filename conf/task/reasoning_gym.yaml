# @package _global_
# Questions from reasoning-gym's generators, scored by their verifiers. As it stands: chain_sum.
task:
  _target_: ablate.tasks.reasoning_gym.ReasoningGym
  presets: { reward: verified }
  max_completion_length: 512
