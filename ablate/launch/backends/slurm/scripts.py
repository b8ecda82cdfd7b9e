"""Turns a launcher profile into the sbatch script of each stage."""

import re
import shlex
from itertools import takewhile
from pathlib import Path
from typing import Any

from submitit.slurm.slurm import _make_sbatch_string

from ablate.launch.backends.slurm.commands import seconds_in
from ablate.launch.backends.slurm.site import Site
from ablate.launch.environment import RENDEZVOUS, SETTINGS, WARNING_SIGNAL, interpreter, warning_signal
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig, require_one_line
from ablate.store.logs import MASKER

COLLECT = "collect"
COLLECT_MINUTES = 60
REQUEUE = 75  # the status with which an allocation asks its script to requeue it
BEGAN = "ABLATE_ALLOCATED_AT"
_MODULE = ["-P", "-u", "-m", "ablate.launch.backends.slurm"]
_OWN_OPTIONS = ("array", "signal", "output", "error", "ntasks", "ntasks-per-node", "nodes", "wrap")
_NO_JOB_ID = ("wait", "test-only", "quiet", "help", "usage", "version")
_MEMORY = ("mem", "mem-per-cpu", "mem-per-gpu")
_CORES = ("cpus-per-task", "cpus-per-gpu")
_GPUS = ("gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket")
_GPU_ITEM = re.compile(r"(?:gres[:/])?gpu(?P<kind>(?::(?!\d+$)[^:]+)*)(?::(?P<count>\d+))?")
# For what the script itself prints. `cat` steps in where Python starts only after the user's `setup` lines.
_MASK_OUTPUT = [
    f"exec > >({shlex.join(MASKER)} 2>/dev/null || cat) 2>&1",
    # SLURM kills what is left when the script ends, and the last lines say why a job did not start.
    'trap "exec >&- 2>&-; timeout 5 tail --pid=$! -s 0.05 -f /dev/null >/dev/null" EXIT',
]

Options = dict[str, Any]


def check_options(launcher: LauncherConfig) -> None:
    """Raise `UserError` for an option that ablate sets itself, or that would not stay on its line."""
    for key in ("partition", "account", "qos", "constraint"):
        require_one_line(f"launcher.{key}", getattr(launcher, key) or "")
    for section in ("sbatch", "cpu_sbatch"):
        for name, value in getattr(launcher, section).items():
            key = f"launcher.{section}.{name}"
            if not re.fullmatch(r"[A-Za-z][\w-]*", name):
                raise UserError(f"{key!r} is not the name of an option; write it as in `mail-type: FAIL`")
            if name.replace("_", "-") in _OWN_OPTIONS:
                raise UserError(f"{key} is set by ablate; see launcher.slots, nodes and signal_delay_s")
            if name.replace("_", "-") in _NO_JOB_ID and value:
                raise UserError(f"{key} would keep sbatch from printing the job's id; leave it out")
            require_one_line(key, str(value))


def shape(launcher: LauncherConfig, stage: str) -> tuple[int, int]:
    """Return the nodes of a stage's allocation, and the GPUs on each. Only training is spread out."""
    per_run = 1 if launcher.gpus_per_run is None else launcher.gpus_per_run
    return launcher.nodes if stage == "train" else 1, launcher.gpus_of(stage, per_run)


def minutes(launcher: LauncherConfig) -> float:
    """Return the time limit that a run's allocation asks for."""
    return (seconds_in(str(launcher.sbatch.get("time") or "")) or 60 * launcher.timeout_min) / 60


def warning_seconds(launcher: LauncherConfig) -> int:
    return min(launcher.signal_delay_s, int(30 * minutes(launcher)))


def overruled_gpus(launcher: LauncherConfig, site: Site) -> str | None:
    """Return a note if an option names another number of GPUs than training gets."""
    given, used = _given(launcher, site), options_of(launcher, site, "train")
    for name in ("gres", *_GPUS):
        if name in given and str(given[name]) != str(used.get(name)) and re.search(r"\d$", str(given[name])):
            gpus = shape(launcher, "train")[1]
            return f"{name}={given[name]} gives the kind of GPU, and launcher.gpus_per_run={gpus} how many"
    return None


def script(
    launcher: LauncherConfig,
    site: Site,
    study: str,
    stage: str,
    after: list[str],
    words: list[str],
    logs: Path,
    size: int,
) -> str:
    """Return the script that runs ablate with `words` in `size` allocations, once `after` have ended.

    This needs no SLURM, so a dry run works on a laptop.
    """
    options = {"job-name": f"{study}.{stage}"} | options_of(launcher, site, stage)
    dependencies = [options.get("dependency"), "afterany:" + ":".join(after) if after else None]
    options["dependency"] = ",".join(filter(None, dependencies)) or None
    options["requeue"] = not options.get("no-requeue") and launcher.sbatch.get(
        "requeue", True
    )  # off on some sites
    warning = warning_signal().name.removeprefix("SIG")
    options["signal"] = f"{warning}@{warning_seconds(launcher)}"
    # One supervisor for the whole allocation; it starts the other nodes for each attempt.
    step = ["--nodes=1", "--ntasks=1", "--export=ALL"]  # or `setup` would not reach it under --export=NONE
    step += [f"--cpus-per-task={options['cpus-per-task']}"] if options.get("cpus-per-task") else []
    # sbatch reads `#SBATCH` lines only up to the first command.
    comments = list(takewhile(lambda line: line.startswith("#"), launcher.setup))
    setup = [
        *comments,
        f"export {BEGAN}=$(date +%s)",
        *([_exported(site.variables)] if site.variables else []),
        *_MASK_OUTPUT,
        *launcher.setup[len(comments) :],
        _exported(SETTINGS | {WARNING_SIGNAL: warning}),
        f"unset {' '.join(RENDEZVOUS)}",
        *_choice_of_python(launcher, site, stage),
    ]
    # Here, since a container may lack SLURM's commands. The last element's SLURM_JOB_ID is its array's.
    own_id = "${SLURM_ARRAY_JOB_ID}_${SLURM_ARRAY_TASK_ID}" if size > 1 else "$SLURM_JOB_ID"
    requeue = f'scontrol requeue "{own_id}"'
    return _make_sbatch_string(
        f'"${{ablate[@]}}" {shlex.join([*_MODULE, *words])} || status=$?',
        logs,
        map_count=size if size > 1 else None,
        array_parallelism=size,
        stderr_to_stdout=True,
        wckey=None,  # type: ignore[arg-type]
        setup=setup,
        srun_args=step,
        teardown=[f'[ "${{status:=0}}" != {REQUEUE} ] || {requeue}', 'exit "$status"'],
        # submitit spells its own options with `_`, and must see ours as the same ones.
        additional_parameters={
            n.replace("-", "_"): v for n, v in options.items() if v is not None and v is not False
        },
    )


