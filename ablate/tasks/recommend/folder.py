"""MiniOneRec's layout: `index/`, `info/`, `train/`, `valid/` and `test/`, with a file for each category."""

from dataclasses import dataclass
from pathlib import Path

from ablate.spec.errors import UserError, suggest

_INDEX = ".index.json"


@dataclass(frozen=True)
class Folder:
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
        """The one that is called `wanted`, or the only one that begins so, in any letter case."""
        known = self.categories()
        if wanted in known:
            return wanted
        matching = [name for name in known if name.casefold().startswith((wanted or "").casefold())]
        if len(matching) == 1:
            return matching[0]
        if wanted is None:
            raise UserError(f"{self.path} holds {', '.join(known)}; set task.category, or by=task.category")
        raise UserError(f"task.category={wanted} is not one of {self.path}; {suggest(wanted, known)}")

    def category_of(self, file: Path) -> str | None:
        """The longest that its name begins with, so that Office_Products is not taken for Office."""
        matching = (name for name in self.categories() if f"{file.stem}_".startswith(f"{name}_"))
        return max(matching, key=len, default=None)

    def files(self, category: str, held_out: str, data: str | None) -> dict[str, str]:
        """A category's files, by the task's keys. Without a training file, `valid/` is trained on."""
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
