"""Completes a config with what the task has told of itself, and refuses what cannot work."""

import math
from typing import Any

from ablate.evaluate.traces import GENERATION_METRICS, pass_sizes
from ablate.planning.identity.servers import check_servers
from ablate.planning.launchers import require_same_precision, require_whole_4_bit_weights
from ablate.planning.preflight.client import Facts
from ablate.rewards.weights import schedule
from ablate.scores import vocabulary
from ablate.scores.metrics import harness_metric_named, harness_metrics, with_stated_directions
from ablate.spec.config import AdvantageConfig, Config
from ablate.spec.errors import UserError, suggest
from ablate.spec.plan import MAX_CELLS, Block, Direction
from ablate.trainers.base import trainer_for
from ablate.trainers.batches import require_even_split

QUICK_STEPS = 10
QUICK_QUESTIONS = 64
_WHY = "this task ranks its choices by beam search in ablate's own process"
_SAMPLERS_OWN = ("top_p", "top_k", "min_p", "repetition_penalty", "cache_implementation", "generation_kwargs")


def complete(config: Config, facts: Facts, quick_test: bool, trains: bool) -> Config:
    """Return the config with every weight and its steps written out, so that equal runs have equal ones."""
    train, evaluation = config.train, config.eval
    if train.epochs:
        batches = math.ceil(train.epochs * facts.train_rows / train.prompts_per_step)
        train = train.model_copy(update={"max_steps": max(1, batches * train.updates_per_batch)})
    if quick_test:
        train = train.model_copy(update={"max_steps": min(QUICK_STEPS, train.max_steps)})
        limit = min(evaluation.limit or QUICK_QUESTIONS, QUICK_QUESTIONS)
        evaluation = evaluation.model_copy(update={"limit": limit})
    config = config.model_copy(update={"train": train, "eval": evaluation})
    config = with_all_weights(config, facts.components, facts.parts)
    if facts.choices is not None:
        config = _fitted_to_choices(config, facts.choices, trains)
    check_servers(config, trains)
    if trains:
        _check_reward(config, facts)
        require_whole_4_bit_weights(config)
        require_even_split(config)
        require_same_precision(config)
    return config


def with_all_weights(config: Config, components: list[str], parts: list[str]) -> Config:
    reward = config.reward
    for name in reward.weights:
        if name not in components:
            evaluated = config.task.components.get(name)
            hint = "it is eval_only" if evaluated else suggest(name, components)
            if not (evaluated or hint.endswith("?")):
                own = config.task.rewards and f"give {name} a `completions` argument"
                hint += f"; or {own or 'name the task that has it, as task=NAME'}"
                hint += ". The weight may come from conf/reward/ or from your sweep file" if own else ""
            raise UserError(f"reward.weights.{name}: no such component; {hint}")
    weights = {
        name: reward.weights.get(name, 0.0 if name in parts else reward.default_weight) for name in components
    }
    return config.model_copy(update={"reward": reward.model_copy(update={"weights": weights})})


def require_few_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise UserError(
            f"this study has {count:,} evaluations, and may have at most {MAX_CELLS:,}; raise eval.every"
        )


def check_ranked_fields(trl: dict[str, Any]) -> None:
    if trl.get("use_vllm"):
        raise UserError(f"train.trl.use_vllm is refused: {_WHY}, which vLLM cannot do; leave it out")
    for name in _SAMPLERS_OWN:
        if name in trl:
            raise UserError(f"train.trl.{name} is refused: {_WHY}, where it has no effect; leave it out")


