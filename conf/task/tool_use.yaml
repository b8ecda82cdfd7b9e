# @package _global_
# An agent serves requests about papers by calling tools.
task:
  _target_: ablate.tasks.tool_use.ToolUse
  presets: { reward: baseline, curriculum: jump }
  describe_tools: ${model.follows_instructions}
  late_components: [tool, argument, outcome]
  max_completion_length: 512
  max_turn_length: 96
reward:
  normalize: true
  default_weight: 0
