"""DAPO's dynamic sampling: a group whose episodes all score the same gives way to one that teaches."""

import random
from collections.abc import Iterator, Mapping, Sequence

from ablate.rewards.controls import paid_scores
from ablate.rewards.weights import Scores, total_reward, varies
from ablate.spec.config import Config
from ablate.spec.ids import derive_seed


def further_rows(
    first: Sequence[int], rows: int, difficulty: Sequence[float] | None, seed: int, step: int, draw: int
) -> list[int]:
    """Return the row numbers of a step's further batch number `draw`, which counts from 1.

    They take nothing from the data's order, so every step begins with the rows that it has in other arms.
    They repeat no row of the step while there are others. With `difficulty`, they are as hard as `first`.
    """
    allowed: Sequence[int] = range(rows)
    if difficulty:
        levels = [difficulty[number] for number in first]
        easiest, hardest = min(levels), max(levels)
        allowed = [number for number in allowed if easiest <= difficulty[number] <= hardest]
    size, taken = len(first), set(first)
    shuffled = _shuffled(allowed, random.Random(derive_seed("refill", seed, step)))
    queue: list[int] = []
    repeats: list[int] = []
    for number in shuffled:
        (repeats if number in taken else queue).append(number)
        if len(queue) == draw * size:
            break
    queue += repeats
    return [queue[place % len(queue)] for place in range((draw - 1) * size, draw * size)]


def _shuffled(items: Sequence[int], rng: random.Random) -> Iterator[int]:
    """Yield the items in the order of `rng.sample(items, len(items))`, with work only for those taken."""
    moved: dict[int, int] = {}
    for last in reversed(range(len(items))):
        place = rng.randrange(last + 1)
        yield moved.get(place, items[place])
        moved[place] = moved.get(last, items[last])


def varying_groups(
    config: Config, scores: Sequence[Scores], weights: Mapping[str, float], step: int
) -> list[bool]:
    """Return for each group of a batch whether it varies in what `train.refill_groups` goes by."""
    assert config.train.refill_groups
    by, size = config.train.refill_groups.by, config.train.num_generations
    paid, weights = paid_scores(config, scores, weights, step)
    if by:
        columns = [[score.get(by) for score in scores]]
    elif config.train.scales_each_component:
        columns = [[score[name] for score in paid] for name, weight in weights.items() if weight]
    else:
        columns = [[total_reward(score, weights, config.reward) for score in paid]]
    firsts = range(0, len(scores), size)
    return [any(varies(column[first : first + size]) for column in columns) for first in firsts]


def kept_groups(varying: Sequence[bool], count: int) -> list[int]:
    """Return the first `count` groups that vary. If there are too few, the first of the others fill up."""
    return sorted(sorted(range(len(varying)), key=lambda group: not varying[group])[:count])
