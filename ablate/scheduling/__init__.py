"""A plan as a graph of jobs, and the one function that says which of them can run."""
