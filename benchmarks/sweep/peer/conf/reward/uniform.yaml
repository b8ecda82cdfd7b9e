name: uniform
weights: { format: 1, tool: 1, argument: 1, process: 1, outcome: 1 }
