# tool_use: the baseline with process tripled.
weights: { format: 1, tool: 3, argument: 2, process: 3, outcome: 3 }
