# tool_use: the baseline with format tripled.
weights: { format: 3, tool: 3, argument: 2, process: 1, outcome: 3 }
