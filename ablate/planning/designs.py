"""The arms that a study gets in one word: `controls=[random]`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ablate.planning.hydra.overrides import Change
from ablate.spec.config import Controls
from ablate.spec.errors import UserError
from ablate.spec.schema import Section

if TYPE_CHECKING:
    from ablate.planning.sweep import Variant


class AskedArms(Section):
    """The keys of a config that add arms to its study."""

    controls: Controls = []
    baseline: str | None = None


def baseline_among(variants: Sequence["Variant"], baseline: str | None) -> "Variant":
    """Return the first of a block's arms that `baseline` names, or else the first that is no control."""
    named = [variant for variant in variants if baseline in variant.spellings]
    return (named or [variant for variant in variants if not variant.control] or variants)[0]


def control_arms(variants: Sequence["Variant"], asked: AskedArms) -> list["Variant"]:
    """Return each control for each block: its baseline with another reward, at every tuned value."""
    arms = []
    for block in dict.fromkeys(variant.block for variant in variants):
        members = [variant for variant in variants if variant.block == block]
        row = baseline_among(members, asked.baseline).row_name
        for kind in dict.fromkeys(asked.controls):
            if any(member.row_name == kind for member in members):
                raise UserError(f"controls=[{kind}] adds an arm {kind}, and the study has one; rename that")
            change = Change("reward.control", kind)
            arms += [
                replace(member, row_name=kind, changes=[*member.changes, change], swept={}, control=kind)
                for member in members
                if member.row_name == row
            ]
    return arms
