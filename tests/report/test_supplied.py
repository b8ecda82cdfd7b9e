"""Reference rows and charts, from a task's hooks to every format of the report."""

import csv
import io
import json

import pytest
from rich.console import Console

from ablate.cli.table import show
from ablate.evaluate.cell import CellEvaluation
from ablate.report.export import export
from ablate.report.publish import publish
from ablate.spec.config import EvalConfig
from ablate.spec.errors import UserError
from ablate.store.cells import CellFolder
from ablate.tasks import Chart, Task, TaskConfig
from ablate.tasks.scorer import Scorer
from tests.report.studies import Builder


def supplied(vote=0.437, points=((2, 0.5),)):
    chart = Chart(
        title="Score against turns",
        x="turns",
        y="em",
        points=points,
        references={"vote": [(1, 0.2), (3, vote)]},
    )
    references = {"vote": {"em": vote, "turns": 3.0}, "coin": {"em": 0.512, "turns": None}}
    return {"references": references, "charts": {"effort": chart}}


def test_references_and_charts_reach_every_format_and_an_export(tmp_path):
    builder = Builder(tmp_path).arm("a", [0.6, 0.7], summary=supplied(), start=0.3)
    builder.run("b", 42, {100: 0.8}, summary=supplied(points=[(1, 0.7)]))
    builder.run("b", 43, {100: 0.9}, summary=supplied(points=[(2, 0.9)]))
    report, folder = publish(builder.study), builder.study.path

    summary = json.loads((folder / "ablation_summary.json").read_text())
    assert summary["references"] == [
        {"name": "vote", "scores": {"em": 0.437, "turns": 3.0}, "arms": []},
        {"name": "coin", "scores": {"em": 0.512}, "arms": []},
    ]
    (chart,) = summary["charts"]
    assert chart["policies"] == {"start policy": [[2, 0.5]], "a": [[2, 0.5]], "b": [[1.5, 0.8]]}
    assert chart["references"] == {"vote": [[1, 0.2], [3, 0.437]]}
    assert [arm["name"] for arm in summary["arms"]] == ["a", "b"]

    console = Console(file=io.StringIO())
    show(console, report)
    files = ("ablation_table.md", "ablation_table.tex", "report.html")
    for text in (console.file.getvalue(), *((folder / name).read_text() for name in files)):
        assert any("vote" in line and "0.437" in line for line in text.splitlines())
    rows = list(csv.DictReader(io.StringIO((folder / "ablation_table.csv").read_text())))
    assert [row["arm"] for row in rows] == ["start policy", "vote", "coin", "a", "b"]
    assert (rows[1]["em_mean"], rows[1]["turns_mean"], rows[1]["n"]) == ("0.437", "3.0", "")
    assert "Score against turns" in (folder / "report.html").read_text()
    assert ">vote<" in (folder / "plots" / "task_effort.svg").read_text()

    copy = publish(export(builder.study, tmp_path / "copy"), figures=False).summary
    assert (copy["references"], copy["charts"]) == (summary["references"], summary["charts"])


def test_arms_that_differ_in_a_reference_are_not_averaged(tmp_path):
    builder = Builder(tmp_path, datasets=("x", "y")).arm("a", [0.6] * 3, summary=supplied(0.1))
    builder.arm("b", [0.6] * 2, summary=supplied(0.1)).arm("c", [0.6], summary=supplied(0.3))
    (table,) = builder.report().tables
    assert {name: scores["avg_em"] for name, scores in table.yardsticks.items()} == {
        "vote (for a and b)": 0.1,
        "vote (for c)": 0.3,
        "coin": 0.512,
    }
    assert [chart.dataset for chart in table.charts] == ["x", "y"]
    assert list(table.charts[0].references) == ["vote (for a and b)", "vote (for c)"]


def test_lines_are_averaged_at_each_x(tmp_path):
    builder = Builder(tmp_path)
    builder.run("a", 42, {100: 0.5}, summary=supplied(points=[(1, 0.25), (2, 0.5)]))
    builder.run("a", 43, {100: 0.5}, summary=supplied(points=[(2, 1.0)]))
    assert builder.summary()["charts"][0]["policies"] == {"a": [[1, 0.25], [2, 0.75]]}


class Parity(Task):
    components = ("right",)

    def references(self, rows):
        return {"always even": {self.config.metric: sum(row["id"] % 2 == 0 for row in rows) / len(rows)}}

    def charts(self, traces, rows):
        return {"count": Chart(title="Count", x="rows", y="traces", points=[(len(rows), len(list(traces)))])}


def test_an_evaluation_stores_what_the_task_supplies(tmp_path):
    def finish(metric):
        folder, rows = CellFolder(tmp_path / metric), [{"id": n} for n in (0, 1, 2, 4)]
        folder.resume(1)
        folder.append([row | {"components": {"right": 1}, "metrics": {}} for row in rows])
        scorer = Scorer(Parity(TaskConfig(target="parity", metric=metric)))
        CellEvaluation(folder, rows, scorer, EvalConfig()).finish({}, {}, compress=False)
        return folder.summary()

    summary = finish("right")
    assert summary.references == {"always even": {"right": 0.75}}
    assert summary.charts["count"].points == [(4, 4)]
    with pytest.raises(UserError, match=r"always even has rihgt, which is not a metric.*right"):
        finish("rihgt")
