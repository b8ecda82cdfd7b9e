"""The files of a report, which lie in the study's folder unless the user names another."""

from pathlib import Path

from ablate.spec.errors import UserError
from ablate.spec.plan import Run, escape
from ablate.store.files import try_json, write_json


class ReportFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary = path / "ablation_summary.json"
        self.page = path / "report.html"
        self.trajectories = path / "summary.csv"  # of a probe
        self._curves = path / "csv"
        self._plots = path / "plots"
        self._record = path / ".report.json"
        for folder in (self._curves, self._plots):
            if folder.is_symlink():  # the study may be a stranger's
                raise UserError(
                    f"{folder} is a link, and the report writes only into its own folder; remove it"
                )

    def table(self, suffix: str) -> Path:
        return self.path / f"ablation_table.{suffix}"

    def curve(self, run: Run) -> Path:
        return self._curves / f"{_prefixed(run.block, run.arm)}_s{run.seed}.csv"

    def plot(self, block: str, name: str, suffix: str) -> Path:
        return self._plots / f"{_prefixed(block, name)}.{suffix}"

    def stamp(self) -> str | None:
        """What the last report was made from, if all of its files are still there."""
        stamp, files = self._recorded()
        return stamp if self.page.exists() and files <= self._present() else None

    def unsettle(self) -> None:
        """Call before drawing, so that files half replaced are never taken for the last report's."""
        write_json(self._record, {"stamp": "", "files": sorted(self._recorded()[1])})

    def settle(self, stamp: str, files: list[Path]) -> None:
        """Record a finished report, and remove the curves and plots that only the one before had."""
        names = {path.relative_to(self.path).as_posix() for path in files}
        for stale in (self._recorded()[1] & self._present()) - names:
            (self.path / stale).unlink(missing_ok=True)
        write_json(self._record, {"stamp": stamp, "files": sorted(names)})

    def _recorded(self) -> tuple[str | None, set[str]]:
        match try_json(self._record):
            case {"stamp": str(stamp), "files": list(files)}:
                return stamp, set(map(str, files))
        return None, set()

    def _present(self) -> set[str]:
        folders = (self._curves, self._plots)
        return {f"{folder.name}/{path.name}" for folder in folders for path in folder.glob("*.*")}


def _prefixed(block: str, name: str) -> str:
    return escape(f"{block}__{name}" if block else name)
