"""Prints completions. All that a model or a data file wrote is shown as text, and indented."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ablate.cli.console import escaped
from ablate.report.completions import Completion, Picked, Query
from ablate.report.disagreement import Comparison
from ablate.report.render.grid import printable, written_out
from ablate.report.units import as_text, counted

LONGEST_CONTEXT = 600  # characters of a prompt's message, or of the environment's reply
LONGEST_COMPLETION = 3000
LONGEST_CELL = 200
_LABEL_WIDTH = 12


@dataclass
class Printer:
    console: Console
    query: Query
    in_full: bool

    def arm(self, picked: Picked) -> None:
        is_start = self.query.step == 0 and not self.query.training
        name = f"start policy, with the reward of {picked.arm}" if is_start else picked.arm
        self._line(f"{name}: {self._headline(picked)}", "bold")
        for completion in picked.completions:
            self.console.print()
            self._line(_place_of(completion), "cyan")
            self._question(completion)
            self._answer(completion)

    def comparison(self, found: Comparison) -> None:
        (first, second), (ours, theirs) = found.names, found.wins
        self._line(
            f"On {found.by}, {first} is better in {ours:,} and {second} in {theirs:,} "
            f"of {counted(found.questions, 'pair')} of answers to the same question.",
            "bold",
        )
        for each in found.shown:
            one, other = each.completions
            scores = f"{_number(each.means[0])} against {_number(each.means[1])}"
            self.console.print()
            self._line(f"row {one.trace.get('id')} of {one.source.benchmark}: {found.by} {scores}", "bold")
            self._question(one)
            self._line(_place_of(one), "cyan")
            self._answer(one)
            self._line(_place_of(other), "cyan")
            if other.trace.get("prompt") != one.trace.get("prompt"):
                self._prompt(other.trace.get("prompt"))
            self._answer(other)

    def _headline(self, picked: Picked) -> str:
        shown = len(picked.completions)
        if picked.read is None:
            return "the first completion" if shown == 1 else f"the first {shown} completions"
        best = self.query.order if shown == 1 else f"{shown} {self.query.order}"
        which = f"the {best} by {picked.by}" if picked.by else f"the first {shown}"
        if not self.query.filters:
            return f"{which}, of {counted(picked.read, 'completion')}"
        matching = f"{picked.matching:,} of {counted(picked.read, 'completion')} match"
        return f"{matching}; here are {which}" if shown > 1 else matching

    def _question(self, completion: Completion) -> None:
        self._prompt(completion.trace.get("prompt"))
        self._cells("row", completion.columns)

    def _prompt(self, prompt: Any) -> None:
        if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
            for message in prompt:
                self._field(str(message.get("role")), self._cut(message.get("content"), LONGEST_CONTEXT))
        elif prompt is not None:
            self._field("prompt", self._cut(prompt, LONGEST_CONTEXT))

    def _answer(self, completion: Completion) -> None:
        pattern = self.query.pattern
        for turn in completion.turns:
            text = as_text(turn.get("text") or "")
            self._field("model", text if pattern else self._cut(text, LONGEST_COMPLETION), "green", pattern)
            if turn.get("observation") is not None:
                self._field("environment", self._cut(turn["observation"], LONGEST_CONTEXT))
        for name, value in completion.totals.items():
            self._field(name, _number(value))
        if completion.components:
            self._field("components", ", ".join(_component(completion, n) for n in completion.components))
        if completion.metrics:
            self._field("metrics", ", ".join(f"{n} {_number(v)}" for n, v in completion.metrics.items()))
        if completion.trace.get("ending") is not None:
            self._field("ending", as_text(completion.trace["ending"]))
        columns = completion.columns
        self._cells("task", {k: v for k, v in completion.extras.items() if v not in (None, columns.get(k))})

    def _cells(self, label: str, cells: Mapping[str, Any]) -> None:
        lines = [f"{name}: {self._cut(value, LONGEST_CELL)}" for name, value in cells.items()]
        if lines:  # one line for each, so that a cell cannot pass for another
            self._field(label, "\n".join(line.replace("\n", "\\n") for line in lines))

    def _cut(self, value: Any, longest: int) -> str:
        text = as_text(value)
        if self.in_full or len(text) <= longest + 60:  # the note would be longer than what it replaces
            return text
        note = f"[… {len(text) - longest:,} more characters with --full …]"
        return f"{text[: longest // 2]} {note} {text[-longest // 2 :]}"

    def _field(self, label: str, text: str, style: str = "", marked: re.Pattern[str] | None = None) -> None:
        """Print a label, and text beside it. No line of the text begins where a label does."""
        label = printable(label)
        margin = label + " " * max(1, _LABEL_WIDTH - cell_len(label))
        body = Text(style=style) if text.strip() else Text(f"(blank: {text!r})" if text else "(empty)", "dim")
        if text.strip():
            start = 0
            for match in marked.finditer(text) if marked else ():
                body.append(_visible(text[start : match.start()]))
                body.append(_visible(match[0]), "reverse")
                start = match.end()
            body.append(_visible(text[start:]))
        room = max(20, self.console.width - _LABEL_WIDTH - 2)
        lines = body.wrap(self.console, room) if self.console.is_terminal else body.split(allow_blank=True)
        for line in lines:
            self.console.print(Text.assemble("  ", (margin, "dim"), line), soft_wrap=True)
            margin = " " * _LABEL_WIDTH

    def _line(self, text: str, style: str) -> None:
        self.console.print(escaped(text, style), soft_wrap=True)


def as_document(completion: Completion) -> dict[str, Any]:
    """Return a completion for `--json`: its trace, with where it is from and its reward."""
    source, run = completion.source, completion.source.run
    place = {"block": run.block, "arm": run.arm, "seed": run.seed, "step": source.step}
    place |= {} if source.benchmark is None else {"dataset": source.benchmark}
    return place | completion.trace | place | completion.totals


def _visible(text: str) -> str:
    """Return `text` with its line breaks, and with what could steer a terminal written out."""
    return written_out(text).replace("\t", "    ")


def _place_of(completion: Completion) -> str:
    source, trace = completion.source, completion.trace
    is_start = source.step == 0 and bool(source.run.start_cells)
    parts = ["start policy"] if is_start else [source.run.label, f"step {source.step}"]
    parts += [source.benchmark or f"training group {trace.get('group')}", f"row {trace.get('id')}"]
    if trace.get("sample") or source.benchmark is None:
        parts.append(f"sample {trace.get('sample')}")
    return ", ".join(parts)


def _component(completion: Completion, name: str) -> str:
    value, reward = completion.components[name], completion.source.reward
    notes = [f"weight {_number(reward.weights[name])}"] if reward and name in reward.weights else []
    if completion.paid[name] != value:
        notes.append("not paid: its gate is closed")
    return f"{name} {_number(value)}" + (f" ({', '.join(notes)})" if notes else "")


def _number(value: float | None) -> str:
    return "n/a" if value is None else f"{value:z.6g}" if abs(value) >= 1000 else f"{value:z.4g}"
