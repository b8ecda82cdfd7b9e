"""Sizes beyond any real use, so that a slip or a damaged file is refused before it fills the memory."""

MAX_RUNS = 100_000  # in a study
MAX_CELLS = 2_000_000  # evaluations of a checkpoint on a benchmark, in a study
MAX_ROW_CHARACTERS = 64_000_000  # a line of JSONL, a record of CSV, a stored trace
MAX_JSON_CHARACTERS = 1_000_000_000  # a file that must be parsed whole
MAX_YAML_CHARACTERS = 4_000_000
MAX_YAML_VALUES = 200_000  # with each alias counted as all that it stands for
MAX_DEPTH = 32  # lists and mappings within each other
