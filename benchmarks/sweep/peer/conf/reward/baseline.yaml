name: baseline
weights: { format: 1, tool: 3, argument: 2, process: 1, outcome: 3 }
