"""`ablate check` in the terminal: the evidence first, and last what to change."""

import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from ablate.check.checkup import Checkup
from ablate.check.estimate import Estimate
from ablate.check.findings import LITTLE_SIGNAL, number, percent, steps_of
from ablate.check.measures import MANY, Earnings, Phase, Sampled
from ablate.check.similarity import NEAR_DUPLICATE, Similarity, rounded_down
from ablate.cli.console import duration, escaped, print_within
from ablate.cli.standing import size
from ablate.launch.backends.base import backend_for
from ablate.report.cost import rounded
from ablate.report.render.grid import printable
from ablate.report.units import ABSENT, counted, listed

WIDTH = 120
MOST_ARMS, MOST_IN_MATRIX, MOST_FINDINGS = 40, 16, 30
LONGEST_NAME = 40
FLAW = "bold yellow"


@dataclass
class _Column:
    title: str  # over this column and its neighbours of the same title
    header: str
    cells: list[Text]
    gap: int = 2

    @property
    def header_lines(self) -> list[str]:
        room = max(*map(len, self.cells), *map(len, self.header.split() or [""]))
        return textwrap.wrap(printable(self.header), room)

    @property
    def width(self) -> int:
        return max(*map(len, self.header_lines), *map(len, self.cells))


def show(console: Console, checkup: Checkup, every_phase: bool = False) -> None:
    width = min(console.width, WIDTH)
    plan = checkup.planned.study.plan
    parts: list[RenderableType] = [escaped(f"{plan.name}: {size(plan)}", "bold")]
    for label, block in checkup.blocks.items():
        parts += ["", escaped(label, "bold")] if label else []
        parts += [escaped(_caption(block.arms, every_phase), "dim"), *_tables(block, every_phase, width)]
    parts += ["", _findings(checkup)] if checkup.findings else []
    parts += ["", _verdict(checkup)]
    print_within(console, parts, width)


def _caption(arms: Sequence[Sampled], every_phase: bool) -> str:
    first, settings = arms[0].phases[0], len({arm.sample.fingerprint for arm in arms})
    groups, episodes = first.honest.rewards.shape
    each = f"of {episodes}" if settings == 1 else f"for each of {settings} settings"
    facts = [f"{groups} groups {each} from the start policy"]
    rates = [arm.phases[0].solved_rate for arm in arms if arm.phases[0].solved_rate is not None]
    if rates:
        facts.append(f"{_span(rates)} solved ({arms[0].sample.success})")
    facts.append(f"{_span([arm.sample.truncated for arm in arms])} truncated")
    last_only = not every_phase and any(len(arm.phases) > 1 for arm in arms)
    return ", ".join(facts) + (". Last phases; see --phases." if last_only else ".")


def _span(shares: list[float]) -> str:
    return " to ".join(dict.fromkeys(map(percent, [min(shares), max(shares)])))


def _tables(block: Similarity, every_phase: bool, width: int) -> Iterator[Text]:
    arms = block.arms[:MOST_ARMS]
    rows = [
        (place, p) for place, arm in enumerate(arms) for p in (arm.phases if every_phase else arm.phases[-1:])
    ]
    phases = [phase for _, phase in rows]
    matrix = list(_matrix(block, [place for place, _ in rows]))
    names = []
    for place, phase in rows:
        name = escaped(_shortened(arms[place].member.variant.name))
        steps = f" {steps_of(phase)}" if every_phase and len(arms[place].phases) > 1 else ""
        row_number = f"{place + 1:<{len(str(len(arms)))}} " if matrix else ""
        names.append(Text.assemble((row_number, "dim"), name, (steps, "dim")))
    sections = [
        list(_signal(phases)),
        list(_shares(phases, set.intersection(*(arm.idle for arm in arms)))),
        matrix,
        list(_rewards(phases)),
        list(_shortcuts(phases)),
    ]
    room = width - max(map(len, names))
    for packed in _packed([s for section in sections for s in _split(section, room)], room):
        yield Text()
        yield from _lines(names, packed)
    if len(block.arms) > MOST_ARMS:
        yield escaped(f"and {len(block.arms) - MOST_ARMS} more arms; --json lists them", "dim")


