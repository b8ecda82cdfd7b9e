"""A frozen study: the content of `experiments_meta.json`."""

import itertools
from collections.abc import Collection, Sequence
from typing import Any, Literal
from urllib.parse import quote

from pydantic import BaseModel, Field

from ablate.spec.config import Config
from ablate.spec.ids import digest
from ablate.spec.names import DisplayNames
from ablate.spec.version import FORMAT

# Sizes beyond any real study, so that a slip is refused before it fills the memory.
MAX_RUNS = 100_000
MAX_CELLS = 2_000_000  # evaluations of a checkpoint on a benchmark

HARNESS_MEMO = "lm_eval"  # the topic under which the store remembers `HarnessFacts`

State = Literal["pending", "running", "done", "failed", "diverged", "cancelled"]
Direction = Literal["higher", "lower"]
Stage = Literal["warm_start", "train", "evaluate"]


class Notice(BaseModel):
    """A warning about a study, with a code for programs and a sentence for people."""

    code: str
    message: str


class Finding(BaseModel):
    """A flaw in a design, or a fact about it, known before training."""

    code: str
    severity: Literal["info", "warning"] = "warning"
    arms: list[str]
    message: str


class Trait(BaseModel):
    """Something that decides results although no setting shows it, such as a model's own dropout.

    It enters the ids of its stages, so results that were stored without it are made again.
    """

    name: str
    stages: list[Stage]
    reason: str  # completes "will be trained again: ..."
    value: Any = True


class Cell(BaseModel):
    """One checkpoint on one benchmark. Step 0 is the start policy."""

    id: str
    step: int
    dataset: str
    limit: int | None = None  # the size of the fixed subsample, if it is not the whole benchmark
    repeat: int | None = None  # labels imported evaluations of one checkpoint, which are averaged


class HarnessFacts(BaseModel):
    """What planning has found out about a benchmark of lm-eval."""

    key: str  # of these facts in the store, and of the prepared data of a user's file
    version: str  # lm-eval's
    data: str  # a hash of its rows
    sizes: list[int]  # the questions of each task
    folders: list[str]  # of the built-in tasks that it uses
    samples: bool  # whether its answers are random
    longest_answer: int  # in tokens
    directions: dict[str, Direction | None]  # of its metrics; the first is its main one
    used: list[tuple[str, str, Any]] = []  # the journal of the user's files and variables

    def questions(self, limit: int | None) -> int:
        """Return how many questions it has if each task has at most `limit`."""
        return sum(min(size, limit or size) for size in self.sizes)


class Setup(BaseModel):
    """What a job needs besides the seed."""

    config: dict[str, Any]
    # Fingerprints by `ids.input_key`, which a job checks before it starts.
    inputs: dict[str, str] = {}
    eval_inputs: dict[str, str] = {}
    identity: dict[str, Any] = {}  # what a new run's id is the hash of, but for the seed
    verdicts: dict[str, str] = {}  # the id of each cached component's values
    split_dependence: str | None = None  # the setting under which no retry may change the micro-batch
    component_code: dict[str, str] | None = None  # a digest of what each of the user's components computes
    scoring: dict[str, dict[str, str]] = {}  # in an export: digests of what defines each metric
    train_rows: int | None = None  # tells an evaluation its checkpoint's epoch
    eval_rows: dict[str, int] = {}  # the size of each benchmark, before any `eval.limit`
    has_choices: bool = False  # whether beam search ranks the completions
    longest_prompt: int | None = None  # in tokens, of the training rows and all benchmarks
    # What the loss needs without activation checkpointing and vLLM, by `recomputation.kind_of_device`.
    loss_bytes: dict[str, int] = Field(default={}, exclude_if=lambda known: not known)
    harness: dict[str, HarnessFacts] = Field(default={}, exclude_if=lambda named: not named)
    # Equal for arms that train alike for as long as their weights are equal. None if it shares no step.
    beginning: str | None = Field(default=None, exclude_if=lambda key: key is None)


class Lineage(BaseModel):
    """Where a forked run branches off."""

    arm: str
    run: str
    step: int
    changes: list[str] | None = None  # the fork's own overrides; in older plans only its arm has them


class Run(BaseModel):
    arm: str
    block: str = ""
    seed: int
    id: str
    path: str  # below the study's folder
    steps: int | None = None  # the training budget; 0 for a probe, None if unknown
    cells: list[Cell] = []
    start: str | None = None  # the id of the start policy
    start_cells: list[Cell] = []
    fork: Lineage | None = None
    reused: str | None = None  # what had changed when `--reuse` kept this run
    setup: Setup | None = None  # only where the config depends on the seed

    @property
    def label(self) -> str:
        return "/".join(filter(None, [self.block, self.arm, f"seed{self.seed}"]))


