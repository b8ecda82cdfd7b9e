# Results stay in files.
backend: none
