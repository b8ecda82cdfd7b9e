"""Which runs have the same beginning, so that only the first of them has to train it.

Planning has given equal `Setup.beginning` to the arms that differ in nothing but their weights and their
length. At one seed, such runs are equal for as long as their weights are.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from ablate.rewards.partings import Parting, Weighting, partings
from ablate.spec.config import CurriculumConfig
from ablate.spec.plan import Plan, Run, Setup

# A shorter beginning saves less than the wait for it and its checkpoint cost.
FEWEST_STEPS, LEAST_SHARE = 2, 0.05
# A run waits for this many of the runs before it. Those wait for the earlier ones in turn.
MOST_LEADERS = 4

Shares = list[tuple[Run, int]]  # other runs, each with the steps that it has in common with one


def leaders(plan: Plan, runs: Iterable[Run]) -> dict[str, Shares]:
    """Return by id the earlier ones of `runs` that may train a run's beginning, the longest first."""
    found: dict[str, Shares] = defaultdict(list)
    for step, group in _groups(plan, runs):
        for place, run in enumerate(group[1:], 1):
            own = found[run.id]
            known = {leader.id for leader, _ in own}
            before = reversed(group[max(0, place - MOST_LEADERS) : place])
            own += [(leader, step) for leader in before if leader.id not in known][: MOST_LEADERS - len(own)]
    return dict(found)


def followers(plan: Plan, runs: Iterable[Run], leader: Run) -> Shares:
    """Return the later ones of `runs` that begin as `leader` does."""
    found: dict[str, tuple[Run, int]] = {}
    for step, group in _groups(plan, (run for run in runs if run.seed == leader.seed)):
        ids = [run.id for run in group]
        for run in group[ids.index(leader.id) + 1 :] if leader.id in ids else ():
            found.setdefault(run.id, (run, step))
    return list(found.values())


def _groups(plan: Plan, runs: Iterable[Run]) -> Iterator[tuple[int, list[Run]]]:
    """Yield each group of runs with the steps that they share. A group comes before one that contains it."""
    trained = [run for run in runs if run.steps and not (run.fork or run.reused)]
    if len(trained) < 2:
        return
    of_arms = {(arm.block, arm.name): arm.setup for arm in plan.arms}
    forked = {run.fork.run for run in plan.runs if run.fork}  # a fork waits for a checkpoint of their own
    alike: dict[object, dict[str, tuple[Run, Setup]]] = defaultdict(dict)
    for run in trained:
        setup = run.setup or of_arms[run.block, run.arm]
        if setup and setup.beginning and run.id not in forked:
            alike[setup.beginning, run.start, run.seed].setdefault(run.id, (run, setup))
    known: dict[tuple[int, ...], list[Parting]] = {}  # the seeds of an arm have one setup
    for members in (list(by_id.values()) for by_id in alike.values() if len(by_id) > 1):
        key, own = tuple(id(setup) for _, setup in members), [run for run, _ in members]
        if key not in known:
            known[key] = _worthwhile_partings(plan, own)
        for parting in reversed(known[key]):
            yield parting.step, [own[place] for place in parting.places]


def _worthwhile_partings(plan: Plan, runs: list[Run]) -> list[Parting]:
    sections = [plan.setup_of(run).config for run in runs]
    weightings = [
        Weighting(config["reward"]["weights"], CurriculumConfig.model_validate(config["curriculum"]), steps)
        for config, steps in zip(sections, (run.steps or 0 for run in runs), strict=True)
    ]
    return [
        parting
        for parting in partings(weightings, plan.config_of(runs[0]).train.updates_per_batch)
        if parting.step >= max(FEWEST_STEPS, LEAST_SHARE * min(weightings[p].steps for p in parting.places))
    ]
