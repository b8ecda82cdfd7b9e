# tool_use: nothing but how the episode ended.
weights: { format: 0, tool: 0, argument: 0, process: 0, outcome: 3 }
