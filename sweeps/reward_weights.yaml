# Which of tool_use's five components matter, and does its curriculum?
overrides:
  task: tool_use
baseline: baseline
seeds: [42, 43, 44]
arms:
  baseline: { reward: baseline }
  uniform: { reward: uniform }
  outcome_only: { reward: outcome_only }
  no_outcome: { reward: no_outcome }
  strong_format: { reward: strong_format }
  tool_focus: { reward: tool_focus }
  argument_focus: { reward: argument_focus }
  process_rich: { reward: process_rich }
  no_curriculum: { reward: baseline, curriculum: none }
