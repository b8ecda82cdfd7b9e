"""Hydra's override grammar, parsed by Hydra's own parser."""

import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, Override, OverrideType, RangeSweep
from hydra.errors import HydraException

from ablate.spec.errors import UserError
from ablate.spec.limits import MAX_DEPTH, MAX_RUNS
from ablate.spec.reader.json_files import too_deep
from ablate.spec.secrets import require_no_keys
from ablate.study.quoting import quoted, with_quotes

_QUOTED = re.compile(r"""(['"]).*?\1""")

Action = Literal["set", "add", "force", "delete"]
_PREFIXES: dict[Action, str] = {"set": "", "add": "+", "force": "++", "delete": "~"}
_ACTIONS: dict[OverrideType, Action] = {
    OverrideType.CHANGE: "set",
    OverrideType.ADD: "add",
    OverrideType.FORCE_ADD: "force",
    OverrideType.DEL: "delete",
}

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
        return cls((Change(canonical_key(key), value, action),))


def canonical_key(key: str) -> str:
    if key.startswith("train.trl."):
        field, dot, below = key.removeprefix("train.trl.").partition(".")
        if field in TRL_ALIASES:
            return TRL_ALIASES[field] + dot + below
    return key


def parse(text: str, groups: Mapping[str, list[str]], project: Path = Path()) -> Axis:
    override = _parse(with_quotes(text, groups, project))
    key = override.key_or_group + (f"@{override.package}" if override.package else "")
    first = Change(canonical_key(key), None, _ACTIONS[override.type])
    if not override.is_sweep_override():
        return Axis((replace(first, value=override.value()),))
    values = list(_values(override, groups))
    if not values:
        raise UserError(f"{text} has no values; see `ablate --help` for each group's options")
    distinct = {repr(float(v) if type(v) is int else v): replace(first, value=v) for v in reversed(values)}
    order = dict.fromkeys(repr(float(v) if type(v) is int else v) for v in values)
    return Axis(tuple(distinct[name] for name in order), swept=True)


def single_changes(texts: list[str], groups: Mapping[str, list[str]]) -> list[Change]:
    """Overrides for a command that sweeps nothing."""
    axes = [parse(text, groups) for text in texts]
    if swept := next((axis for axis in axes if axis.swept), None):
        raise UserError(f"{swept.key} has several values, and this command takes one; run it once for each")
    return [axis.choices[0] for axis in axes]


def from_file(entries: Any, groups: Mapping[str, list[str]]) -> list[Axis]:
    """Overrides in a YAML file: a list as on the command line, or a mapping of keys to values."""
    if isinstance(entries, list):
        return [parse(str(entry), groups) for entry in entries]
    return [axis for key, value in (entries or {}).items() for axis in _from_entry(str(key), value)]


def _from_entry(key: str, value: Any) -> Iterator[Axis]:
    if isinstance(value, dict) and value:
        for name, item in value.items():
            yield from _from_entry(f"{key}.{name}", item)
    else:
        bare = key.lstrip("+~")
        action: Action = next((a for a, prefix in _PREFIXES.items() if prefix + bare == key), "set")
        yield Axis.fixed(bare, value, action)


@cache
def _parser() -> OverridesParser:
    return OverridesParser.create()


def _parse(text: str) -> Override:
    key, equals, value = text.partition("=")
    require_no_keys({key: value.strip("'\"")})  # the command is saved, also where a later override wins
    if _depth(key, value) > MAX_DEPTH:
        raise too_deep(f"the override {text[:40]}…")
    # A path may hold letters, brackets or `=` that the grammar wants quoted, and the shell eats quotes.
    is_plain_text = equals and not value.startswith(("[", "{", "'", '"', "range(", "glob(", "choice("))
    as_text = ",".join(map(quoted, value.split(",")))
    for spelling in (text, f"{key}={as_text}") if is_plain_text else (text,):
        try:
            return _parser().parse_overrides([spelling])[0]
        except HydraException as error:
            reason = str(error).splitlines()[0]
    raise UserError(f"cannot read the override {text} ({reason}); write KEY=VALUE, and quote odd characters")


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
        _require_few(override, sweep)
    return (Override._convert_value(value) for value in override.sweep_iterator())


def _require_few(override: Override, sweep: RangeSweep) -> None:
    """From its bounds, since a shuffled range is expanded whole before its first value is seen."""
    span, step = (sweep.stop or 0) - (sweep.start or 0), sweep.step
    if not step or not all(abs(bound) < 1e100 for bound in (span, step)):
        raise UserError(f"{override.input_line} never ends; give finite bounds, and a step other than 0")
    if span / step > MAX_RUNS:
        raise UserError(
            f"{override.input_line} has more than {MAX_RUNS:,} values, the limit for a study; sweep fewer"
        )
