"""An arm's reward as one function, for training outside ablate."""

import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ablate.planning.replan import relocated
from ablate.rewards.weights import Scores, gated, schedule, total_reward, weights_at
from ablate.scheduling.scheduler import needed_runs
from ablate.spec import usercode
from ablate.spec.config import Config
from ablate.spec.errors import UserError
from ablate.spec.plan import Setup
from ablate.spec.schema import Role
from ablate.store.inputs import Inputs
from ablate.store.study import Study, find_runs
from ablate.tasks.agent.task import Agent
from ablate.tasks.components.arguments import Context, column_names
from ablate.tasks.data import as_task_row
from ablate.tasks.episode import Episode, Turn, turns_of
from ablate.tasks.loading import build_task, trained_part, with_task_schema
from ablate.tasks.prompts import Prompts
from ablate.tasks.scorer import Scorer

Step = int | Callable[[], int] | None
_GROUND_TRUTH_AS = ("ground_truth", "answer", "solution")


class PortableReward:
    """The reward of one arm. `step` tells its curriculum how many updates are finished."""

    def __init__(self, study: str, arm: str, root: Path, step: Step) -> None:
        self._config, self._step = _config_of(study, arm, root), step
        self._scorer = Scorer(build_task(trained_part(self._config.task)), reward=self._config.reward)
        if not isinstance(self._scorer.task, Prompts):
            raise UserError(f"{arm} is scored by a task of its own, which only ablate can run")
        if isinstance(self._scorer.task, Agent) and self._scorer.task.components:
            raise UserError(
                f"{arm} pays {self._scorer.task.components[0]}.get_reward, which TRL adds by itself with the "
                "weight 1; make that a function of `environments` in task.rewards"
            )
        self._one_at_a_time = threading.Lock()  # verl calls from many threads

    def for_trl(self) -> Callable[..., list[float | None]]:
        def reward(prompts: list[Any], completions: list[Any], **given: Any) -> list[float | None]:
            shared = {n: given.pop(n) for n in ("trainer_state", "log_metric", "log_extra") if n in given}
            tokens = given.pop("completion_ids", None) or [[]] * len(prompts)
            episodes = []
            for place, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
                row = as_task_row({name: values[place] for name, values in given.items()}, place)
                episodes.append(
                    _episode({self._prompt_field: prompt} | row, prompt, completion, tokens[place])
                )
            return [total for total, _ in self._pay(episodes, Context(training=True, **shared))]

        return reward

    def for_verl(self) -> Callable[..., dict[str, float]]:
        self._weights(None)  # so that a curriculum without its step fails now
        is_chat = self._was_trained_on_chats()
        reads_prompt = any("prompts" in c.signature.named and not c.weightless for c in self._scorer.added)

        def compute_score(
            data_source: Any, solution_str: str, ground_truth: Any, extra_info: Any = None, **_: Any
        ) -> dict[str, float]:
            info = dict(extra_info or {})
            if reads_prompt and self._prompt_field not in info:
                raise UserError(f"verl passes no prompt; put it into extra_info as {self._prompt_field}")
            row = info | dict.fromkeys(_GROUND_TRUTH_AS, ground_truth) | {"data_source": data_source}
            row |= {"reward_model": {"ground_truth": ground_truth}, "extra_info": info}
            prompt = info.get(self._prompt_field, "")
            if is_chat and isinstance(prompt, str):
                prompt = [{"role": "user", "content": prompt}]
            episode = _episode(as_task_row(row, 0), prompt, solution_str, [])
            ((total, scores),) = self._pay([episode], Context(training=True))
            # verl takes `score` for the reward, and needs the same numbers in every result.
            parts = {name: float("nan") if value is None else value for name, value in scores.items()}
            return parts | {"score": total or 0.0}

        return compute_score

    @property
    def _prompt_field(self) -> str:
        return str(self._scorer.task.config.prompt_field)

    def _was_trained_on_chats(self) -> bool:
        task = self._scorer.task
        if all(component.verl_name for component in self._scorer.added):
            return True
        return not isinstance(task.prompt(next(task.iter_rows(task.config.data, "train"))), str)

    def _pay(self, episodes: Sequence[Episode], context: Context) -> list[tuple[float | None, Scores]]:
        columns, reward = column_names(episode.row for episode in episodes), self._config.reward
        for component in self._scorer.added:
            if not (component.weightless or component.options.eval_only):
                component.require_columns(columns, "your data")
        weights = self._weights(context.trainer_state)
        with self._one_at_a_time:
            scores = self._scorer.score(episodes, context=replace(context, columns=columns))
        return [(total_reward(gated(score, reward), weights, reward), score) for score in scores]

    def _weights(self, trainer_state: Any) -> dict[str, float]:
        curriculum, step = self._config.curriculum, self._step() if callable(self._step) else self._step
        if step is None and trainer_state is None and len(schedule(curriculum)) > 1:
            raise UserError(
                "this arm has a curriculum, but the caller does not pass the training step; pass step= to "
                "reward_fn"
            )
        step = getattr(trainer_state, "global_step", 0) if step is None else step
        return weights_at(self._config.reward.weights, curriculum, step)


def _config_of(name: str, arm: str, root: Path) -> Config:
    found, runs = find_runs(f"{name}/{arm}", root)
    if found.plan.standalone:
        raise UserError(f"{found.plan.name} is an import or an export, and has no code of its rewards")
    study = Study(found.path, relocated(found.plan, found))
    paths = {run.path for run in runs}
    counted = [run for run in needed_runs(study) if run.path in paths and run.seed in study.plan.seeds]
    if len({(run.block, run.arm) for run in counted}) != 1:
        raise UserError(f"{arm} is not one arm of {study.plan.name}, or its tuning has not ended")
    config, setup = with_task_schema(study.plan.config_of(counted[0])), study.plan.setup_of(counted[0])
    if config.reward.control or config.train.scales_each_component:
        cause = "is a control" if config.reward.control else "uses normalize_then_sum, which has no total"
        raise UserError(f"{arm} {cause}, so its reward cannot be given as one function")
    project = Path(study.plan.project or ".")
    inputs = Inputs(study.store, project)
    _warn_of_edits(setup, inputs)
    usercode.import_from(project)
    return config.model_copy(update={"task": inputs.localize(config.task, setup.inputs, weights=True)})


def _warn_of_edits(setup: Setup, inputs: Inputs) -> None:
    for key, planned in setup.inputs.items():
        role, _, reference = key.partition(":")
        if role == Role.CODE.value and inputs.fingerprint(Role.CODE, reference) != planned:
            warnings.warn(f"{reference} was edited after the study's last launch", stacklevel=2)


def _episode(row: dict[str, Any], prompt: Any, completion: Any, tokens: Sequence[int]) -> Episode:
    messages = None if isinstance(completion, str) else completion
    turns, ids = [Turn(completion)] if messages is None else turns_of(messages), list(tokens)
    return Episode(row, prompt, turns=turns, messages=messages, completion_ids=ids, model_mask=[1] * len(ids))
