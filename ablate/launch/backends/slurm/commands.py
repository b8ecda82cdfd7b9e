"""Calls SLURM's commands. A controller that is slow or away is asked again, and is never taken to say no."""

import os
import re
import subprocess
import time
from collections.abc import Iterator, Mapping
from functools import cache

from ablate.launch.backends.base import QueueUnreachable

PATIENCE_SECONDS = 60  # of a command that a user waits for
LONGEST_CALL_SECONDS = 45
LONGEST_PAUSE_SECONDS = 30
_AWAY = re.compile(
    r"timed out|unable to contact|connection (refused|reset|fail)|zero bytes|communication|temporarily"
    r"|standby mode|backup controller|try again|persistent connection",
    re.IGNORECASE,
)
_FULL = re.compile(
    r"(Max|Grp)Submit|too many|maximum number of|queue (is )?full|\bjobs? limit|unable to accept job"
    # SLURM ends each refusal under a policy with these words. Any other cause stands before them.
    r"|^sbatch failed: (Batch job submission failed: |allocation failure: )?Job violates accounting",
    re.IGNORECASE,
)


class Refusal(QueueUnreachable):
    """A command has answered with an error, or is not installed here."""


def says_full(error: Exception) -> bool:
    """Return whether sbatch has refused a job because the user, or the cluster, has too many."""
    return isinstance(error, Refusal) and bool(_FULL.search(str(error)))


def call_once(*command: str, environment: Mapping[str, str] | None = None) -> str:
    """Return a command's output. Raise `Refusal` for its error, and `QueueUnreachable` for no answer."""
    if environment is None:  # a user's settings would filter or reformat the answer
        own = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_CLUSTERS")
        environment = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    try:
        answer = subprocess.run(
            command,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=LONGEST_CALL_SECONDS,
            check=False,
        )
    except subprocess.TimeoutExpired as late:
        if b"unable to accept job" in (late.stderr or b""):  # sbatch waits by itself at MaxJobCount
            raise Refusal(
                f"{command[0]} failed: SLURM is unable to accept jobs, since it has too many"
            ) from None
        raise QueueUnreachable(f"{command[0]} gave no answer in {LONGEST_CALL_SECONDS} s") from None
    except OSError as error:
        raise Refusal(f"{command[0]}: {error.strerror}") from None
    if not answer.returncode:
        return answer.stdout
    lines = (answer.stderr or answer.stdout).strip().splitlines()
    words = " ".join(line.removeprefix(f"{command[0]}: ").removeprefix("error: ") for line in lines)
    is_away = answer.returncode < 0 or not words or (_AWAY.search(words) and not _FULL.search(words))
    kind = QueueUnreachable if is_away else Refusal
    raise kind(f"{command[0]} failed: {words or f'status {answer.returncode}'}")


def call(*command: str, patience: float = PATIENCE_SECONDS) -> str:
    """Return the output of a command that does no harm if it is run twice. Any failure is tried again."""
    refusals = 0
    for is_last in attempts(patience):
        try:
            return call_once(*command)
        except QueueUnreachable as error:
            refusals += isinstance(error, Refusal)
            if is_last or refusals > 2:
                raise
    raise AssertionError("the last attempt raises")


def attempts(patience: float) -> Iterator[bool]:
    """Yield for each attempt whether it is the last, with pauses that grow."""
    end, pause = time.monotonic() + patience, 0.5
    while time.monotonic() + pause < end:
        yield False
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_SECONDS)
    yield True


def on_cluster(name: str | None, patience: float = PATIENCE_SECONDS) -> list[str]:
    """Return the option that sends a command to a cluster. The own one needs none, and so no accounting."""
    return [] if name in (None, settings_of(None, patience).get("ClusterName")) else [f"--clusters={name}"]


def settings_of(cluster: str | None, patience: float = PATIENCE_SECONDS) -> dict[str, str]:
    """Return a cluster's configuration. It is asked for once."""
    known = _known_settings(cluster, os.environ.get("SLURM_CONF"))
    if not known:
        option = on_cluster(cluster, patience) if cluster else []
        text = call("scontrol", *option, "show", "config", patience=patience)
        known.update(re.findall(r"^(\w+)\s*= (.*)$", text, re.MULTILINE))
    return known


@cache
def _known_settings(cluster: str | None, conf: str | None) -> dict[str, str]:
    return {}


def seconds_in(duration: str) -> float | None:
    """Return the seconds in one of SLURM's durations, such as `90`, `4:57` or `1-12`. None if unlimited."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", duration.strip())
    if not found:
        return None
    numbers = list(map(int, found[2].split(":")))
    units = (3600, 60, 1) if found[1] or len(numbers) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(n * unit for n, unit in zip(numbers, units, strict=False))
