"""The designs and the controls that there are. `--help` lists them, so this imports nothing slow."""

from typing import Literal

DesignKind = Literal["leave_one_out", "add_one", "factorial"]
Control = Literal["random", "shuffled"]