class Arm(BaseModel):
    name: str  # unique within its block
    block: str = ""
    overrides: list[str] = []
    swept: dict[str, str] = {}  # this arm's value of each key that is swept as a grid
    setup: Setup | None = None  # None in an imported study
    control: str | None = None  # the kind, if it is one
    # With `tune`, it is one of several candidates for a row of the table.
    tuned: dict[str, str] = {}  # its value of each tuned key
    candidate_for: str | None = None

    @property
    def row_name(self) -> str:
        return self.candidate_for or self.name


class Block(BaseModel):
    """Arms that may be compared, and what they are compared on."""

    label: str = ""  # empty where the study has one block
    baseline: str
    metric: str  # over several benchmarks `avg_<metric>` or `<dataset>_<metric>`
    directions: dict[str, Direction | None]  # each metric of one benchmark; None if neither way is better
    columns: list[str]  # the metrics that the table shows
    datasets: list[str]
    used_for_choosing: list[str] | None = None  # left out of `avg_`; None goes by the benchmarks' names
    # The benchmarks of lm-eval, with their own metrics. They are not among `datasets`, and in no average.
    harness: dict[str, dict[str, Direction | None]] = Field(default={}, exclude_if=lambda named: not named)

    @property
    def is_ranked_by_harness(self) -> bool:
        return any(self.metric == f"{name}_{base}" for name, own in self.harness.items() for base in own)


class Plan(BaseModel):
    format: int = FORMAT
    name: str
    command: list[str] = []
    project: str | None = None  # the working directory, against which the user's code is imported
    created: str
    versions: dict[str, str] = {}
    dry_run: bool = False
    quick_test: bool = False
    standalone: bool = False  # imported or exported: results lie in the study's folder, with no store
    seeds: list[int]  # with a margin, all that the study may run, in order
    margin: float | None = None  # with it, seeds are added in stages
    tuning_seeds: list[int] = []  # with `tune`, those that choose each arm's values
    blocks: list[Block]
    arms: list[Arm]
    runs: list[Run]
    warnings: list[Notice] = []
    display_names: DisplayNames | None = Field(default=None, exclude_if=lambda names: names is None)

    @property
    def is_adaptive(self) -> bool:
        """Whether its results decide which of its runs are made."""
        return bool(self.margin or self.tuning_seeds)

    def candidates(self, block: str) -> dict[str, list[Arm]]:
        """Return the arms behind each row of a block's table, by the row's name. Forks are left out."""
        forks = {run.arm for run in self.runs if run.fork and run.block == block}
        rows: dict[str, list[Arm]] = {}
        for arm in self.arms:
            if arm.block == block and arm.name not in forks:
                rows.setdefault(arm.row_name, []).append(arm)
        return rows

    def baseline_row(self, block: Block) -> str:
        return next(
            arm.row_name for arm in self.arms if (arm.block, arm.name) == (block.label, block.baseline)
        )

    def arm_of(self, run: Run) -> Arm:
        return next(arm for arm in self.arms if (arm.block, arm.name) == (run.block, run.arm))

    def setup_of(self, run: Run) -> Setup:
        setup = run.setup or self.arm_of(run).setup
        assert setup is not None, "an imported run has no config"
        return setup

    def settings_of(self, run: Run) -> dict[str, Any]:
        """Return the run's resolved config as plain data, which is its `config.json`."""
        return {**self.setup_of(run).config, "seed": run.seed}

    def config_of(self, run: Run) -> Config:
        return Config.model_validate(self.settings_of(run))


def more_seeds(seeds: Sequence[int], count: int, taken: Collection[int] = ()) -> list[int]:
    """Return `count` seeds: the given ones, and then the numbers after the largest that are not `taken`."""
    later = (seed % 2**32 for seed in itertools.count(max(seeds) + 1))
    free = (seed for seed in later if seed not in seeds and seed not in taken)
    return list(itertools.islice(itertools.chain(seeds, free), count))


def escape(name: str) -> str:
    """Return `name` as one safe part of a path. Distinct names stay distinct."""
    text = "".join(c if c.isalnum() or c in "=,+-_." else quote(c, safe="") for c in name)
    text = "%2E" + text[1:] if text.startswith(".") else text
    return text if len(text.encode()) <= 200 else f"{text[:45]}-{digest(name)}"


def run_path(block: str, arm: str, seed: int) -> str:
    return "/".join([*(escape(part) for part in (block, arm) if part), f"seed{seed}"])
