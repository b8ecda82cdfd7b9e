"""Guards the builds of torch's extensions, which DeepSpeed asks for at the start of every run.

torch guards a build with an empty file in the user's cache. A process that is killed or preempted leaves the
file behind, and every later run would wait for it for ever.
"""

import time
from contextlib import ExitStack, suppress
from pathlib import Path

from ablate.store.claims import Claims

LONGEST_BUILD_SECONDS = 600


class BuildLock:
    """Takes the place of torch's `FileBaton`, with a claim that ends with its process."""

    def __init__(self, lock_file: str) -> None:
        self._of_others, self._held = Path(lock_file), ExitStack()

    def try_acquire(self) -> bool:
        """Wait for the lock. It is always granted, so that a build whose process died is finished."""
        self._held.enter_context(Claims(self._of_others.with_name("ablate-claims")).held())
        with suppress(FileNotFoundError):  # another program may be building
            while time.time() - self._of_others.stat().st_mtime < LONGEST_BUILD_SECONDS:
                time.sleep(0.1)
        return True

    def release(self) -> None:
        self._held.close()


def guard_builds() -> None:
    from torch.utils import cpp_extension

    vars(cpp_extension)["FileBaton"] = BuildLock
