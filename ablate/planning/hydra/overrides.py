"""Parses overrides with Hydra's own parser, and quotes the paths and names in them."""

import itertools
import json
import math
import os
import random
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from hydra._internal.grammar import grammar_functions
from hydra.core.override_parser.overrides_parser import OverridesParser, create_functions
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override, Quote, QuotedString, RangeSweep
from hydra.errors import HydraException

from ablate.spec.errors import UserError
from ablate.spec.plan import MAX_RUNS
from ablate.spec.reader.json_files import MAX_DEPTH, too_deep
from ablate.spec.secrets import require_no_keys
from ablate.spec.usercode import split_file

_NAMES = ("root", "name", "baseline")  # never swept, and never a number or a list
# They are never swept, so `a,b` is `[a,b]`.
_LISTS = ("controls", "design.components", "design.core", "tune", "decide.tuning_seeds")
_MOST_COMMAS = 8  # in one path
_ODD = re.compile(r"[^\w./~+-]")
_NUMBERS = re.compile(r"[\d.,eE+-]*")
_QUOTED = re.compile(r"""(['"]).*?\1""")
# Hydra's functions. Any other value that its grammar cannot read is taken as text.
_CALL = re.compile(r"(range|glob|choice)\(.*|(sort|shuffle|tag|interval|int|float|str|bool)\(.*\)")

Action = Literal["set", "add", "force", "delete"]
_PREFIXES: dict[Action, str] = {"set": "", "add": "+", "force": "++", "delete": "~"}

# GRPOConfig fields for which ablate has a key of its own. Either spelling sets that key.
TRL_ALIASES = {
    "learning_rate": "train.learning_rate",
    "max_steps": "train.max_steps",
    "num_train_epochs": "train.epochs",
    "num_generations": "train.num_generations",
    "save_steps": "train.save_steps",
    "per_device_train_batch_size": "train.micro_batch",
    "scale_rewards": "advantage.scale",
    "max_completion_length": "task.max_completion_length",
    "max_tool_calling_iterations": "task.max_tool_calling_iterations",
    "chat_template_kwargs": "model.chat_template_kwargs",
    "trust_remote_code": "model.trust_remote_code",
}


@dataclass(frozen=True)
class Change:
    """One override with one value."""

    key: str
    value: Any
    action: Action = "set"

    @property
    def value_text(self) -> str:
        return self.value if isinstance(self.value, str) else json.dumps(self.value, separators=(",", ":"))

    def __str__(self) -> str:
        value = "" if self.action == "delete" and self.value is None else f"={self.value_text}"
        return f"{_PREFIXES[self.action]}{self.key}{value}"


@dataclass(frozen=True)
class Axis:
    """One override with all of its values."""

    choices: tuple[Change, ...]
    swept: bool = False

    @property
    def key(self) -> str:
        return self.choices[0].key

    @classmethod
    def fixed(cls, key: str, value: Any, action: Action = "set") -> "Axis":
        return cls((Change(_canonical_key(key), value, action),))


def parse(text: str, groups: Mapping[str, list[str]], project: Path = Path()) -> Axis:
    """Return the key and the values of one override, such as `reward=baseline,uniform`."""
    override = _parse(_with_quotes(text, groups, project))
    key = override.key_or_group + (f"@{override.package}" if override.package else "")
    first = Change(_canonical_key(key), None, _action(text))
    if not override.is_sweep_override():
        return Axis((replace(first, value=override.value()),))
    values = list(_values(override, groups))
    if not values:
        raise UserError(f"{text} has no values; see `ablate --help` for each group's options")
    if key in _LISTS and key not in groups:
        return Axis((replace(first, value=values),))
    distinct: dict[str, Change] = {}
    for value in values:  # 1 and 1.0 are one value
        distinct.setdefault(repr(float(value) if type(value) is int else value), replace(first, value=value))
    return Axis(tuple(distinct.values()), swept=True)


def single_changes(texts: list[str], groups: Mapping[str, list[str]], project: Path = Path()) -> list[Change]:
    """Parse the overrides of a command that sweeps nothing."""
    axes = [parse(text, groups, project) for text in texts]
    for axis in axes:
        if axis.swept:
            raise UserError(
                f"{axis.key} has several values, and this command takes one; run it once for each"
            )
    return [axis.choices[0] for axis in axes]


def from_file(entries: Any, groups: Mapping[str, list[str]], project: Path) -> list[Axis]:
    """Parse the overrides in a YAML file: a list as on the command line, or a mapping of keys to values."""
    if isinstance(entries, list):
        return [parse(str(entry), groups, project) for entry in entries]
    return [axis for key, value in (entries or {}).items() for axis in _from_entry(str(key), value)]


def quoted(text: str) -> str:
    """Return `text` as one value of an override, whatever it holds."""
    return QuotedString(text, Quote.single).with_quotes()


def _with_quotes(override: str, groups: Mapping[str, list[str]], project: Path) -> str:
    """Quote the names and paths in an override. `a,b.csv` is one file if that exists, and else a sweep."""
    key, _, value = override.partition("=")
    if value in ("", "null") or value.startswith(("'", '"')):
        return override
    if key in _NAMES or value in groups.get(key.lstrip("+~"), ()):
        return f"{key}={quoted(value)}"
    if _NUMBERS.fullmatch(value):
        return override
    parts, values, found = value.split(","), [], False
    while parts:
        sizes = range(min(len(parts), _MOST_COMMAS + 1), 0, -1)
        size = next((n for n in sizes if _is_odd_path(",".join(parts[:n]), project)), 0)
        values.append(",".join(parts[: size or 1]))
        parts, found = parts[size or 1 :], found or bool(size)
    return f"{key}={','.join(map(quoted, values))}" if found else override