def _signal(phases: Sequence[Phase]) -> Iterator[_Column]:
    silent = [_share(p.no_signal, p.is_judged and p.no_signal >= LITTLE_SIGNAL) for p in phases]
    yield _Column("groups", "no signal", silent)
    if any(phase.mixed_groups for phase in phases):
        yield _Column("groups", "inverted", [_share(p.inverted, p.often_inverted) for p in phases])


def _shares(phases: Sequence[Phase], idle: set[str]) -> Iterator[_Column]:
    known = (name for phase in phases for name in (*phase.config.reward.weights, *phase.shares))
    for name in dict.fromkeys(known):
        if name not in idle and any(name in phase.shares for phase in phases):
            cells = [
                escaped("dead", FLAW)
                if name in p.flat
                else _share(p.shares.get(name), p.amplified.get(name, 0) > MANY)
                for p in phases
            ]
            yield _Column("share of the advantage", name, cells)


def _matrix(block: Similarity, places: Sequence[int]) -> Iterator[_Column]:
    """Yield the lower triangle of the cosines between the arms."""

    def cell(row: int, column: int) -> Text:
        cosine = block.cosines[row, column]
        if column >= row or math.isnan(cosine):
            return escaped(ABSENT if column < row else "", "dim")
        text = f"{rounded_down(cosine):z.3f}".replace("-", "−").replace("0.", ".").replace("1.000", "1")
        return escaped(text, FLAW if cosine >= NEAR_DUPLICATE else "")

    for column in range(len(block.arms) - 1 if len(block.arms) <= MOST_IN_MATRIX else 0):
        if not all(map(math.isnan, block.cosines[column + 1 :, column])):
            cells = [cell(row, column) for row in places]
            yield _Column("cosine of advantages", str(column + 1), cells, gap=1)


def _rewards(phases: Sequence[Phase]) -> Iterator[_Column]:
    for place, header in enumerate(("solved", "failed")):
        yield _Column("median reward", header, [_reward(phase.honest_rewards[place]) for phase in phases])


def _shortcuts(phases: Sequence[Phase]) -> Iterator[_Column]:
    def cell(earnings: Earnings | None) -> Text:
        if earnings is None or earnings.reward is None:
            return _reward(None)
        style = FLAW if earnings.favoured > MANY else "dim"
        return Text.assemble(number(earnings.reward), (f" {percent(earnings.favoured):>4}", style))

    title = "a shortcut's reward, and groups that favour it"
    for name in dict.fromkeys(name for phase in phases for name in phase.earnings):
        yield _Column(title, name, [cell(phase.earnings.get(name)) for phase in phases])


def _share(share: float | None, flawed: bool) -> Text:
    return escaped(ABSENT, "dim") if share is None else escaped(percent(share), FLAW if flawed else "")


def _reward(reward: float | None) -> Text:
    return escaped(ABSENT, "dim") if reward is None else escaped(number(reward))


def _width(section: Sequence[_Column]) -> int:
    """Return a section's width, with the gap before it."""
    columns = sum(column.width + column.gap for column in section) - section[0].gap
    return 3 + max(len(section[0].title), columns)


def _split(section: Sequence[_Column], room: int) -> Iterator[list[_Column]]:
    part: list[_Column] = []
    for column in section:
        if part and _width([*part, column]) > room:
            yield part
            part = []
        part.append(column)
    if part:
        yield part


def _packed(sections: Sequence[list[_Column]], room: int) -> list[list[list[_Column]]]:
    """Put sections side by side, as far as they fit."""
    tables: list[list[list[_Column]]] = []
    for section in sections:
        if not tables or sum(map(_width, [*tables[-1], section])) > room:
            tables.append([])
        tables[-1].append(section)
    return tables


