"""The one reader of users' files: text, JSON, YAML and rows. `docs/input-files.md` has its rules."""

from ablate.spec.reader.cells import Reading
from ablate.spec.reader.json_files import read_json
from ablate.spec.reader.rows import ROW_SUFFIXES, Row, is_table, read_data, read_rows
from ablate.spec.reader.text import read_lines, read_text
from ablate.spec.reader.yaml_files import read_yaml

__all__ = [
    "ROW_SUFFIXES",
    "Reading",
    "Row",
    "is_table",
    "read_data",
    "read_json",
    "read_lines",
    "read_rows",
    "read_text",
    "read_yaml",
]