def _is_odd_path(text: str, project: Path) -> bool:
    """Return whether `text` needs quotes and exists. Its folder counts too, so that a typo is reported."""
    folder, _, name = text.rpartition("/")
    candidates = [str(split_file(text)[0] or text)]
    if "," not in name:
        candidates.append(folder)
    # pathlib would raise at `~nobody`, and at a text too long for a path.
    return any(
        _ODD.search(path) and os.path.exists(project / os.path.expanduser(path))  # noqa: PTH110, PTH111
        for path in candidates
    )


def _canonical_key(key: str) -> str:
    if key.startswith("train.trl."):
        field, dot, below = key.removeprefix("train.trl.").partition(".")
        if field in TRL_ALIASES:
            return TRL_ALIASES[field] + dot + below
    return key


def _from_entry(key: str, value: Any) -> Iterator[Axis]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _from_entry(f"{key}.{name}", item)
    else:
        yield Axis.fixed(key.lstrip("+~"), value, _action(key))


def _action(text: str) -> Action:
    return next((action for action, prefix in _PREFIXES.items() if prefix + text.lstrip("+~") == text), "set")


@cache
def _parser() -> OverridesParser:
    functions = create_functions()
    functions.functions |= {"sort": _sort, "shuffle": _shuffle}
    return OverridesParser(functions)


def _sort(*arguments: Any, **options: Any) -> Any:
    """Sort as Hydra does, but keep a range's values, which Hydra changes unless the step divides it."""
    found = grammar_functions.sort(*arguments, **options)
    given = options.get("sweep") or next(iter(arguments), None)
    if not isinstance(given, RangeSweep):
        return found
    _require_few("a sorted range", given)
    right = sorted(given.range(), reverse=options.get("reverse", False))
    # Without the noise of binary fractions, so that 1.3 less 1 is 0.3.
    digits = 9 - math.floor(math.log10(abs(given.step)))
    values = [round(value, digits) for value in right]
    if [round(value, digits) for value in found.range()] == values:
        return found
    return ChoiceSweep(list=[value + 0 for value in values])  # -0.0 + 0 is 0.0


def _shuffle(*arguments: Any, **options: Any) -> Any:
    """Shuffle as Hydra does, but always alike. A sweep keeps its order, and so its baseline."""
    found = grammar_functions.shuffle(*arguments, **options)
    if not isinstance(found, list):
        return replace(found, shuffle=False)
    ordered = sorted(found, key=repr)
    return random.Random(0).sample(ordered, len(ordered))


def _parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    require_no_keys({key: value.strip("'\"")})  # the command is saved, also where a later override wins
    if _depth(key, value) > MAX_DEPTH:
        raise too_deep(f"the override {text[:40]}…")
    # A path may hold letters, brackets or `=` that the grammar wants quoted, and the shell eats quotes.
    is_plain_text = equals and not (value.startswith(("[", "{", "'", '"')) or _CALL.fullmatch(value))
    as_text = ",".join(map(quoted, value.split(",")))
    for spelling in (text, f"{key}={as_text}") if is_plain_text else (text,):
        try:
            return _parser().parse_overrides([spelling])[0]
        except HydraException as error:
            lines = str(error).splitlines()
    # Only a function's own complaint is in words that a user can follow.
    reason = lines[1] if lines[0].startswith("Error parsing override") else _grammar_fault(text)
    raise UserError(f"cannot read the override {text}: {reason}")


def _grammar_fault(text: str) -> str:
    key, equals, _ = text.partition("=")
    if not equals:
        return "it is not of the form KEY=VALUE"
    if "*" in key:
        rest = ", or set reward.default_weight for the unlisted ones" if "reward.weights." in key else ""
        return f"a key cannot contain a wildcard; name each key{rest}"
    if "[" in key:
        return "a key cannot contain brackets; write an item of a list as KEY.0"
    if not re.fullmatch(r"(~|\+{0,2})[\w$./@-]+", key, re.ASCII) or ".." in key or key.endswith("."):
        return "a key is made of names with dots between them, in ASCII letters, digits, _ and -"
    return "its value has an unclosed bracket or quote, or a character that needs quotes around it"


def _depth(key: str, value: str) -> int:
    brackets = re.findall(r"[][{}()]", _QUOTED.sub("", value))
    return key.count(".") + max(itertools.accumulate(1 if b in "[{(" else -1 for b in brackets), default=0)


def _values(override: Override, groups: Mapping[str, list[str]]) -> Iterator[Any]:
    sweep = override.value()
    if isinstance(sweep, Glob):
        return iter(sweep.filter(groups.get(override.key_or_group, [])))
    if override.is_interval_sweep():
        raise UserError(
            f"{override.input_line}: an interval has no list of values; use range(start,stop,step)"
        )
    if isinstance(sweep, RangeSweep):
        _require_few(str(override.input_line), sweep)
    return (Override._convert_value(value) for value in override.sweep_iterator())


def _require_few(what: str, sweep: RangeSweep) -> None:
    """Refuse a range with too many values, going by its bounds, before it is expanded."""
    span, step = (sweep.stop or 0) - (sweep.start or 0), sweep.step
    if not step or not all(abs(bound) < 1e100 for bound in (span, step)):
        raise UserError(f"{what} never ends; give finite bounds, and a step other than 0")
    if span / step > MAX_RUNS:
        raise UserError(
            f"{what} has more than {MAX_RUNS:,} values, the limit for a study; sweep fewer values"
        )
