"""Which rows each batch holds: a pure function of the seed, so arms and resumed runs agree."""

import math
import random
from collections.abc import Sequence

from ablate.spec.config import CurriculumConfig
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.spec.reader import Row
from ablate.spec.reader.cells import Ambiguous, number


def data_order(
    rows: int, length: int, seed: int, shuffle: bool = True, difficulty: Sequence[float] | None = None
) -> list[int]:
    """Return the first `length` row numbers of training, one epoch after another.

    With `difficulty`, each epoch holds the rows that it would have held anyway, easiest first. So an
    easy-to-hard arm differs from its baseline in the order alone, also when it stops within an epoch.
    """
    order: list[int] = []
    for epoch in range(math.ceil(length / rows)):
        numbers = list(range(rows))
        if shuffle:
            random.Random(derive_seed("order", seed, epoch)).shuffle(numbers)
        numbers = numbers[: length - len(order)]
        order += numbers if difficulty is None else sorted(numbers, key=difficulty.__getitem__)
    return order


def difficulties(rows: Sequence[Row], curriculum: CurriculumConfig) -> list[float] | None:
    """Return each row's difficulty: its number, or its position in `levels`. None without `order_by`."""
    field = curriculum.order_by
    if field is None:
        return None
    levels = {level.casefold(): float(rank) for rank, level in enumerate(curriculum.levels)}

    def rank(row: Row) -> float:
        if row.get(field) is None:
            filled = (name for name, value in row.items() if value is not None)
            raise UserError(f"curriculum.order_by={field}: row {row['id']} has only {', '.join(filled)}")
        value = str(row[field]).strip().casefold()
        try:
            found = levels[value] if value in levels else number(value, f"{field} of row {row.get('id')}")
        except Ambiguous as question:
            raise UserError(str(question)) from None
        except UserError:
            found = None
        if found is None:
            raise UserError(
                f"curriculum.order_by={field}: row {row['id']} has {row[field]!r}; "
                "use numbers, or list the values from easy to hard in curriculum.levels"
            )
        return found

    return [rank(row) for row in rows]
