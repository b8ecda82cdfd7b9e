"""The environment variables that jobs get, and those that they must not inherit."""

import os
import signal

from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig

# These must be set before the libraries are imported.
SETTINGS = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONHASHSEED": "0",  # so that the order of a set in the user's code is the same in every slot
}
# A parent's own rendezvous would make two runs on one host meet.
RENDEZVOUS = ("MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
WARNING_SIGNAL = "SUBMITIT_PREEMPT_SIGNAL"


def warning_signal() -> signal.Signals:
    """Return the signal with which SLURM warns a job of its time limit."""
    name = os.environ.get(WARNING_SIGNAL, "USR2")
    if f"SIG{name}" not in signal.Signals.__members__ or name in ("KILL", "STOP"):
        raise UserError(
            f"{WARNING_SIGNAL}={name} is not a signal that a job can catch; set it to USR1 or USR2"
        )
    return signal.Signals[f"SIG{name}"]


def interpreter(launcher: LauncherConfig, usual: str) -> list[str]:
    """Return the last of srun's arguments, up to the Python that runs a job. `usual` is the command's own."""
    wrapper = launcher.wrapper
    if wrapper:  # these signals reach it too, and the job must live to save itself
        warning = warning_signal().name.removeprefix("SIG")
        wrapper = ["/bin/sh", "-c", f'trap "" {warning} TERM; exec "$@"', "sh", *wrapper]
    return [*launcher.srun_args, *wrapper, launcher.python or usual]


def for_jobs() -> dict[str, str]:
    """Return the environment for a process that runs jobs."""
    return {name: value for name, value in os.environ.items() if name not in RENDEZVOUS} | SETTINGS


def outside_slurm_job(keep: tuple[str, ...] = ()) -> dict[str, str]:
    """Return the environment without the present job's shape, which a new job would take for its own.

    submitit's `clean_env` would also drop SLURM_CONF, without which some sites have no cluster.
    """
    of_job = ("SLURM_", "SLURMD_", "SRUN_", "SUBMITIT_") if "SLURM_JOB_ID" in os.environ else ()
    kept = ("SLURM_CONF", *keep)
    return {k: v for k, v in os.environ.items() if not k.startswith(of_job) or k.startswith(kept)}