def _lines(names: Sequence[Text], sections: Sequence[Sequence[_Column]]) -> Iterator[Text]:
    depth = max(len(column.header_lines) for section in sections for column in section)
    left = [*(Text() for _ in range(depth + 1)), *(name.copy() for name in names)]
    lines = [line + " " * (max(map(len, names)) - len(line)) for line in left]
    for section in sections:
        width = _width(section) - 3
        rule = f" {'─' * width}"[: width - len(section[0].title)].rstrip()
        parts = [Text.assemble((printable(section[0].title), "bold"), (rule, "dim"))]
        columns = [
            [*(escaped(line, "dim") for line in ([""] * depth + column.header_lines)[-depth:]), *column.cells]
            for column in section
        ]
        for cells in zip(*columns, strict=True):
            aligned = (_right(cell, column.width) for cell, column in zip(cells, section, strict=True))
            parts.append(Text(" " * section[0].gap).join(aligned))
        lines = [line + "   " + _right(part, width) for line, part in zip(lines, parts, strict=True)]
    yield from lines


def _right(text: Text, width: int) -> Text:
    return Text.assemble(" " * (width - len(text)), text)


def _findings(checkup: Checkup) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in checkup.findings[:MOST_FINDINGS]:
        warns = finding.severity == "warning"
        fact, semicolon, fix = printable(finding.message).rpartition("; ")
        message = Text.assemble(
            fact + semicolon, (fix, "bold" if warns and fact else ""), style="" if warns else "dim"
        )
        table.add_row(escaped(f"{'!' if warns else '·'} {finding.code}", FLAW if warns else "dim"), message)
    hidden = len(checkup.findings) - MOST_FINDINGS
    if hidden > 0:
        table.add_row("", escaped(f"and {hidden} more; --json lists them", "dim"))
    return table


def _verdict(checkup: Checkup) -> Text:
    warnings = checkup.warnings
    summary = f"{counted(warnings, 'warning')}." if warnings else "No warnings."
    queued = backend_for(checkup.planned.launcher).has_queue
    cost = f" {_cost(checkup.estimate, queued)}" if checkup.estimate else ""
    return Text.assemble(escaped(summary, FLAW if warnings else "bold green"), cost)


def _cost(estimate: Estimate, queued: bool) -> str:
    least = estimate.fewest or estimate

    def span(figure: Callable[[Estimate], str]) -> str:
        return " to ".join(dict.fromkeys(map(figure, [least, estimate])))

    where = f"on {counted(estimate.slots, 'slot')}"
    if queued:
        where = (
            f"with {counted(estimate.slots, 'job')} at once on machines like this one, not counting "
            "time in a queue"
        )
    whole = f"about {span(lambda e: _rough(e.seconds))} {where} ({_rough(estimate.run_seconds)} per run)"
    disk = span(lambda e: decimal(e.bytes, precision=int(e.bytes >= 1e9)))
    subject = f"With {_runs(least.runs, estimate.runs)}, the sweep" if estimate.fewest else "The sweep"
    sentence = f"{subject} takes {whole}, and {disk} of disk."
    if estimate.gpu_hours:
        each = listed((f"{arm} {rounded(hours)}" for arm, hours in estimate.gpu_hours.items()), most=12)
        sentence += f" That is {span(lambda e: rounded(sum(e.gpu_hours.values())))} GPU-hours: {each}."
    if not estimate.seconds_left:
        return f"{sentence} It is done."
    left = listed([_runs(least.runs_left, estimate.runs_left), span(lambda e: _rough(e.seconds_left))])
    return sentence if estimate.runs_left == estimate.runs else f"{sentence} Left: {left}."


def _runs(fewest: int, most: int) -> str:
    return (f"{fewest:,} to " if fewest < most else "") + counted(most, "run")


def _rough(seconds: float) -> str:
    if seconds < 600:
        return duration(float(f"{seconds:.2g}"))
    return duration(round(seconds / 60) * 60).removesuffix(" 00s")


def _shortened(name: str) -> str:
    name = name.replace("reward.weights.", "") if len(name) > LONGEST_NAME else name
    return name if len(name) <= LONGEST_NAME else f"…{name[1 - LONGEST_NAME :]}"
