"""The doctor's small study, which goes through the launcher as any study does."""

import traceback
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from huggingface_hub.constants import HF_HUB_CACHE

from ablate import api
from ablate.doctor import task
from ablate.doctor.lines import Line
from ablate.doctor.node import Expected
from ablate.launch.backends.base import OnPoll, backend_for
from ablate.launch.cancel import cancel_runs
from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import quoted
from ablate.planning.launchers import compose_launcher, is_launcher_key
from ablate.planning.planner import plan_study
from ablate.planning.sweep import Request, expand
from ablate.rollout.generators import why_not_vllm
from ablate.scheduling.graph import Job, graph_of
from ablate.spec.config import Config
from ablate.spec.errors import UserError, one_line
from ablate.spec.launcher import LauncherConfig
from ablate.spec.secrets import hidden
from ablate.store.files import try_json, write_text
from ablate.tasks.episode import Episode
from ablate.trainers.start_policy import build_codec, build_model

Display = Callable[[], AbstractContextManager[OnPoll]]

STALL_MINUTES = 10
QUEUE_MINUTES = 30
# Large enough that an engine which missed an update differs clearly from the trainer.
RATE_OF_RANDOM_MODEL, RATE_OF_GIVEN_MODEL = 1e-2, 2e-4
_RANDOM_MODEL = "model"  # in the doctor's folder
_STUDY = (
    "name=doctor", "task=prompts", "task._target_=ablate.doctor.task.Probe", "task.max_turns=2",
    "task.max_turn_length=8", "task.max_completion_length=48", "reward=uniform", "curriculum=none",
    "tracking=none", "eval=default", "seed=1",
)  # fmt: skip
_FIXED = ("train.max_steps", "train.epochs", "train.save_steps", "train.prompts_per_step")


@dataclass(frozen=True)
class Exam:
    """The study, under the user's overrides."""

    folder: Path
    given: Sequence[str]
    overrides: list[str]
    launcher: LauncherConfig
    config: Config

    @classmethod
    def of(cls, given: Sequence[str], folder: Path) -> Self:
        """Compose it, or raise `UserError`. This writes nothing."""
        keys = [word.lstrip("+~").partition("=")[0] for word in given]
        for key in keys:
            if key in _FIXED or not (is_launcher_key(key) or key.partition(".")[0] in ("model", "train")):
                raise UserError(
                    f"`ablate doctor` does not accept {key}; give only launcher, model, train and root"
                )
        composer = Composer(Path.cwd())
        launcher = compose_launcher(expand(Request(list(given)), composer).launcher, composer.project)
        model = [
            f"model={quoted(str(folder / _RANDOM_MODEL))}",
            f"train.learning_rate={RATE_OF_RANDOM_MODEL}",
        ]
        if {"model", "model.name"} & set(keys):
            model = [f"train.learning_rate={RATE_OF_GIVEN_MODEL}"]
        steps = [f"train.max_steps={task.STEPS}", f"train.save_steps={task.SAVED_STEP}"]
        steps.append(f"train.prompts_per_step={task.GROUPS_PER_PROCESS * launcher.world_size}")
        words = [*_STUDY, *model, *steps, *given, *_limits(launcher)]
        config = composer.config(expand(Request(words), composer).variants[0].changes)
        return cls(folder, given, words, launcher, config)

    def but(self, *overrides: str) -> Self:
        """Return the study with further overrides."""
        return self.of([*self.given, *overrides], self.folder)

    @property
    def on_gpu(self) -> bool:
        return self.config.train.device != "cpu" and bool(backend_for(self.launcher).gpus(self.launcher))

    @property
    def why_not_vllm(self) -> str | None:
        return why_not_vllm(self.config, "train", self.on_gpu, has_choices=False)

    def expected(self, cache_marker: Path | None) -> Expected:
        return Expected(
            on_gpu=self.on_gpu,
            wants_gpu=self.config.train.device != "cpu" and self.launcher.gpus_per_run != 0,
            processes=self.launcher.world_size,
            nodes=self.launcher.nodes,
            cache=HF_HUB_CACHE,
            cache_marker=cache_marker,
        )

    def run(self, name: str, cache_marker: Path | None, display: Display) -> "Trial":
        """Plan, run and report the study in a root of this name. Only an interruption is raised."""
        trial = Trial(self, self.folder / name)
        try:
            if self.config.model.name == str(self.folder / _RANDOM_MODEL):
                _save_random_model(self.folder / _RANDOM_MODEL)
            write_text(trial.root / task.EXPECTED, self.expected(cache_marker).model_dump_json())
            planned = plan_study(Request([*self.overrides, f"root={quoted(str(trial.root))}"]))
            trial.jobs = list(graph_of(planned.study).values())
            launch = api.start(planned)
            assert launch, "the root is new"
            try:
                with display() as on_poll:
                    api.follow(launch, on_poll)
            except KeyboardInterrupt:  # a queue would go on with the jobs
                with suppress(UserError):
                    cancel_runs(planned.study, planned.study.plan.runs)
                raise
            api.finish(planned, launch)
        except Exception as error:
            trial.error = one_line(error)
            with suppress(OSError):
                write_text(trial.root / "command.log", hidden(traceback.format_exc()))
        return trial


@dataclass
class Trial:
    """What one run of the study has left."""

    exam: Exam
    root: Path
    error: str | None = None  # of the command itself, and not of a job
    jobs: list[Job] = field(default_factory=list)

    @property
    def failure(self) -> str | None:
        """The first thing that went wrong."""
        errors = (job.folder.record().error for job in self.jobs if not job.done())
        return next(filter(None, errors), self.error)

    def seen(self) -> list[Line]:
        """Return the lines that the jobs have left."""
        files = sorted((self.root / task.SEEN).glob("*.json"))
        return [Line.model_validate(line) for file in files for line in try_json(file)]


def _limits(launcher: LauncherConfig) -> list[str]:
    """Return the overrides under which what is broken fails soon. The one retry is for the resume."""
    limits = ["launcher.retries=1", f"launcher.stall_minutes={STALL_MINUTES}"]
    if backend_for(launcher).has_queue:
        minutes = min(launcher.timeout_min, QUEUE_MINUTES)
        limits += [f"launcher.timeout_min={minutes}", "launcher.rounds=0", "launcher.jobs_per_allocation=2"]
    return [*limits, *(f"~launcher.services.{name}" for name in launcher.services)]


def _save_random_model(folder: Path) -> None:
    """Save a Llama of two layers. Its heads have a size that vLLM's kernels take."""
    from safetensors.torch import save_file
    from transformers import set_seed

    size = {"layers": 2, "width": 128, "heads": 2, "vocabulary": 320, "context": 256}
    sections = {"task": {"_target_": ""}, "model": {"scratch": size}, "warm_start": {"steps": 1}}
    config = Config.model_validate(sections)
    codec = build_codec([Episode({}, "a")], config)
    set_seed(0)
    model = build_model(config, codec)
    model.config.architectures = [type(model).__name__]
    # The model's own `save_pretrained` would import DeepSpeed, which a login node may not be fit for.
    for part in (model.config, codec.tokenizer):
        part.save_pretrained(folder)
    save_file(dict(model.named_parameters()), folder / "model.safetensors", {"format": "pt"})
