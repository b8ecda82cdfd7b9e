"""Which generated questions make up a split: how many from each generator and level, and which ones."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple

from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed, digest
from ablate.spec.reader import Row
from ablate.tasks.reasoning_gym.config import ReasoningGymConfig
from ablate.tasks.reasoning_gym.process import Aborted, shared_process

# Some generators make other items at another size, so rows come from data sets of one size, in turn.
DATASET_SIZE = 500
GENERATION_SECONDS = 60  # of CPU time, for one item
_SIDES = ("train",) * 7 + ("test",) * 2 + ("dev",)
# After so many items in a row without a new question for a split, the generator has no more.
_PATIENCE = 200


class Source(NamedTuple):
    """One generator at one level, or with None at its default settings."""

    name: str
    level: int | None
    settings: dict[str, Any]  # the user's own

    @classmethod
    def of(cls, config: ReasoningGymConfig, name: str, level: int | None) -> "Source":
        return cls(name, level, config.generators[name].model_extra or {})

    def __str__(self) -> str:
        return f"task.generators.{self.name}" + ("" if self.level is None else f" at level {self.level}")


def sources_of(config: ReasoningGymConfig, name: str, split: str) -> list[Source]:
    levels = config.levels_of(name, split)
    return [Source.of(config, name, level) for level in levels] or [Source.of(config, name, None)]


def quotas(config: ReasoningGymConfig, split: str) -> list[tuple[Source, int]]:
    """Return how many rows each source has in a split.

    Weights count in training alone, so that arms which differ in them are evaluated on the same rows.
    """
    training = split == "train"
    key, size = ("task.train_size", config.train_size) if training else ("task.eval_size", config.eval_size)
    sources, shares = [], []
    for name in sorted(config.generators):  # ids do not follow the order of keys, so rows must not either
        weight, own = config.generators[name].weight if training else 1, sources_of(config, name, split)
        if weight:
            sources += own
            shares += [weight / len(own)] * len(own)
    found = list(zip(sources, _apportion(size, shares), strict=True))
    for source, rows in found:
        if not rows:
            raise UserError(f"{key}={size} leaves no row for {source}; raise it")
    return found


def _apportion(total: int, shares: list[float]) -> list[int]:
    """Return whole numbers in proportion to `shares` that add up to `total`, by largest remainder."""
    exact = [total * share / sum(shares) for share in shares]
    whole = [int(value) for value in exact]
    for place in heapq.nlargest(total - sum(whole), range(len(exact)), key=lambda n: exact[n] - whole[n]):
        whole[place] += 1
    return whole


def side_of(question: str) -> str:
    """Return the only split that may hold a question, whichever seed, level or generator has made it."""
    return _SIDES[derive_seed("side", " ".join(question.casefold().split())) % len(_SIDES)]


def draw(source: Source, split: str, wanted: int, data_seed: int) -> list[Row]:
    """Return the source's first `wanted` different questions of a split, or all if it has fewer."""
    rows: dict[str, Row] = {}
    misses, failure = 0, None
    for item in _items(source, data_seed):
        failure = item.get("failure", failure)
        if "failure" in item or side_of(item["question"]) != split or item["question"] in rows:
            misses += 1
        else:
            misses, rows[item["question"]] = 0, _row(source, item)
        if len(rows) == wanted or misses == _PATIENCE:
            break
    if not rows:
        cause = f"fails ({failure})" if failure else f"has too few questions to give any to the {split} split"
        raise UserError(f"{source} {cause}; change its settings or levels")
    return list(rows.values())


def _items(source: Source, data_seed: int) -> Iterator[dict[str, Any]]:
    for number in count():
        # An item's own seed is this plus its index, and NumPy takes none beyond 32 bits.
        seed = derive_seed("reasoning-gym", data_seed, source.name, source.level, number) // 2
        for index in range(DATASET_SIZE):
            try:
                item = shared_process().call("generate", source=source, seed=seed, index=index)
            except Aborted:  # to skip the item would make the rows depend on the machine's speed
                raise UserError(
                    f"{source} takes over {GENERATION_SECONDS} s for a question, or crashes; make it easier"
                ) from None
            yield item | {"dataset_seed": seed, "dataset_index": index}


def _row(source: Source, item: dict[str, Any]) -> Row:
    parts = (source.name, source.level, digest(item["question"]))
    name = "-".join(str(part) for part in parts if part is not None)
    return {
        "id": name,
        "generator": source.name,
        "level": source.level,
        "difficulty": source.level or 0,
    } | item
