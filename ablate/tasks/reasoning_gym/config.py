"""The keys of `task=reasoning_gym`."""

from importlib.metadata import version
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field, field_validator, model_validator

from ablate.spec.config import StrictTaskConfig
from ablate.spec.schema import Count, Number, Positive, Role, Section, Whole
from ablate.spec.version import require_extra

LIBRARY = "reasoning-gym"
DEFAULT_GENERATOR = "chain_sum"
NO_FILES = "task=reasoning_gym generates its rows, and reads no file; use task=prompts for a file"
INSTRUCTION = "Solve the problem. End your reply with the final answer between <answer> and </answer>."

Levels = Annotated[
    list[Whole],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    AfterValidator(lambda levels: sorted(set(levels))),
]


class GeneratorConfig(Section):
    """One generator's part in the mix. Any other key is a setting of the generator itself."""

    model_config = ConfigDict(extra="allow")

    weight: Annotated[Number, Field(ge=0)] = 1.0  # the generator's weight in the mix of rows
    levels: Levels | None = None  # replaces both `task.levels` and `task.eval_levels` for this generator


class ReasoningGymConfig(StrictTaskConfig):
    # A name, a list of names, or the settings of each generator by name; if empty, `chain_sum`.
    generators: Annotated[dict[str, GeneratorConfig], Field(validate_default=True)] = {}
    levels: Levels = []  # difficulty levels of the generators, from 0; if empty, their default settings
    # The levels of the held-out rows; if unset, `task.levels`.
    eval_levels: Annotated[Levels | None, Role.EVAL_ONLY] = None
    train_size: Annotated[Count, Role.TRAIN_ONLY] = 1000  # the number of training rows
    eval_size: Annotated[Count, Role.EVAL_ONLY] = 200  # the number of held-out rows
    held_out: Annotated[Literal["test", "dev"], Role.EVAL_ONLY] = "test"  # which held-out rows are evaluated
    data_seed: Whole = 0  # the seed that generates the rows
    # Your own text, `''` for none, or the name of one of the library's prompts.
    system_prompt: str = INSTRUCTION
    # With `false`, a completion without answer tags counts as the answer.
    require_tags: Annotated[bool, Role.SCORING] = True
    # The most CPU seconds that a verifier may take for one answer.
    score_seconds: Annotated[Positive, Role.SCORING] = 5.0
    # `located` writes it. As a key it enters every id, and also the key of the preflight's stored answers.
    library_version: str | None = None  # the installed version of reasoning-gym; ablate sets it

    @field_validator("generators", mode="before")
    @classmethod
    def _by_name(cls, given: Any) -> Any:
        """Accept a name or a list of names. The default is set here, or overrides would merge with it."""
        given = given or DEFAULT_GENERATOR
        if isinstance(given, dict):
            return {name: {} if own is None else own for name, own in given.items()}
        names = given if isinstance(given, list) else [given]
        if not all(isinstance(name, str) for name in names):
            raise ValueError("give a name, a list of names, or each name's settings, as in {gcd:{weight:2}}")
        return {name: {} for name in names}

    @model_validator(mode="after")
    def _has_rows(self) -> Self:
        if self.data or self.eval_data:
            raise ValueError(NO_FILES)
        if not any(generator.weight for generator in self.generators.values()):
            raise ValueError("every weight in task.generators is 0, which leaves no training rows; raise one")
        return self

    def located(self, project: Path) -> Self:
        return self.model_copy(update={"library_version": installed_version()})

    def levels_of(self, name: str, split: str) -> list[int]:
        """Return a generator's levels in a split. With none, it has the library's default settings."""
        own = self.generators[name].levels
        if own is not None:
            return own
        return self.levels if split == "train" or self.eval_levels is None else self.eval_levels


def installed_version() -> str:
    """Return the version of reasoning-gym without importing it. Its own `__version__` is out of date."""
    require_extra(LIBRARY, "task=reasoning_gym")
    return version(LIBRARY)
