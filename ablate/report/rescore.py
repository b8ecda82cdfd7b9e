"""`--rescore`: each policy's stored traces under each arm's reward. Nothing is generated or run."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from statistics import fmean
from typing import Any

from ablate.report.results import TRACE_FAULTS, grouped
from ablate.report.table import START_POLICY, Rescoring, Scores, Table
from ablate.report.units import listed
from ablate.rewards.weights import gated, total_reward
from ablate.scores.checkpoints import Checkpoint, Evaluation
from ablate.spec.config import RewardConfig
from ablate.spec.errors import UserError
from ablate.spec.plan import Notice, Setup


@dataclass(frozen=True)
class _Reward:
    config: RewardConfig
    definitions: dict[str, Any]  # of each score that it reads

    @classmethod
    def of(cls, setup: Setup) -> "_Reward":
        config = RewardConfig.model_validate(setup.config["reward"])
        weights = {name: weight for name, weight in config.weights.items() if weight}
        definitions = {name: _definition(setup, name) for name in (*weights, *config.gatekeepers)}
        return cls(config.model_copy(update={"weights": weights}), definitions)

    def fits(self, setup: Setup) -> bool:
        """Return whether that arm defines each of this reward's components in the same way."""
        return all(_definition(setup, name) == own for name, own in self.definitions.items())


def rescore(table: Table) -> Rescoring:
    """Return each policy's mean reward under each arm's reward. What is left out becomes a warning."""
    arms = [row.arm for row in table.rows]
    setups = {arm.name: arm.setup for arm in arms if arm.setup and "reward" in arm.setup.config}
    if not setups:
        raise UserError("--rescore needs each arm's reward, which an imported study lacks; leave it out")
    rewards = {name: _Reward.of(setup) for name, setup in setups.items()}
    # A control's policy is scored like any other, but it has no reward to score with.
    rewards = {name: reward for name, reward in rewards.items() if not reward.config.teaches_nothing}
    starts = {r.run.start: r.start for r in table.baseline.runs if r.start}
    policies = {START_POLICY: (table.baseline.name, dict(enumerate(starts.values())))} if starts else {}
    for row in table.scored_rows:
        policies[row.name] = (row.name, {results.run.seed: chosen for results, chosen in row.counted.items()})
    scores: dict[str, dict[str, Scores]] = {}
    unreadable = []
    for policy, (arm, checkpoints) in policies.items():
        fitting = {name: r for name, r in rewards.items() if arm in setups and r.fits(setups[arm])}
        try:
            means = {seed: _of_checkpoint(table, chosen, fitting) for seed, chosen in checkpoints.items()}
        except (*TRACE_FAULTS, KeyError):
            unreadable.append(policy)
            continue
        whole = (name for name in fitting if all(name in found for found in means.values()))
        scores[policy] = {name: Scores({seed: means[seed][name] for seed in means}) for name in whole}
    if unreadable:
        message = f"Not rescored, since traces are missing or unreadable: {listed(unreadable)}."
        table.warnings.append(Notice(code="unreadable", message=message))
    partial = [policy for policy, found in scores.items() if len(found) < len(rewards)]
    if partial:
        message = (
            f"The traces of {listed(partial)} lack a component of another arm's reward, or define it "
            "differently. Give every arm the same components, with weight 0 for those that it does not use."
        )
        table.warnings.append(Notice(code="not_rescored", message=message))
    same = {name: next(first for first in rewards if rewards[first] == rewards[name]) for name in rewards}
    return Rescoring(scores, same)


def gaming(table: Table) -> Iterator[str]:
    """Name the arms whose reward prefers their own policy to a better one, at every pair of seeds."""
    if not (table.rescoring and table.rescoring.scores and table.metric.direction):
        return
    if any(table.obstacle(row, table.baseline) for row in table.scored_rows):
        return
    scores, sign = table.rescoring.scores, table.metric.sign
    merits = {row.name: [sign * value for value in table.score(row).sample] for row in table.scored_rows}
    if table.metric.name in table.start:
        merits[START_POLICY] = [sign * table.start[table.metric.name]]

    def prefers_to_better(arm: str, rival: str) -> bool:
        own, theirs = (scores.get(policy, {}).get(arm) for policy in (arm, rival))
        preferred = bool(own and theirs and min(own.sample) > max(theirs.sample))
        return preferred and max(merits[arm]) < min(merits[rival])

    pairs = product((row.name for row in table.scored_rows), merits)
    gamed = grouped(pair for pair in pairs if prefers_to_better(*pair))
    for name, rivals in gamed.items():
        rival = max(rivals, key=lambda other: fmean(merits[other]))
        gap = table.units.worded(fmean(merits[rival]) - fmean(merits[name]), signed=False)
        units = table.rescoring.units(name)
        own, theirs = (units.score(scores[policy][name].mean) for policy in (name, rival))
        other = f"the {rival}" if rival == START_POLICY else rival
        yield (
            f"The reward of {name} prefers its own policy ({own}) to {other} ({theirs}), which is {gap} "
            f"better on {table.metric.name}. So this reward favours something other than that metric."
        )
    if not gamed:
        yield f"No arm's reward clearly prefers its own policy to one that is better on {table.metric.name}."


def _definition(setup: Setup, name: str) -> Any:
    """Return the code and arguments behind a component, by content."""
    task = setup.identity.get("task", {})
    options = task.get("components", {}).get(name, {})
    options = {key: value for key, value in options.items() if key != "eval_only"}
    own_source = "function" in options or "model" in options
    code = (setup.component_code or {}).get(name)  # for a part of verl's reward, with the arguments of that
    return options if own_source else [options, code, task.get("rewards"), task.get("target")]


def _of_checkpoint(table: Table, checkpoint: Checkpoint, rewards: Mapping[str, _Reward]) -> dict[str, float]:
    """Return a checkpoint's mean under each reward. Benchmarks count alike, as they do in the metric."""
    means = [_of_cell(evaluation, rewards) for evaluation in table.task_metric.evaluations(checkpoint)]
    complete = [name for name in rewards if means and all(name in cell for cell in means)]
    return {name: fmean(cell[name] for cell in means) for name in complete}


def _of_cell(evaluation: Evaluation, rewards: Mapping[str, _Reward]) -> dict[str, float]:
    fitting = {name: reward.config for name, reward in rewards.items()}
    sums, counts = dict.fromkeys(fitting, 0.0), dict.fromkeys(fitting, 0)
    for trace in evaluation.folder.traces():
        scores = trace["metrics"] | trace["components"]
        fitting = {name: config for name, config in fitting.items() if config.weights.keys() <= scores.keys()}
        for name, config in fitting.items():
            total = total_reward(gated(scores, config), config.weights, config)
            if total is not None:
                sums[name], counts[name] = sums[name] + total, counts[name] + 1
    return {name: sums[name] / counts[name] for name in fitting if counts[name]}
