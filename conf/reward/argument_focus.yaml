# tool_use: the baseline with arguments doubled.
weights: { format: 1, tool: 3, argument: 4, process: 1, outcome: 3 }
