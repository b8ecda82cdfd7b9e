"""The `Trainer` protocol, and the lookup of the trainer that a config names.

To add a trainer, write `ablate/trainers/NAME.py` (or a folder) that exposes `TRAINER`, and choose it with
`train.trainer=NAME`. Planning imports that module, so it must import torch only inside its methods.

Example:
    class Untrained:
        can = Capabilities()

        def validate(self, config: Config) -> None:
            pass

        def train(self, run: Training) -> None:
            add_checkpoint(run.folder, run.config.train.max_steps, run.start.base)

    TRAINER = Untrained()
"""

import importlib
import importlib.util
import pkgutil
import re
import shutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ablate import trainers
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.store.files import remove, share
from ablate.store.runs import Checkpoint, RunFolder

if TYPE_CHECKING:
    from ablate.rollout.policy import Policy
    from ablate.tasks.scorer import Scorer
    from ablate.trainers.handover import Handover

_NOT_WEIGHTS = shutil.ignore_patterns("checkpoint-*", "optimizer*", "global_step*", "metrics.jsonl", "runs")


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a trainer does in ablate's way. Planning and launching ask this, and never for its name.

    Attributes:
        use_rollouts: It trains on ablate's rollouts, rewards and advantages, so ablate can predict and check
            what a setting does. If not, any setting or variable of the config may decide the result.
        resume: It goes on from `Training.resume`, which may come from a fork's parent or a shorter run.
            If not, it finds its own place to go on from.
        distribute: ablate may call `train` in several processes, one for each GPU. If not, `train` is
            called once, and sees all GPUs of the job.
        report_progress: It reports each step to a `ProgressClock`. If not, any output is a sign of life.
        share_beginning: It calls `Training.handover`, so that steps which runs have in common are trained
            once. If not, each run trains all of its own.
    """

    use_rollouts: bool = False
    resume: bool = False
    distribute: bool = False
    report_progress: bool = False
    share_beginning: bool = False


@dataclass(frozen=True, kw_only=True)
class Training:
    """All that a trainer gets for one run.

    Attributes:
        config: The run's settings, with each model and file as a local path.
        folder: Where its metrics and checkpoints go.
        start: The start policy.
        scorer: Builds and prepares the task, and returns its scorer. This runs the user's code.
        resume: The checkpoint to go on from. Always None unless the trainer `can.resume`.
        handover: Hands checkpoints to the runs that begin as this one does, if it `can.share_beginning`.
        hub_base: `name@commit`, if the base model of the start policy is on the hub.
        longest_prompt: Its tokens, where planning has counted them.
        loss_bytes: The memory of the loss without activation checkpointing, for each kind of device.
    """

    config: Config
    folder: RunFolder
    start: "Policy"
    scorer: "Callable[[], Scorer]"
    resume: Checkpoint | None = None
    handover: "Handover | None" = None
    hub_base: str | None = None
    longest_prompt: int | None = None
    loss_bytes: Mapping[str, int] = field(default_factory=dict)


class Trainer(Protocol):
    """Turns a start policy into the checkpoints of a run."""

    can: Capabilities

    def validate(self, config: Config) -> None:
        """Raise `UserError` for a setting that would fail or be ignored.

        The preflight process calls this before any job starts, so it may import torch.
        """

    def train(self, run: Training) -> None:
        """Train to `train.max_steps`, and leave the checkpoint of that step in `run.folder`.

        A step that `eval.every` names needs a checkpoint too. Raise `Interrupted`, `Diverged` or `Killed`
        to end early.
        """


class Interrupted(Exception):
    """A stop was asked for, and all that was done so far is saved."""


class Diverged(Exception):
    """The loss or the weights stopped being numbers."""


class Killed(Exception):
    """A process that did the work was killed, so another attempt may well succeed."""


def trainer_for(config: Config) -> Trainer:
    """Return the trainer that the config names, or raise `UserError`. This imports no torch.

    Example:
        if trainer_for(config).can.resume: ...
    """
    name = config.train.trainer_name
    module = f"{trainers.__name__}.{name}"
    trainer: Trainer | None = None
    if name.isidentifier() and importlib.util.find_spec(module):
        trainer = getattr(importlib.import_module(module), "TRAINER", None)
    if trainer is None:
        raise UserError(f"train.trainer={name}: no such trainer; choose from {', '.join(_known_names())}")
    return trainer


def add_checkpoint(folder: RunFolder, step: int, model: Path) -> None:
    """Keep a folder that `save_pretrained` wrote as the run's checkpoint of `step`, without an optimizer."""
    remove(folder.staging)
    shutil.copytree(model, folder.staging, copy_function=share, ignore=_NOT_WEIGHTS)
    folder.checkpoint(step).seal(folder.staging, resumable=False)


def _known_names() -> list[str]:
    """Return the modules that set `TRAINER`. They are only read, since some others import torch."""
    names = []
    for module in pkgutil.iter_modules(trainers.__path__):
        spec = importlib.util.find_spec(f"{trainers.__name__}.{module.name}")
        if spec and spec.origin and re.search(rb"^TRAINER\b", Path(spec.origin).read_bytes(), re.MULTILINE):
            names.append(module.name)
    return sorted(names)
