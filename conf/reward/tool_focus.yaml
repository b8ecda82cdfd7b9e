# tool_use: more for the right tools, less for their arguments.
weights: { format: 1, tool: 5, argument: 1, process: 1, outcome: 3 }
