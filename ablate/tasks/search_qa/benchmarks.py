"""The seven usual benchmarks, as FlashRAG publishes them."""

from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.reader import ROW_SUFFIXES

HUB = "RUC-NLPIR/FlashRAG_datasets"

# The split that papers report. Three of them publish no answers for their test split.
SPLITS = {
    "nq": "test",
    "triviaqa": "test",
    "popqa": "test",
    "hotpotqa": "dev",
    "2wikimultihopqa": "dev",
    "musique": "dev",
    "bamboogle": "test",
}


def source_of(name: str, folder: str | None) -> str:
    """The hub's split, or `FOLDER/NAME/SPLIT.jsonl`, or `FOLDER/NAME.jsonl`, in any format of rows."""
    if folder is None:
        return f"{HUB}:{name}:{SPLITS[name]}"
    stems = (f"{name}/{SPLITS[name]}", name)
    files = (Path(folder, stem + suffix).expanduser() for stem in stems for suffix in ROW_SUFFIXES)
    if found := next((file for file in files if file.is_file()), None):
        return str(found.absolute())
    raise UserError(
        f"task.benchmark_folder={folder} has neither {stems[0]}.jsonl nor {name}.jsonl; "
        "list those that it has, as in task.benchmarks=[nq,popqa]"
    )
