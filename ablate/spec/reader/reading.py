"""What reading a file of rows found out, besides the rows."""

from dataclasses import dataclass, field


@dataclass
class Reading:
    """What the reader found in a file besides its rows. It is complete after the last row."""

    exact: bool = True  # whether a quoted CSV cell keeps its spaces
    columns: set[str] = field(default_factory=set)  # by their plain names
    all_numbers: dict[str, bool] = field(default_factory=dict)  # for each CSV column that is left as text
    repeated_headers: list[str] = field(default_factory=list)  # their places
    quoted_spaces: bool = False  # whether a quoted cell holds what trimming would change
    decomposed: bool = False  # whether some text is not in Unicode's NFC
    arrow_json: bool = False  # whether a column is of Arrow's JSON type, or holds it
