"""A study's arms before their configs are composed: their names, blocks and places on the grid."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ablate.planning.hydra.compose import Composer
from ablate.planning.hydra.overrides import Axis, Change
from ablate.planning.hydra.tree import Tree
from ablate.spec.arm_names import short_names
from ablate.spec.errors import UserError, suggest


@dataclass(eq=False)
class Variant:
    """An arm before its config is composed."""

    row_name: str  # in the table. Arms that differ only in tuned keys are candidates for one row.
    block: str
    changes: list[Change]
    swept: dict[str, str]  # without the keys in `by` and `tune`
    tuned: dict[str, str] = field(default_factory=dict)
    control: str | None = None
    # In an arm of a design: the weights that it has set to 0, and the parts of its name.
    left_out: dict[str, float] = field(default_factory=dict)
    aliases: set[str] = field(default_factory=set)
    short_names: set[str] = field(default_factory=set)  # such as `tool=1` for `reward.weights.tool=1`
    # In an arm of an export: its whole config, under None or by seed.
    stored: dict[int | None, Tree] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ",".join([self.row_name, *(f"{key}={value}" for key, value in self.tuned.items())])

    @property
    def spellings(self) -> set[str]:
        """The names that pick it as a baseline, or in `--experiments`."""
        return {self.name, self.row_name, self.swept.get("arm", self.name), *self.aliases, *self.short_names}

    def settings(self, composer: Composer, shared: Sequence[Change] = (), seed: int | None = None) -> Tree:
        """Return its config as plain data. `seed` matters only where an export has a config for each."""
        changes = [*self.changes, *shared]
        if not self.stored:
            return composer.settings(changes)
        if seed is None or None in self.stored:
            return composer.amended(next(iter(self.stored.values())), changes, earlier=())
        if seed not in self.stored:
            raise UserError(
                f"seed={seed}: the settings of {self.name} depend on the seed; use the export's seeds"
            )
        return composer.amended(self.stored[seed], changes, earlier=())


def grid_of(
    axes: list[Axis],
    arms: dict[str, list[Change]],
    composer: Composer,
    sole_name: Callable[[list[Change]], str],
) -> list[Variant]:
    """Return each named arm at each point of the axes. `sole_name` names the only arm of a block."""
    by, tune, keys = keys_in("by", axes), keys_in("tune", axes), [axis.key for axis in axes]
    swept_keys = [axis.key for axis in axes if axis.swept]
    for key in by:
        if key and key not in keys:
            raise UserError(f"by={key}: that key is not swept; {suggest(str(key), swept_keys)}")
    for key in tune:
        if key not in swept_keys:
            hint = suggest(key, swept_keys) if swept_keys else f"give it several values, as in {key}=A,B,C"
            raise UserError(f"tune={key}: that key is not swept; {hint}")
        if key in by:
            raise UserError(f"{key} is in both by and tune; take it out of one")
    variants = []
    for (arm, own), picked in itertools.product(arms.items(), itertools.product(*(a.choices for a in axes))):
        changes = [*picked, *own]
        varied = [change for change, axis in zip(picked, axes, strict=True) if axis.swept]
        grid = [change for change in varied if change.key not in (*by, *tune)]
        tuned = {change.key: change.value_text for change in varied if change.key in tune}
        block = ",".join(f"{change.key}={change.value_text}" for change in varied if change.key in by)
        if not arm and len(grid) == 1 and composer.is_group(grid[0]):
            name = grid[0].value_text
        else:
            name = ",".join(filter(None, [arm, *(f"{change.key}={change.value_text}" for change in grid)]))
        swept = ({"arm": arm} if arm and grid else {}) | {change.key: change.value_text for change in grid}
        name = name or sole_name([change for change in changes if change.key not in tuned])
        variants.append(Variant(name, block, changes, swept, tuned))
    return variants


def give_short_names(variants: Sequence[Variant]) -> None:
    short = short_names(name for variant in variants for name in (variant.name, variant.row_name))
    for variant in variants:
        variant.short_names = {short[variant.name], short[variant.row_name]}


def keys_in(setting: str, axes: list[Axis]) -> list[Any]:
    """Return the keys that `by` or `tune` lists."""
    keys: Any = next((axis.choices[0].value for axis in reversed(axes) if axis.key == setting), [])
    return keys if isinstance(keys, list) else [keys]


def baseline_among(variants: Sequence[Variant], baseline: str | None) -> Variant:
    """Return the first of a block's arms that `baseline` names, or else the first that is no control."""
    named = [variant for variant in variants if baseline in variant.spellings]
    return (named or [variant for variant in variants if not variant.control] or variants)[0]


def picked(variants: list[Variant], experiments: list[str]) -> list[Variant]:
    """Return the arms that `--experiments` names, or all."""
    names = {name for variant in variants for name in variant.spellings}
    wanted = {part for entry in experiments for part in ([entry] if entry in names else entry.split(","))}
    for entry in experiments:
        for part in entry.split(","):
            if part and part not in names and entry not in names:
                raise UserError(f"--experiments {part}: no such arm; {suggest(part, sorted(names))}")
    return [v for v in variants if not experiments or wanted & v.spellings]
