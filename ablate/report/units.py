"""How numbers and lists are written."""

import json
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

ABSENT = "–"
_SMALLEST_PLAIN, _LARGEST_PLAIN = 1e-4, 1e7  # a metric whose values lie beyond these gets exponents


@dataclass(frozen=True)
class Units:
    """The format of one metric: scores as they are stored, and differences between rates in points (pp)."""

    rate: bool
    decimals: int
    has_exponent: bool = False

    @classmethod
    def fitting(cls, values: Sequence[float], may_be_rate: bool) -> "Units":
        largest = max(map(abs, values), default=0.0) or 1.0
        decimals = 3 - math.floor(math.log10(largest / 2) + 1)  # 0.238, but 0.0910 and 23.8
        if not _SMALLEST_PLAIN <= largest < _LARGEST_PLAIN:
            return cls(False, decimals, has_exponent=True)
        return cls(may_be_rate and all(0 <= value <= 1 for value in values), min(6, max(0, decimals)))

    @property
    def label(self) -> str:
        return " (pp)" if self.rate else ""

    @property
    def factor(self) -> int:
        return 100 if self.rate else 1

    def score(self, value: float) -> str:
        return self._written(value, "z", self.decimals)

    def delta(self, value: float) -> str:
        decimals = self.decimals - 2 if self.rate else self.decimals
        return self._written(value * self.factor, "+", decimals)

    def _written(self, value: float, sign: str, decimals: int) -> str:
        if self.has_exponent:
            return re.sub(r"e\+?(-?)0?", r"e\1", f"{value:{sign}.2e}").replace("-", "−")
        return f"{value:{sign}.{decimals}f}".replace("-", "−")

    def size(self, value: float) -> str:
        return self.delta(abs(value)).removeprefix("+")

    def interval(self, ci: tuple[float, float] | None) -> str:
        return f"[{self.delta(ci[0])}, {self.delta(ci[1])}]" if ci else ABSENT

    def worded(self, value: float, signed: bool = True) -> str:
        """Return a difference with its unit, for a sentence."""
        number = self.delta(value) if signed else self.size(value)
        return f"{number} pp" if self.rate else number

    def given(self, gap: float) -> str:
        """Return a gap that the user has named, with all of its digits."""
        return f"{gap * self.factor:g}{' pp' if self.rate else ''}"


def percent(fraction: float | None) -> str:
    """Return a relative change. One from next to nothing is mostly noise, so it gets no digits."""
    if fraction is None:
        return ABSENT
    return "over +1,000%" if fraction > 10 else f"{fraction:+.1%}".replace("-", "−")


def p_value(p: float | None) -> str:
    return ABSENT if p is None else "<0.001" if p < 0.001 else f"{p:.3f}"


def counted(count: int, noun: str) -> str:
    """Return a count with its noun, such as `1 run` or `1,200 runs`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def listed(items: Iterable[object], most: int = 6) -> str:
    """Return `a, b and c`, or the first `most` items and how many more there are."""
    names = list(map(str, items))
    if len(names) > most + 1:
        names[most:] = [f"{len(names) - most:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