def _exported(variables: dict[str, str]) -> str:
    return "export " + " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _choice_of_python(launcher: LauncherConfig, site: Site, stage: str) -> list[str]:
    """Return the lines that set `ablate` to the rest of srun's arguments, up to the interpreter."""
    lines = [f"ablate=({shlex.join(interpreter(launcher, site.python))})"]
    if stage == COLLECT and interpreter(launcher, site.python) != [site.python]:
        # Outside the container it has SLURM's commands, and needs no image.
        own = shlex.quote(site.python)
        lines.append(f"if {own} -P -c 'import ablate' 2>/dev/null; then ablate=({own}); fi")
    return lines


def options_of(launcher: LauncherConfig, site: Site, stage: str) -> Options:
    """Return the sbatch options of a stage, by their names on the command line."""
    options = _given(launcher, site)
    if site.clusters(launcher):
        options |= {"cluster": None, "clusters": site.cluster or site.clusters(launcher)}
    if stage == COLLECT:
        return _of_collector(options, launcher, site)
    nodes, gpus = shape(launcher, stage)
    parts = gpus or (launcher.processes_per_node if stage == "train" else 1)
    # Many sites would give one core and little memory, whatever the GPUs.
    if site.share and not options.keys() & {*_CORES, "exclusive"}:
        options["cpus-per-task"] = parts * site.share.cores
    if site.share and not options.keys() & {*_MEMORY, "exclusive"}:
        options["mem"] = f"{parts * site.share.megabytes}M"
    return _with_gpus(options, nodes, gpus) | {"nodes": nodes, "ntasks-per-node": 1}


def _given(launcher: LauncherConfig, site: Site) -> Options:
    """Return the profile's options, and of those from variables the kinds that it does not set."""
    own: Options = {name: getattr(launcher, name) for name in ("partition", "account", "qos", "constraint")}
    own |= {"time": launcher.timeout_min, "cpus-per-task": launcher.cpus_per_task}
    own["mem"] = launcher.mem_gb and f"{round(launcher.mem_gb * 1024)}M"
    own = {name: value for name, value in own.items() if value is not None}
    return _over(_over(dict(site.options), own), launcher.sbatch)


def _over(base: Options, changes: Options) -> Options:
    """Return `base` with `changes`. A null takes an option out, and SLURM takes one of each kind."""
    changes = {name.replace("_", "-"): value for name, value in changes.items()}
    kinds = [kind for kind in (_MEMORY, _CORES, _GPUS) if any(changes.get(name) is not None for name in kind)]
    kept = {name: value for name, value in base.items() if not any(name in kind for kind in kinds)}
    return {
        name: value for name, value in (kept | changes).items() if value is not None and value is not False
    }


def _with_gpus(options: Options, nodes: int, gpus: int) -> Options:
    """Return the options with `gpus` on each node, in the form and of the kind that the profile names."""
    items = str(options.get("gres", "")).split(",")
    named = next(filter(None, map(_GPU_ITEM.fullmatch, items)), None)
    others = [item for item in items if item and not _GPU_ITEM.fullmatch(item)]
    form = next((name for name in _GPUS if name in options), None)
    found = {name: value for name, value in options.items() if name not in ("gres", *_GPUS)}
    if not gpus:
        found = {name: value for name, value in found.items() if "gpu" not in name and name != "gres-flags"}
    elif named:
        others.insert(0, f"gpu{named['kind']}:{gpus}")
    elif not any(item.startswith(("shard", "mps")) for item in others):  # these are parts of a GPU
        kind = re.sub(r":?\d+$", "", f":{options[form]}") if form and ":" in str(options[form]) else ""
        count = gpus * nodes if form == "gpus" else gpus
        found[form or "gpus-per-node"] = f"{kind}:{count}".lstrip(":")
    return found | ({"gres": ",".join(others)} if others else {})


def _of_collector(options: Options, launcher: LauncherConfig, site: Site) -> Options:
    """Return the options of the job that makes the table. It has a GPU only where the site insists."""
    if site.collector_needs_gpu:
        options = _with_gpus({n: v for n, v in options.items() if n != "exclusive"}, 1, 1)
    else:
        resources = ("gres", "exclusive", "constraint", "nodelist", "tmp")
        options = {n: v for n, v in options.items() if "gpu" not in n and not n.startswith(resources)}
    small = {"mem": "4G", "cpus-per-task": 1, "time": min(COLLECT_MINUTES, max(1, int(minutes(launcher))))}
    return _over(_over(options, small), launcher.cpu_sbatch) | {"nodes": 1, "ntasks-per-node": 1}
