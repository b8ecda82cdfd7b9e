"""What `ablate check` keeps of one rollout setting."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.store.files import remove, replacing, try_json, write_json
from ablate.store.jobs import JobFolder


class CheckFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "check.log")
        self._episodes = path / "episodes.pickle"
        self._receipt = path / "episodes.json"
        self.journal = path / "journal"  # what the user's code used, in sampling and in scoring

    def scored(self, key: str) -> Path:
        return self.path / f"scored-{key}.json"

    def pace(self, key: str) -> Path:
        return self.path / f"pace-{key}.json"

    def episodes(self) -> Any:
        """Return the stored episodes, or None unless this user wrote them here: a pickle can run code."""
        with suppress(Exception), self._episodes.open("rb") as content:
            stat = os.fstat(content.fileno())
            if stat.st_uid == os.getuid() and try_json(self._receipt) == _birthmark(stat):
                return pickle.load(content)
        return None

    def forget(self, episodes: bool) -> None:
        """Delete all scores, and with `episodes` also what they were given to."""
        for outdated in [*self.path.glob(self.scored("*").name), *([self._episodes] if episodes else [])]:
            remove(outdated)

    def keep_episodes(self, episodes: Any) -> None:
        """Pickle the episodes, with the task's own state. If they cannot be pickled, they are not kept."""
        self.forget(episodes=False)
        try:
            content = pickle.dumps(episodes)
        except Exception:
            return
        with replacing(self._episodes) as scratch:
            scratch.write_bytes(content)
        write_json(self._receipt, _birthmark(self._episodes.stat()))


def _birthmark(stat: os.stat_result) -> list[int]:
    """Return a file's inode and time of change, which no archive or copy can set."""
    return [stat.st_ino, stat.st_ctime_ns]
