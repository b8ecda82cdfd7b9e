"""Follows a launch from the login node. Nothing depends on it."""

import time
from collections.abc import Callable

from ablate.launch.slurm import queue
from ablate.store.launches import Launch

FILE_POLL_SECONDS = 1
# The controller is shared by the whole cluster, so it is asked less and less often.
FIRST_QUEUE_POLL_SECONDS, LAST_QUEUE_POLL_SECONDS = 2.0, 60.0


def until_over(launch: Launch, on_poll: Callable[[], None]) -> None:
    began = asked = time.monotonic()
    while True:
        on_poll()
        time.sleep(FILE_POLL_SECONDS)
        pause = min(LAST_QUEUE_POLL_SECONDS, max(FIRST_QUEUE_POLL_SECONDS, (time.monotonic() - began) / 60))
        if time.monotonic() - asked >= pause:
            asked = time.monotonic()
            if _is_over(launch):
                return


def _is_over(launch: Launch) -> bool:
    submitted = launch.submissions()
    try:
        held = queue.queued()
        queue.release_ended(launch.study)
    except queue.SlurmUnreachable:
        return False
    # A collector may have submitted a new round, and ended, since the list was read.
    return not any(entry.slurm_job in held for entry in submitted) and launch.submissions() == submitted
