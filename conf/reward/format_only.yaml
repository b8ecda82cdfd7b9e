# tool_use: a control that pays for well-formed turns alone.
weights: { format: 1, tool: 0, argument: 0, process: 0, outcome: 0 }