def _fitted_to_choices(config: Config, choices: int, trains: bool) -> Config:
    """Return the config for a task with `choices`. A group's beams differ, so it holds no more than that."""
    if config.eval.server.url:
        raise UserError(f"eval.server.url is refused: {_WHY}, which a server cannot do; leave it out")
    if config.eval.temperature:
        raise UserError(f"eval.temperature is refused: {_WHY}, and samples nothing; use eval=default")
    if not trains or not trainer_for(config).can.use_rollouts:
        return config
    if choices < 2:
        raise UserError(
            "the task allows only one completion, so there is nothing to learn; give it more choices"
        )
    group = min(config.train.num_generations, choices)
    return config.model_copy(update={"train": config.train.model_copy(update={"num_generations": group})})


def _check_reward(config: Config, facts: Facts) -> None:
    weights = config.reward.weights
    if not (any(weights.values()) or config.design.kind):  # a design may switch every component off
        raise UserError(
            f"reward.weights are all zero, so nothing would be learned; raise one of {', '.join(weights)}"
        )
    for name in (name for point in schedule(config.curriculum) for name in point.factors):
        if name not in weights:
            raise UserError(
                f"the curriculum names {name}, which is not a component; {suggest(name, weights)}"
            )
    _check_steering_scores(config, facts)
    if config.reward.control and not trainer_for(config).can.use_rollouts:
        key = "train.trainer" if config.train.trainer else "train.command"
        raise UserError(
            f"the control {config.reward.control} replaces the reward inside ablate's trainer, and your own "
            f"{key} would train on the real one; leave out controls and reward.control"
        )
    if config.train.refill_groups and not trainer_for(config).can.use_rollouts:
        raise UserError("train.refill_groups is refused: your own trainer samples by itself; leave it out")
    if config.reward.caps and not facts.has_cap:
        raise UserError("reward.caps=true, but this task has no caps; leave it off")
    if config.train.scales_each_component and (config.reward.caps or config.advantage != AdvantageConfig()):
        key = "reward.caps" if config.reward.caps else "this advantage"
        raise UserError(
            f"{key} needs a total reward, which train.trl.multi_objective_aggregation never forms; drop one"
        )


def _check_steering_scores(config: Config, facts: Facts) -> None:
    unseen = {*GENERATION_METRICS, *(name for name, c in config.task.components.items() if c.eval_only)}
    scores = [name for name in facts.directions if name not in unseen]
    for name, gate in config.reward.gates.items():
        if name not in facts.components:
            raise UserError(f"reward.gates.{name}: no such component; {suggest(name, facts.components)}")
        if gate.by not in scores:
            raise UserError(
                f"reward.gates.{name}: training has no score {gate.by}; {suggest(gate.by, scores)}"
            )
    by = config.train.refill_groups and config.train.refill_groups.by
    if by and by not in scores:
        raise UserError(f"train.refill_groups.by: training has no score {by}; {suggest(by, scores)}")


def describe_block(label: str, baseline: str, config: Config, facts: Facts) -> Block:
    """Return what the block's arms are compared on, going by the config of its baseline."""
    evaluation = config.eval
    block = Block(
        label=label,
        baseline=baseline,
        metric="",
        directions=_directions(config, facts),
        columns=[],
        datasets=list(facts.eval_rows),
        used_for_choosing=evaluation.used_for_choosing,
        harness={name: found.directions for name, found in facts.harness.items()},
    )
    block = with_stated_directions(block, evaluation.higher_is_better, evaluation.lower_is_better, "eval.")
    directions, datasets = dict(block.directions), block.datasets
    higher = [name for name, direction in directions.items() if direction == "higher"]
    for k in pass_sizes(config.eval.samples):
        directions |= {f"{name}_pass@{k}": "higher" for name in higher}

    ranked_on = _ranked_benchmarks(datasets, config.eval.used_for_choosing)
    spellings = {name: name for name in directions}
    if len(datasets) > 1:
        spellings |= {f"{prefix}_{name}": name for prefix in ("avg", *datasets) for name in directions}
    metric, of_harness = config.eval.metric or facts.columns[0], harness_metrics(block)
    for name in of_harness.keys() & spellings.keys():
        key = f"eval.benchmarks.{of_harness[name].datasets[0]}"
        raise UserError(
            f"{key} gives {name}, and the task already has a benchmark with that name; give that benchmark "
            "another name"
        )
    by_harness = None if metric in spellings else harness_metric_named(metric, of_harness)
    if by_harness:  # the columns stay the task's own
        metric = facts.columns[0]
    if metric not in spellings:
        hint = suggest(metric, [*directions, *of_harness])
        where = ". It may be set in conf/eval/" if config.task.rewards and not hint.endswith("?") else ""
        raise UserError(f"eval.metric={metric}: no such metric; {hint}{where}")
    plain = spellings[metric]
    sampled = f"{plain}_pass@{config.eval.samples}"
    leading = [plain, sampled] if sampled in directions else [plain]
    if len(datasets) > 1 and metric in directions:
        metric = f"{ranked_on[0] if len(ranked_on) == 1 else 'avg'}_{metric}"
    columns = list(dict.fromkeys([*leading, *facts.columns]))
    metric = by_harness.name if by_harness else metric
    return block.model_copy(update={"metric": metric, "directions": directions, "columns": columns})


