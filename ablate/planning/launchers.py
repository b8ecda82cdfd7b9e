"""Composes the launcher's settings from a profile and overrides, also in the spellings of Hydra's plugins."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablate.launch.backends.base import backend_for
from ablate.launch.distributed import read_profile
from ablate.launch.environment import warning_signal
from ablate.planning import folders
from ablate.planning.hydra import tree
from ablate.planning.hydra.groups import setting_type
from ablate.planning.hydra.overrides import Change
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.launcher import LauncherConfig
from ablate.spec.reader import read_yaml
from ablate.spec.schema import validate
from ablate.spec.secrets import require_no_keys
from ablate.spec.version import require_extra

_SHARDING = "use launcher.accelerate=zero3, which shards the weights with DeepSpeed"
_HYDRA_LAUNCHERS = {"submitit_slurm": "slurm", "submitit_local": "local", "basic": "local", "joblib": "local"}
_HYDRA_KEYS = {
    "gpus_per_node": "gpus_per_run",
    "array_parallelism": "slots",
    "n_jobs": "slots",
    "max_num_timeout": "rounds",
    "additional_parameters": "sbatch",
    "name": "sbatch.job_name",
}
_HYDRA_SBATCH_KEYS = (
    "gres",
    "comment",
    "exclude",
    "cpus_per_gpu",
    "gpus_per_task",
    "mem_per_gpu",
    "mem_per_cpu",
)


def is_launcher_key(key: str) -> bool:
    return key.partition(".")[0] == "launcher" or key.startswith(("hydra/", "hydra."))


def compose_launcher(
    changes: Sequence[Change], project: Path, start: dict[str, Any] | None = None
) -> LauncherConfig:
    """Return the profile that `changes` choose, else `start`, else `local`, with the rest applied."""
    changes = [_from_hydra(change) for change in changes]
    choice = next((str(c.value) for c in reversed(changes) if c.key == "launcher"), None)
    profile = start if start and not choice else _profile(choice or "local", project, [])
    settings = {"launcher": tree.merged(LauncherConfig().model_dump(), profile)}
    for change in changes:
        if change.key != "launcher":
            tree.apply(settings, change)
    require_no_keys(settings)
    launcher = validate(LauncherConfig, settings["launcher"], "launcher.")
    backend_for(launcher).validate(launcher)
    warning_signal()
    if launcher.accelerate is None:
        return launcher
    path = folders.find("launchers/accelerate", "launcher.accelerate", launcher.accelerate, project)
    profile = read_profile(path)
    fault = _fault_in_profile(profile, launcher)
    if fault:
        raise UserError(f"launcher.accelerate={path.stem}: {fault}")
    if profile.get("distributed_type") == "DEEPSPEED":
        require_extra("deepspeed", f"launcher.accelerate={path.stem}")
    return launcher.model_copy(update={"accelerate": str(path)})


def require_same_precision(config: Config) -> None:
    """Raise `UserError` if the Accelerate config asks for another precision than `train.precision` gives."""
    path, precision = config.launcher.accelerate, config.train.precision
    asked = read_profile(Path(path)).get("mixed_precision") if path else None
    if path and asked in ("bf16", "fp16") and asked != ("bf16" if precision == "auto" else precision):
        raise UserError(
            f"launcher.accelerate={Path(path).stem} has mixed_precision: {asked}, but train.precision="
            f"{precision} decides; set train.precision={asked}, or remove that line"
        )


def require_whole_4_bit_weights(config: Config) -> None:
    """Raise `UserError` if the Accelerate config would shard the weights of QLoRA."""
    path = config.launcher.accelerate
    deepspeed = read_profile(Path(path)).get("deepspeed_config") if path else None
    if config.model.load_in_4bit and deepspeed and deepspeed.get("zero_stage") == 3:
        raise UserError(
            "model.load_in_4bit: ZeRO-3 cannot shard 4-bit weights; set launcher.accelerate=zero2 or ddp"
        )


def _fault_in_profile(profile: dict[str, Any], launcher: LauncherConfig) -> str | None:
    """Return why an Accelerate config cannot work, with the fix."""
    kind = profile.get("distributed_type", "MULTI_GPU")
    if kind in ("NO", "MULTI_CPU"):
        if launcher.world_size > 1:
            return f"distributed_type: {kind} starts one process, and not {launcher.world_size}; use ddp"
    elif kind not in ("MULTI_GPU", "DEEPSPEED"):
        return f"{kind} is not supported; {_SHARDING}"
    if profile.get("parallelism_config"):
        return f"parallelism_config needs FSDP, which is not supported; {_SHARDING}"
    if profile.get("mixed_precision") == "fp8":
        return "mixed_precision: fp8 is not supported; remove that line, and set train.precision"
    starter = (profile.get("deepspeed_config") or {}).get("deepspeed_multinode_launcher")
    if kind == "DEEPSPEED" and launcher.nodes > 1 and starter != "standard":
        return "SLURM starts the nodes; add `deepspeed_multinode_launcher: standard` to its deepspeed_config"
    return None


def _profile(name: str, project: Path, seen: list[str]) -> dict[str, Any]:
    """Return a profile's settings, on top of those of the profile that it `extends`."""
    if name in seen:
        raise UserError(
            f"launcher={name}: the profile extends itself; give it a name that differs from the profile "
            "that it extends"
        )
    settings = read_yaml(
        folders.find("launchers", "launcher", name, project), lambda keys: setting_type(("launcher", *keys))
    )
    base = settings.pop("extends", None)
    if base is None:  # a user's slurm.yaml need not repeat what its name says
        return {"kind": "slurm" if name == "slurm" else "local"} | settings
    return tree.merged(_profile(str(base), project, [*seen, name]), settings)


def _from_hydra(change: Change) -> Change:
    if change.key == "hydra/launcher":
        return Change("launcher", _HYDRA_LAUNCHERS.get(str(change.value), change.value))
    if not change.key.startswith(("hydra/", "hydra.")):
        return change
    if not change.key.startswith("hydra.launcher."):
        raise UserError(f"{change.key} is a setting of Hydra's own runner; use root=, name= and launcher.*")
    name, dot, below = change.key.removeprefix("hydra.launcher.").partition(".")
    if name == "tasks_per_node" and change.value == 1:
        return Change("launcher.sbatch", {})  # what ablate asks for anyway
    name = f"sbatch.{name}" if name in _HYDRA_SBATCH_KEYS else _HYDRA_KEYS.get(name, name)
    return replace(change, key=f"launcher.{name}{dot}{below}", action="set")
