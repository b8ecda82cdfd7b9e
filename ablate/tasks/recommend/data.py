"""Generated catalogues, and users whose next item can be learned from their history, though never for sure.

An item's SID is its department, its shelf there and its place on the shelf. A user mostly goes on to the
companion of the last item, stays on its shelf, or returns to a home department.
"""

import random
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, count, islice

from ablate.spec.reader import Row
from ablate.tasks.recommend.catalogue import Catalogue, levels
from ablate.tasks.recommend.rows import HISTORY, TARGET

# How steeply popularity falls with rank, as the exponent of Zipf's law.
GENERATED = {"generated_even": 0.3, "generated_skewed": 1.0}
_MOVES = {"companion": 0.3, "shelf": 0.3, "home": 0.3, "anywhere": 0.1}
_LONGEST_HISTORY = 10


class Shop:
    def __init__(self, category: str | None, items: int) -> None:
        self._name = category or next(iter(GENERATED))
        rng, codes = random.Random(f"catalogue {self._name}"), round(items ** (1 / 3)) + 2
        spots = rng.sample(range(codes**3), items)
        self._sids = [f"<a_{n // codes**2}><b_{n // codes % codes}><c_{n % codes}>" for n in spots]
        self.catalogue = Catalogue(self._name, {str(item): sid for item, sid in enumerate(self._sids)})
        self._under: dict[tuple[str, ...], list[int]] = defaultdict(list)
        for item, sid in enumerate(self._sids):
            for depth in range(3):
                self._under[tuple(levels(sid)[:depth])].append(item)
        self._cumulative = {
            prefix: list(accumulate((item + 1) ** -GENERATED[self._name] for item in members))
            for prefix, members in self._under.items()
        }
        # What goes with a shelf's items is all on one other shelf, as ink goes with printers.
        shelves: list[tuple[str, ...]] = [prefix for prefix in self._under if len(prefix) == 2]
        partner = dict(zip(shelves, rng.sample(shelves, len(shelves)), strict=True))
        self._companions = [self._pick(partner[self._prefix(item, 2)], rng) for item in range(items)]

    def rows(self, split: str, users: int) -> list[Row]:
        """Each split has users of its own, with a row for each."""
        return list(islice(self._users(split), users))

    def _users(self, split: str) -> Iterator[Row]:
        rng = random.Random(f"users {self._name} {split}")
        for user in count():
            chosen = [self._pick((), rng)]
            home = self._prefix(chosen[0], 1)
            for move in rng.choices(list(_MOVES), list(_MOVES.values()), k=rng.randint(1, _LONGEST_HISTORY)):
                places = {"shelf": self._prefix(chosen[-1], 2), "home": home, "anywhere": ()}
                chosen.append(
                    self._pick(places[move], rng) if move in places else self._companions[chosen[-1]]
                )
            *history, target = (self._sids[item] for item in chosen)
            yield {"user_id": f"{split}-{user}", HISTORY: history, TARGET: target}

    def _prefix(self, item: int, depth: int) -> tuple[str, ...]:
        return tuple(levels(self._sids[item])[:depth])

    def _pick(self, prefix: tuple[str, ...], rng: random.Random) -> int:
        return rng.choices(self._under[prefix], cum_weights=self._cumulative[prefix])[0]
