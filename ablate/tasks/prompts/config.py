from pathlib import Path
from typing import Annotated, Self

from pydantic import model_validator

from ablate.spec.config import StrictTaskConfig
from ablate.spec.schema import Role
from ablate.tasks.data import NOTHING_TO_SPLIT, Share


class PromptsConfig(StrictTaskConfig):
    prompt_field: str = "prompt"
    completion_field: str | None = None
    system_prompt: str | None = None
    chat: bool = False
    stop: list[str] = []
    hold_out: Share = 0.0
    # `located` copies `data` here, so that evaluations follow that file only where they take rows from it.
    data_to_split: Annotated[str | None, Role.DATA, Role.EVAL_ONLY] = None

    @model_validator(mode="after")
    def _has_data_to_split(self) -> Self:
        if self.hold_out and not self.data:
            raise ValueError(NOTHING_TO_SPLIT)
        return self

    def located(self, project: Path) -> Self:
        return self.model_copy(update={"data_to_split": self.data if self.hold_out else None})
