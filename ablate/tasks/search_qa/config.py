"""The keys of `task=search_qa`, and the seven usual benchmarks, as FlashRAG publishes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ablate.retrieval.config import RetrieverChanges, RetrieverConfig
from ablate.spec.config import StrictTaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.reader import ROW_SUFFIXES
from ablate.spec.schema import Count, Role, validate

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


class SearchQAConfig(StrictTaskConfig):
    # Whether the model searches with tags or with the chat template's tool calls.
    protocol: Literal["tags", "tool_calls"] = "tags"
    instructions: bool = True  # whether the prompt explains the protocol
    # Set it if the chat template writes `<think>` itself.
    template_opens_think: Annotated[bool, Role.SCORING] = False
    # A search result is cut to this many characters.
    max_observation_chars: Annotated[Count, Field(ge=16)] = 2400
    # Demonstrations bring their own passages, so arms that differ in retrieval share a start policy.
    # The retriever that answers searches.
    retriever: Annotated[RetrieverConfig, Role.SCORING] = RetrieverConfig()
    # Settings that replace the retriever's in evaluations.
    eval_retriever: Annotated[RetrieverChanges, Role.EVAL_ONLY] = RetrieverChanges()
    held_out: Annotated[Literal["test", "dev"], Role.EVAL_ONLY] = "test"  # which held-out rows are evaluated
    # Public benchmarks to add to `eval.benchmarks`, or `all`.
    benchmarks: Annotated[list[str], Role.UNHASHED] = []
    # A folder that holds those benchmarks; if unset, they come from the hub.
    benchmark_folder: Annotated[str | None, Role.UNHASHED] = None

    @field_validator("benchmarks", mode="before")
    @classmethod
    def _known(cls, value: Any) -> Any:
        names = list(SPLITS) if value == "all" else value if isinstance(value, list) else [value]
        unknown = next((str(name) for name in names if str(name) not in SPLITS), None)
        if unknown:
            raise ValueError(f"no preset {unknown}; {suggest(unknown, SPLITS)}")
        return names

    @model_validator(mode="after")
    def _changes_fit(self) -> Self:
        self.retriever_for("test")
        return self

    def retriever_for(self, split: str) -> RetrieverConfig:
        """Return the retriever of a split. For `test`, `task.eval_retriever` changes it."""
        if split == "train":
            return self.retriever
        settings = self.retriever.model_dump() | self.eval_retriever.model_dump(exclude_none=True)
        return validate(RetrieverConfig, settings, "task.eval_retriever.")

    def split_benchmarks(self) -> tuple[Self, dict[str, str]]:
        """Return the config without its benchmarks, and their sources. A bare folder means all seven."""
        names = self.benchmarks or (list(SPLITS) if self.benchmark_folder else [])
        sources = {name: source_of(name, self.benchmark_folder) for name in names}
        return self.model_copy(update={"benchmarks": [], "benchmark_folder": None}), sources


def source_of(name: str, folder: str | None) -> str:
    """Return the hub's split, or `FOLDER/NAME/SPLIT.jsonl`, or `FOLDER/NAME.jsonl`, in any row format."""
    if folder is None:
        return f"{HUB}:{name}:{SPLITS[name]}"
    stems = (f"{name}/{SPLITS[name]}", name)
    files = (Path(folder, stem + suffix).expanduser() for stem in stems for suffix in ROW_SUFFIXES)
    for file in files:
        if file.is_file():
            return str(file.absolute())
    raise UserError(
        f"task.benchmark_folder={folder} has neither {stems[0]}.jsonl nor {name}.jsonl; "
        "list those that it has, as in task.benchmarks=[nq,popqa]"
    )
