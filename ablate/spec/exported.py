"""The part of a sweep file that `ablate export --runnable` writes: arms whose configs are given whole."""

from ablate.spec.schema import Section


class ExportedArm(Section):
    name: str  # its row in the table
    config: str | dict[int, str]  # a JSON file, or one for each seed where the settings follow the seed
    block: str = ""
    swept: dict[str, str] = {}
    tuned: dict[str, str] = {}
    is_baseline: bool = False
    left_out: dict[str, float] = {}  # the weights that a design has set to 0


class ExportedStudy(Section):
    arms: list[ExportedArm]
    fingerprints: dict[str, str] = {}  # of the data and models that the reader has to add, by `ids.input_key`
