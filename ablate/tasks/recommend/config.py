"""The keys of `task=recommend`, and how `task.folder` becomes the files of one category."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator

from ablate.spec.config import StrictTaskConfig
from ablate.spec.errors import UserError, suggest
from ablate.spec.schema import Count, Role
from ablate.tasks.recommend.data import GENERATED

PLACEHOLDER = "{history}"  # where `task.template` shows the items
_SIZES = ("items", "train_size", "eval_size")
_INDEX = ".index.json"


class RecommendConfig(StrictTaskConfig):
    # The training rows; evaluations also read them, to find the most popular items.
    data: Annotated[str | None, Role.DATA] = None
    # The catalogue: a JSON file of semantic ID (SID) tokens by item id.
    index: Annotated[str | None, Role.FILE] = None
    info: Annotated[str | None, Role.FILE] = None  # a file with the SID, title and id of each item
    # A folder in MiniOneRec's layout; planning turns it into the four files.
    folder: Annotated[str | None, Role.UNHASHED] = None
    category: str | None = None  # the name of a category, or the beginning of its name
    # Which held-out rows are evaluated.
    held_out: Annotated[Literal["test", "valid"], Role.EVAL_ONLY] = "test"

    items: Annotated[Count, Field(ge=2, le=100_000)] = 600  # the number of items in the generated catalogue
    train_size: Count = 4000  # the number of generated users for training
    eval_size: Annotated[Count, Role.EVAL_ONLY] = 1000  # the number of generated users for evaluation

    instructions: bool = True  # whether the prompt puts the history into a written request
    template: str | None = None  # the prompt as plain text, with `{history}` in it
    separator: str | None = None  # the text between the SIDs of the history
    suffix: str = ""  # the text between the SID and the end token

    # In training, samples the beams without replacement.
    sample_beams: Annotated[bool, Role.SCORING, Role.TRAIN_ONLY] = False
    eval_beams: Annotated[Count, Role.EVAL_ONLY] = 50  # the length of the evaluated ranking

    @field_validator("template")
    @classmethod
    def _shows_history(cls, template: str | None) -> str | None:
        if template is not None and PLACEHOLDER not in template:
            raise ValueError(f"it must hold {PLACEHOLDER}, where the items go")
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
        """Return the config with the files of a folder's category, or those that lie beside a given CSV."""
        if self.generated:
            if self.category and self.category not in GENERATED:
                raise UserError(
                    f"task.category={self.category} is not a generated catalogue; set task.folder=DIR for "
                    f"files of your own, or {suggest(self.category, GENERATED)}"
                )
            first = self.category == next(iter(GENERATED))
            return self.model_copy(update={"category": None}) if first else self
        for key in _SIZES:
            if getattr(self, key) != RecommendConfig.model_fields[key].default:
                raise UserError(
                    f"task.{key} sets the size of generated data, but this task reads files; leave it out"
                )
        if self.eval_data and self.held_out != "test":
            raise UserError("task.held_out picks a file, and task.eval_data names one; give one of the two")
        found = self._found(project)
        if self.index or self.info:  # a catalogue that is named is never mixed with one that is found
            found = {key: file for key, file in found.items() if key not in ("index", "info")}
        files = found | self.model_dump(include={"data", "eval_data", "index", "info"}, exclude_none=True)
        if not (files.get("index") or files.get("info")):
            raise UserError(
                f"found no catalogue beside {self.data or self.eval_data}; set task.index=FILE.index.json, "
                "or task.info=FILE.txt"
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
        category = folder.category_of(given)
        if not category:
            return {}
        found = folder.files(category, self.held_out, self.data)
        return {key: file for key, file in found.items() if key != "data"}


@dataclass(frozen=True)
class Folder:
    """MiniOneRec's layout: `index/`, `info/`, `train/`, `valid/` and `test/`, with a file per category."""

    path: Path

    @classmethod
    def open(cls, project: Path, given: str) -> "Folder":
        folder = cls(project / Path(given).expanduser())
        if not folder.categories():
            raise UserError(
                f"task.folder={given} has no index/CATEGORY{_INDEX}; "
                "give the folder that holds MiniOneRec's index/, info/, train/, valid/ and test/"
            )
        return folder

    def categories(self) -> list[str]:
        return sorted(file.name.removesuffix(_INDEX) for file in self.path.glob(f"index/[!.]*{_INDEX}"))

    def category(self, wanted: str | None) -> str:
        """Return the category called `wanted`, or the only one that begins so, in any letter case."""
        known = self.categories()
        if wanted in known:
            return wanted
        matching = [name for name in known if name.casefold().startswith((wanted or "").casefold())]
        if len(matching) == 1:
            return matching[0]
        if wanted is None:
            raise UserError(f"{self.path} holds {', '.join(known)}; set task.category, or by=task.category")
        raise UserError(f"task.category={wanted} is not a category in {self.path}; {suggest(wanted, known)}")

    def category_of(self, file: Path) -> str | None:
        """Return the longest category that the file's name begins with: Office_Products, not Office."""
        matching = (name for name in self.categories() if f"{file.stem}_".startswith(f"{name}_"))
        return max(matching, key=len, default=None)

    def files(self, category: str, held_out: str, data: str | None) -> dict[str, str]:
        """Return a category's files, by the task's keys. Without a training file, `valid/` is trained on."""
        train = self._file(category, "train", "csv")
        if held_out == "valid" and not (train or data):
            raise UserError(
                f"task.held_out=valid would score the rows that are trained on, since {self.path} has no "
                f"train/{category}_*.csv; set task.data=FILE"
            )
        found = {
            "index": self.path / "index" / f"{category}{_INDEX}",
            "info": self._file(category, "info", "txt"),
            "data": train or self._file(category, "valid", "csv"),
            "eval_data": self._file(category, held_out, "csv"),
        }
        return {key: str(file) for key, file in found.items() if file}

    def _file(self, category: str, kind: str, suffix: str) -> Path | None:
        files = sorted(f for f in self.path.glob(f"{kind}/*.{suffix}") if self.category_of(f) == category)
        if len(files) > 1:
            raise UserError(
                f"{self.path / kind} has {len(files)} files of {category} ({files[0].name}, "
                f"{files[1].name}); keep one, or give task.data, .eval_data and .index and no task.folder"
            )
        return next(iter(files), None)
