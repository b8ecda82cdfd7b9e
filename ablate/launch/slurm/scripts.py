"""From a launcher profile to the sbatch options of each stage."""

import shlex
from itertools import takewhile
from typing import Any

from submitit.slurm.slurm import _make_sbatch_string

from ablate.launch.environment import RENDEZVOUS, SETTINGS, WARNING_SIGNAL, warning_signal
from ablate.spec.launcher import LauncherConfig
from ablate.store.logs import MASKER

COLLECT = "collect"
COLLECT_MINUTES = 60
# For what the script itself prints. `cat` steps in where Python starts only after the user's `setup` lines.
_MASK_OUTPUT = [
    f"exec > >({shlex.join(MASKER)} 2>/dev/null || cat) 2>&1",
    # SLURM kills what is left when the script ends, and the last lines say why a job did not start.
    'trap "exec >&- 2>&-; timeout 5 tail --pid=$! -s 0.05 -f /dev/null >/dev/null" EXIT',
]


def parameters(launcher: LauncherConfig, study: str, stage: str, after: list[str]) -> dict[str, Any]:
    """For submitit's `SlurmExecutor`. Only training is spread out, and the table is made without a GPU."""
    gpus = 1 if launcher.gpus_per_run is None else launcher.gpus_per_run
    extra = {name.replace("_", "-"): value for name, value in launcher.sbatch.items()}
    asks_itself = any(map(_is_gpu_option, extra))
    # submitit reads the signal's name here for the script, and again in the job for its handler.
    variables = SETTINGS | {WARNING_SIGNAL: warning_signal().name.removeprefix("SIG")}
    # sbatch reads `#SBATCH` lines only up to the first command.
    comments = list(takewhile(lambda line: line.startswith("#"), launcher.setup))
    options: dict[str, Any] = {
        "job_name": f"{study}.{stage}",
        "partition": launcher.partition,
        "account": launcher.account,
        "qos": launcher.qos,
        "constraint": launcher.constraint,
        "time": launcher.timeout_min,
        "signal_delay_s": min(launcher.signal_delay_s, launcher.timeout_min * 30),
        "mem": launcher.mem_gb and f"{round(launcher.mem_gb * 1024)}M",
        "cpus_per_task": launcher.cpus_per_task,
        "nodes": launcher.nodes if stage == "train" else 1,
        "ntasks_per_node": 1,
        "gpus_per_node": None if asks_itself else launcher.gpus_of(stage, gpus) or None,
        "array_parallelism": launcher.slots or 10**6,
        "stderr_to_stdout": True,
        "setup": [
            *comments,
            *_MASK_OUTPUT,
            *launcher.setup[len(comments) :],
            "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items()),
            f"unset {' '.join(RENDEZVOUS)}",
        ],
        # One supervisor for the whole allocation; it starts the other nodes for each attempt.
        "srun_args": [
            "--nodes=1",
            "--ntasks=1",
            *([f"--cpus-per-task={launcher.cpus_per_task}"] if launcher.cpus_per_task else []),
        ],
    }
    if stage == COLLECT:
        options |= {
            "gpus_per_node": None,
            "constraint": None,
            "mem": "4G",
            "cpus_per_task": 1,
            "srun_args": [],
        }
        options["time"] = min(COLLECT_MINUTES, launcher.timeout_min)
        extra = {name: value for name, value in extra.items() if not _is_resource_option(name)}
        extra |= {name.replace("_", "-"): value for name, value in launcher.cpu_sbatch.items()}
    dependencies = [extra.pop("dependency", None), "afterany:" + ":".join(after) if after else None]
    options["dependency"] = ",".join(filter(None, dependencies)) or None
    if any(name.startswith("mem") for name in extra):
        options["mem"] = None  # SLURM takes only one kind of memory request
    # submitit spells its own options with `_`, and must see the user's as the same ones.
    options["additional_parameters"] = {
        name.replace("-", "_"): value
        for name, value in extra.items()
        if value is not None and value is not False
    }
    return {name: value for name, value in options.items() if value is not None}


def script(options: dict[str, Any], command: str, folder: str, elements: int) -> str:
    """What submitit would hand to sbatch. It needs no SLURM, so a dry run works on a laptop."""
    return _make_sbatch_string(command, folder, map_count=elements if elements > 1 else None, **options)


def _is_gpu_option(name: str) -> bool:
    return name == "gres" or name.startswith("gpus")


def _is_resource_option(name: str) -> bool:
    return "gpu" in name or name.startswith(("gres", "mem", "cpus", "exclusive", "constraint", "nodelist"))
