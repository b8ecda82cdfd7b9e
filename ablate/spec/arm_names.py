"""Short names for arms that are named after their overrides."""

import re
from collections import Counter
from collections.abc import Callable, Iterable

_KEY = re.compile(r"(?:^|(?<=,))[A-Za-z_]\w*(?:\.[\w-]+)+(?==)")


def short_names(names: Iterable[str]) -> dict[str, str]:
    """Return a short name for each of a study's arms. A key keeps as many parts as tell it from the others.

    >>> list(short_names(["reward.weights.tool=1,train.steps=5,warm_start.steps=9", "plain"]).values())
    ['tool=1,train.steps=5,warm_start.steps=9', 'plain']
    """
    names = list(dict.fromkeys(names))
    keys = {key for name in names for key in _KEY.findall(name)}

    def shortest(match: re.Match[str]) -> str:
        parts = match[0].split(".")
        endings = (".".join(parts[-count:]) for count in range(1, len(parts) + 1))
        others = [f".{key}" for key in keys - {match[0]}]
        return next((end for end in endings if not any(key.endswith(f".{end}") for key in others)), match[0])

    short = {name: _KEY.sub(shortest, name) for name in names}
    uses = Counter(short.values())
    return {name: own if uses[own] == 1 and own not in short else name for name, own in short.items()}


def shortener(names: Iterable[str]) -> Callable[[str], str]:
    """Return a function that writes these arms by their short names, wherever a text names them."""
    short = {name: own for name, own in short_names(names).items() if own != name}
    if not short:
        return str
    choices = "|".join(map(re.escape, sorted(short, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w.])(?:{choices})")
    return lambda text: pattern.sub(lambda match: short[match[0]], text)


def full_name(given: str, names: Iterable[str]) -> str:
    """Return the arm among `names` whose short name is `given`, or else `given`."""
    return next((name for name, short in short_names(names).items() if short == given), given)
