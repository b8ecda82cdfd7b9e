from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from ablate.spec.config import StrictTaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.schema import Count, Role
from ablate.tasks.recommend.data import GENERATED
from ablate.tasks.recommend.folder import Folder
from ablate.tasks.recommend.protocol import HISTORY


class RecommendConfig(StrictTaskConfig):
    data: Annotated[str | None, Role.DATA] = None  # evaluations read it too, for the most popular items
    index: Annotated[str | None, Role.FILE] = None
    info: Annotated[str | None, Role.FILE] = None
    folder: Annotated[str | None, Role.UNHASHED] = None  # planning turns it into the four files
    category: str | None = None
    held_out: Annotated[Literal["test", "valid"], Role.EVAL_ONLY] = "test"

    items: Annotated[Count, Field(ge=2, le=100_000)] = 600
    train_size: Count = 4000
    eval_size: Annotated[Count, Role.EVAL_ONLY] = 1000

    instructions: bool = True
    template: str | None = None
    separator: str | None = None
    suffix: str = ""

    sample_beams: Annotated[bool, Role.SCORING, Role.TRAIN_ONLY] = False
    eval_beams: Annotated[Count, Role.EVAL_ONLY] = 50

    @field_validator("template")
    @classmethod
    def _shows_history(cls, template: str | None) -> str | None:
        if template is not None and HISTORY not in template:
            raise ValueError(f"it must hold {HISTORY}, where the items go")
        return template

    @property
    def generated(self) -> bool:
        return not (self.folder or self.data or self.eval_data or self.index or self.info)

    def blocks_by(self, key: str, project: Path) -> list[Any] | None:
        if key != "category":
            return None
        if self.folder:
            return Folder.open(project, self.folder).categories()
        return list(GENERATED) if self.generated else [None]

    def located(self, project: Path) -> Self:
        """The files of a folder's category, or those that MiniOneRec's layout puts beside a given CSV."""
        if self.generated:
            if self.category and self.category not in GENERATED:
                raise UserError(
                    f"task.category={self.category} is no generated catalogue; "
                    f"set task.folder=DIR for files of your own, or {suggest(self.category, GENERATED)}"
                )
            first = self.category == next(iter(GENERATED))
            return self.model_copy(update={"category": None}) if first else self
        if sized := next((key for key in _SIZES if getattr(self, key) != _default(key)), None):
            raise UserError(f"task.{sized} sizes the generated data, and files are in use; leave it out")
        if self.eval_data and self.held_out != "test":
            raise UserError("task.held_out picks a file, and task.eval_data names one; give one of the two")
        found = self._found(project)
        if self.index or self.info:  # a catalogue that is named is never mixed with one that is found
            found = {key: file for key, file in found.items() if key not in ("index", "info")}
        files = found | self.model_dump(include={"data", "eval_data", "index", "info"}, exclude_none=True)
        if not (files.get("index") or files.get("info")):
            raise UserError(
                f"no catalogue is beside {self.data or self.eval_data}; "
                "set task.index=FILE.index.json, or task.info=FILE.txt"
            )
        return self.model_copy(update=files | {"folder": None, "category": None, "held_out": "test"})

    def _found(self, project: Path) -> dict[str, str]:
        if self.folder:
            folder = Folder.open(project, self.folder)
            return folder.files(folder.category(self.category), self.held_out, self.data)
        if self.category:
            raise UserError("task.category picks among the files of task.folder; set that, or leave it out")
        if (self.index or self.info) and self.eval_data:
            return {}
        given = project / Path(self.data or self.eval_data or "").expanduser()
        folder = Folder(given.parent.parent)
        if not (category := folder.category_of(given)):
            return {}
        found = folder.files(category, self.held_out, self.data)
        return {key: file for key, file in found.items() if key != "data"}


_SIZES = ("items", "train_size", "eval_size")


def _default(key: str) -> Any:
    return RecommendConfig.model_fields[key].default
