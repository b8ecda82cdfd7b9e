"""What `ablate check` keeps of one rollout setting."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any

from ablate.store.files import remove, replacing
from ablate.store.jobs import JobFolder


class CheckFolder(JobFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path, "check.log")
        self._episodes = path / "episodes.pickle"

    def scored(self, key: str) -> Path:
        return self.path / f"scored-{key}.json"

    def pace(self, key: str) -> Path:
        return self.path / f"pace-{key}.json"

    def episodes(self) -> Any:
        """None unless they are there, whole and this user's own: loading a pickle can run code."""
        with suppress(Exception), self._episodes.open("rb") as content:
            if os.fstat(content.fileno()).st_uid == os.getuid():
                return pickle.load(content)
        return None

    def keep_episodes(self, episodes: Any) -> None:
        """As a pickle, since scoring reads a task's own state. One that holds a connection is not kept."""
        for outdated in self.path.glob(self.scored("*").name):
            remove(outdated)
        try:
            content = pickle.dumps(episodes)
        except Exception:
            return
        with replacing(self._episodes) as scratch:
            scratch.write_bytes(content)
