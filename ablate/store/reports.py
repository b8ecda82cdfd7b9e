"""The files of a report, which lie in the study's folder unless the user names another."""

from collections.abc import Iterable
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

    def methods(self, suffix: str) -> Path:
        return self.path / f"ablation_methods.{suffix}"

    def curve(self, run: Run) -> Path:
        return self._curves / f"{_prefixed(run.block, run.arm)}_s{run.seed}.csv"

    def plot(self, block: str, name: str, suffix: str) -> Path:
        return self._plots / f"{_prefixed(block, name)}.{suffix}"

    def require_own(self, paths: Iterable[Path]) -> None:
        """Refuse to write where a file lies that no report wrote. Call it before any is written."""
        stamp, recorded = self._recorded()
        summary = try_json(self.summary) if stamp is None else None
        has_report = stamp is not None or (isinstance(summary, dict) and {"format", "arms"} <= summary.keys())
        for path in paths:
            name = path.relative_to(self.path).as_posix()
            if path.exists() and not (has_report and (name in recorded or self._looks_own(path, stamp))):
                raise UserError(
                    f"ablate did not write {path}, and the report would overwrite it; move it away, or "
                    "choose another folder with --out"
                )

    def _looks_own(self, path: Path, stamp: str | None) -> bool:
        """Return whether an earlier report wrote a file that its record does not list."""
        if path.parent == self._plots:
            return not stamp  # that report was interrupted, or copied without its record
        if path.parent != self._curves and path != self.trajectories:
            return True  # every report has it
        with path.open("rb") as content:
            header = set(content.readline().strip().split(b","))
        return {b"step", b"n_complete"} <= header or {b"arm", b"seed", b"ending"} <= header

    def stamp(self) -> str | None:
        """Return a digest of what the last report was made from, or None if it lacks a file."""
        stamp, files = self._recorded()
        return stamp if self.page.exists() and files <= self._present() else None

    def unsettle(self, plots: Iterable[Path]) -> None:
        """Mark the report as unfinished before `plots` are written, so that a half one is never shown."""
        names = {path.relative_to(self.path).as_posix() for path in plots}
        write_json(self._record, {"stamp": "", "files": sorted(self._recorded()[1] | names)})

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