def _directions(config: Config, facts: Facts) -> dict[str, Direction | None]:
    """Return which way each metric is better: higher for a component, unless name or weight cast doubt."""
    directions = dict(facts.directions)
    for name in (*facts.components, *config.task.components):
        weight = config.reward.weights.get(name, 0)
        rewarded_penalty = weight > 0 and "penalty" in vocabulary.words(name)  # its values are negative
        is_punished = weight < 0 and not vocabulary.direction_of(name)
        doubtful = (vocabulary.may_be_unwanted(name) and not rewarded_penalty) or is_punished
        if doubtful and directions.get(name) == "higher":
            directions[name] = None
    return directions


def require_rankable(block: Block, config: Config, facts: Facts, arms: int) -> None:
    """Raise `UserError` if the table would have to guess which metric ranks the arms, or which way."""
    metric, directions = block.columns[0], block.directions
    if block.is_ranked_by_harness:
        metric = block.metric
        directions = directions | {metric: harness_metrics(block)[metric].direction}
    scores = [name for name in facts.columns if directions[name] == "higher" and name != metric]
    example = next((name for name in (*scores, *facts.components) if directions[name] == "higher"), None)
    other = f"eval.metric={example or 'NAME'}"
    # One arm is ranked against nothing, but its table should still not lead with a cost by accident.
    if directions[metric] is None and (arms > 1 or (example and not config.eval.metric)):
        raise UserError(
            f"the arms would be ranked on {metric}, and it is not known which way is better; "
            f"set eval.lower_is_better=[{metric}] or eval.higher_is_better=[{metric}], or rank on {other}"
        )
    chosen = config.eval.metric or metric in (*config.eval.lower_is_better, *config.eval.higher_is_better)
    if not chosen and scores and vocabulary.is_cost(metric) and directions[metric] == "lower":
        raise UserError(
            f"the arms would be ranked on {metric}, the task's first metric, which is a cost; "
            f"set {other}, or eval.metric={metric} to keep it"
        )


def _ranked_benchmarks(datasets: list[str], used_for_choosing: list[str] | None) -> list[str]:
    for name in used_for_choosing or ():
        if name not in datasets:
            raise UserError(f"eval.used_for_choosing: no benchmark {name}; {suggest(name, datasets)}")
    ranked_on = vocabulary.held_out(datasets, used_for_choosing)
    if not ranked_on:
        raise UserError(
            "eval.used_for_choosing leaves no benchmark for the verdict; add one as eval.benchmarks.NAME=FILE"
        )
    if used_for_choosing is None and any(map(vocabulary.is_training_score, ranked_on)):
        raise UserError(
            f"the benchmark {ranked_on[0]} is named like training data, and there is no other benchmark; "
            "add a held-out one, or set eval.used_for_choosing=[] if it is held out"
        )
    return ranked_on
