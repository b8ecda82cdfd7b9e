"""A checkup as JSON."""

import math
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from ablate.check.checkup import Checkup
from ablate.check.findings import AT_START, number, percent
from ablate.check.measures import Phase, Sampled
from ablate.spec.plan import Finding


def document(checkup: Checkup) -> dict[str, Any]:
    """Return what `ablate check --json` prints."""
    arms = [arm for block in checkup.blocks.values() for arm in block.arms]
    return {
        "findings": [finding.model_dump() for finding in (*checkup.findings, *_tables_in_words(arms))],
        "arms": [_arm(arm) for arm in arms],
        "similarity": {
            arm.label: {
                o.label: round(c, 6) for o, c in zip(block.arms, row, strict=True) if not math.isnan(c)
            }
            for block in checkup.blocks.values()
            for arm, row in zip(block.arms, block.cosines.tolist(), strict=True)
        },
        "estimate": checkup.estimate and asdict(checkup.estimate),
    }


def _tables_in_words(arms: list[Sampled]) -> Iterator[Finding]:
    """Yield the terminal's columns as findings, for a program that reads only those."""
    last = {arm.label: arm.phases[-1] for arm in arms}
    if last:
        shares = ", ".join(f"{label} {percent(phase.no_signal)}" for label, phase in last.items())
        message = f"groups with equal rewards {AT_START}: {shares}"
        yield Finding(code="no_signal", severity="info", arms=list(last), message=message)
    for name in dict.fromkeys(name for phase in last.values() for name in phase.earnings):
        medians = {
            label: phase.earnings[name].reward for label, phase in last.items() if name in phase.earnings
        }
        earned = {label: reward for label, reward in medians.items() if reward is not None}
        if earned:
            rewards = ", ".join(f"{label} {number(reward)}" for label, reward in earned.items())
            message = f'where it fails, "{name}" earns: {rewards}'
            yield Finding(code="shortcut_earnings", severity="info", arms=list(earned), message=message)


def _arm(arm: Sampled) -> dict[str, Any]:
    return {
        "name": arm.label,
        "groups": len(arm.phases[0].honest.rewards),
        "success": arm.sample.success,
        "solved": arm.phases[0].solved_rate,
        "truncated": arm.sample.truncated,
        "phases": [_phase(phase) for phase in arm.phases],
    }


def _phase(phase: Phase) -> dict[str, Any]:
    return {
        "steps": [phase.steps.start + 1, phase.steps.stop],
        "weights": phase.honest.weights,
        "no_signal": phase.no_signal,
        "shares": phase.shares,
        "inverted": phase.inverted,
        "rewards": dict(zip(("solved", "failed"), phase.honest_rewards, strict=True)),
        "shortcuts": {name: asdict(earnings) for name, earnings in phase.earnings.items()},
    }
