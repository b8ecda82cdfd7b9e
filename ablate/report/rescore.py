"""Each policy's stored evaluation traces under each arm's reward. Nothing is generated, and no code runs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ablate.report.model import START_POLICY, Rescoring, Row, Scores, Table
from ablate.report.results import TRACE_FAULTS, Checkpoint, Evaluation
from ablate.report.units import listed
from ablate.rewards.weights import total_reward
from ablate.spec.config import RewardConfig
from ablate.spec.errors import UserError
from ablate.spec.plan import Notice, Setup


@dataclass(frozen=True)
class _Reward:
    config: RewardConfig
    definitions: dict[str, Any]  # of each weighted component

    @classmethod
    def of(cls, setup: Setup) -> "_Reward":
        config = RewardConfig.model_validate(setup.config["reward"])
        config = config.model_copy(update={"weights": {n: w for n, w in config.weights.items() if w}})
        return cls(config, {name: _definition(setup, name) for name in config.weights})

    def fits(self, setup: Setup) -> bool:
        """Whether what that arm stored under these names is what this reward means by them."""
        return all(_definition(setup, name) == own for name, own in self.definitions.items())


def rescore(table: Table) -> Rescoring:
    setups = {
        row.name: row.arm.setup for row in table.rows if row.arm.setup and "reward" in row.arm.setup.config
    }
    if not setups:
        raise UserError("--rescore needs each arm's reward, which an imported study lacks; leave it out")
    rewards = {name: _Reward.of(setup) for name, setup in setups.items()}
    starts = {r.run.start: r.start for r in table.baseline.runs if r.start}
    policies = {START_POLICY: (table.baseline.name, dict(enumerate(starts.values())))} if starts else {}
    policies |= {
        row.name: (row.name, {results.run.seed: chosen for results, chosen in row.counted.items()})
        for row in table.scored_rows
    }
    scores: dict[str, dict[str, Scores]] = {}
    unreadable = []
    for policy, (arm, checkpoints) in policies.items():
        fitting = {
            name: reward for name, reward in rewards.items() if arm in setups and reward.fits(setups[arm])
        }
        try:
            means = {seed: _of_checkpoint(table, chosen, fitting) for seed, chosen in checkpoints.items()}
        except (*TRACE_FAULTS, KeyError):
            unreadable.append(policy)
            continue
        whole = (name for name in fitting if all(name in found for found in means.values()))
        scores[policy] = {
            name: Scores({seed: found[name] for seed, found in means.items()}) for name in whole
        }
    if unreadable:
        message = f"Not rescored, since traces are missing or unreadable: {listed(unreadable)}."
        table.warnings.append(Notice(code="unreadable", message=message))
    if partial := [policy for policy, found in scores.items() if len(found) < len(rewards)]:
        message = (
            f"The traces of {listed(partial)} lack a component of another arm's reward, or define it "
            "otherwise. Give every arm the same components, with weight 0 where it has no use for one."
        )
        table.warnings.append(Notice(code="not_rescored", message=message))
    same = {name: next(first for first in rewards if rewards[first] == rewards[name]) for name in rewards}
    return Rescoring(scores, same)


def gaming(table: Table) -> Iterator[str]:
    """An arm gamed its reward if that prefers its policy to a better one, at every pair of seeds."""
    if not (table.rescoring and table.rescoring.scores and table.metric.direction):
        return
    if any(table.obstacle(row, table.baseline) for row in table.scored_rows):
        return
    scores, sign = table.rescoring.scores, table.metric.sign
    merits = {row.name: [sign * value for value in table.score(row).sample] for row in table.scored_rows}
    if table.metric.name in table.start:
        merits[START_POLICY] = [sign * table.start[table.metric.name]]

    def outdone_by(row: Row) -> Iterator[str]:
        own = scores.get(row.name, {}).get(row.name)
        for rival in merits if own else ():
            theirs = scores.get(rival, {}).get(row.name)
            if (
                own
                and theirs
                and min(own.sample) > max(theirs.sample)
                and max(merits[row.name]) < min(merits[rival])
            ):
                yield rival

    gamed = {row.name: rivals for row in table.scored_rows if (rivals := list(outdone_by(row)))}
    for name, rivals in gamed.items():
        rival = max(rivals, key=lambda other: fmean(merits[other]))
        gap = table.units.worded(table.units.size(fmean(merits[rival]) - fmean(merits[name])))
        units = table.rescoring.units(name)
        own, theirs = (units.score(scores[policy][name].mean) for policy in (name, rival))
        other = f"the {rival}" if rival == START_POLICY else rival
        yield (
            f"The reward of {name} prefers its own policy ({own}) to {other} "
            f"({theirs}), which is {gap} better on {table.metric.name}: it pays for something else."
        )
    if not gamed:
        yield f"No arm's reward clearly prefers its own policy to one that is better on {table.metric.name}."


def _definition(setup: Setup, name: str) -> Any:
    """The code and arguments behind a component, by content."""
    task = setup.identity.get("task", {})
    options = task.get("components", {}).get(name, {})
    options = {key: value for key, value in options.items() if key != "eval_only"}
    own_source = "function" in options or "model" in options
    return options if own_source else [options, task.get("rewards"), task.get("target")]


def _of_checkpoint(table: Table, checkpoint: Checkpoint, rewards: Mapping[str, _Reward]) -> dict[str, float]:
    """Benchmarks count alike, as they do in the metric."""
    means = [_of_cell(evaluation, rewards) for evaluation in table.metric.evaluations(checkpoint)]
    return {
        name: fmean(m[name] for m in means) for name in rewards if means and all(name in m for m in means)
    }


def _of_cell(evaluation: Evaluation, rewards: Mapping[str, _Reward]) -> dict[str, float]:
    fitting = {name: reward.config for name, reward in rewards.items()}
    sums, counts = dict.fromkeys(fitting, 0.0), dict.fromkeys(fitting, 0)
    for trace in evaluation.folder.traces():
        scores = trace["metrics"] | trace["components"]
        fitting = {name: config for name, config in fitting.items() if config.weights.keys() <= scores.keys()}
        for name, config in fitting.items():
            if (total := total_reward(scores, config.weights, config)) is not None:
                sums[name], counts[name] = sums[name] + total, counts[name] + 1
    return {name: sums[name] / counts[name] for name in fitting if counts[name]}
