import csv
import io
import json
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.cells import cell_len
from rich.console import Console

from ablate.cli.table import show
from ablate.report.publish import publish
from ablate.report.selection import View
from ablate.spec.plan import Lineage
from tests.report.studies import Builder, answers, log

HOSTILE = [
    "=HYPERLINK(1)|[a](http://b) *c* `d` _e_",
    r"[red]<b>&amp; \input{/x} 100% #1 $^~ \x",
    "\x1b[2J\n奖励 \u03b2 λ é ą 🙂",
]


def terminal(report, **options):
    console = Console(file=io.StringIO(), **options)
    show(console, report)
    return console.file.getvalue()


@pytest.fixture
def hostile(build):
    for index, name in enumerate(HOSTILE):
        for seed in (42, 43):
            curve = {50: 0.4, 100: answers(0.5, seed + 2 * index)}
            build.run(name, seed, curve, training=log([0.1, 0.2], rewards__format__mean=[0.5, 0.6]))
    return build.study


def test_names_stay_text_in_markdown_spreadsheets_and_the_terminal(hostile):
    report = publish(hostile, figures=False)
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = [
        c
        for token in parser.parse((hostile.path / "ablation_table.md").read_text())
        for c in token.children or []
    ]
    assert {token.type for token in tokens} == {"text", "strong_open", "strong_close"}
    assert set(HOSTILE[:2]) <= {token.content for token in tokens}

    rows = list(csv.DictReader((hostile.path / "ablation_table.csv").read_text().splitlines()))
    assert [row["arm"] for row in rows[:2]] == [f"'{HOSTILE[0]}", HOSTILE[1]]
    assert float(rows[1]["delta"]) == report.summary["arms"][1]["vs_baseline"]["delta"]

    shown = terminal(report)
    assert "[red]<b>" in shown
    assert "\x1b" not in shown


def test_the_latex_compiles(hostile, require, tmp_path):
    require(shutil.which("pdflatex"), "pdflatex is not installed")
    publish(hostile, figures=False, out=tmp_path)
    document = (
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{ablation_table}\end{document}"
    )
    (tmp_path / "paper.tex").write_text(document)
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout
    assert "Output written on paper.pdf" in done.stdout


def test_every_plot_is_written_in_both_formats_with_names_as_text(hostile):
    publish(hostile)
    for name in ("differences", "learning_curves", "rewards", "components"):
        assert (hostile.path / f"plots/{name}.png").read_bytes().startswith(b"\x89PNG")
        assert "=HYPERLINK(1)" in "".join(
            ElementTree.parse(hostile.path / f"plots/{name}.svg").getroot().itertext()
        )


@pytest.mark.parametrize(("options", "width"), [({}, 100), ({"force_terminal": True, "width": 60}, 60)])
def test_the_terminal_table_fits_and_ends_with_the_findings(tmp_path, options, width):
    build = Builder(tmp_path, datasets=tuple(f"benchmark_{number}" for number in range(7)))
    for index in range(9):
        build.arm(
            f"reward.weights.brevity=0.{index},train.learning_rate=0.0001",
            [0.5, 0.55 + index / 100],
            start=0.3,
        )
    report = build.report()
    shown = terminal(report, color_system=None, **options)
    assert max(map(cell_len, shown.splitlines())) <= width
    assert "…" not in shown
    assert shown.index("start policy") < shown.index("0.525 ± 0.035")
    assert " ".join(shown.split()).endswith(report.tables[0].findings[-1])


def test_a_row_shows_lost_runs_lineage_and_the_smoke_test_label(build):
    parent = build.run("a", 42, {100: 0.5})
    build.run("a", 43, {100: None}, state="diverged", error="loss is nan")
    build.run("b", 42, {100: 0.6}, fork=Lineage(arm="a", run=parent.id, step=15))
    build.study.plan.quick_test = True
    shown = terminal(publish(build.study, figures=False))
    for text in (
        shown,
        *(
            (build.study.path / name).read_text()
            for name in ("ablation_table.md", "ablation_table.tex", "report.html")
        ),
    ):
        assert all(part in text for part in ("1 diverged", "fork of a at step 15", "smoke test", "one seed"))


def test_a_study_without_any_score_still_gets_a_report(build):
    build.arm("a", [None, None], state="pending").arm("b", [None], state="failed", error="no GPU")
    report = publish(build.study)
    assert "0 of 3 cells scored" in terminal(report)
    assert json.loads((build.study.path / "ablation_summary.json").read_text()) == report.summary
    assert "no GPU" in (build.study.path / "report.html").read_text()


def test_markdown_has_the_pivot_the_tasks_tables_and_what_differs(build):
    for a, b in [("1", "x"), ("1", "y"), ("2", "x"), ("2", "y")]:
        for seed, rate in [(42, 0.2), (43, 0.4)]:
            tables = {
                "By level": [{"level": 1, "hit": rate * int(a)}],
                "Reference": [{"rule": "vote", "em": 0.34}],
            }
            config = {"reward": {"weights": {"f": int(a), "same": 1}}, "root": b}
            build.run(
                a + b,
                seed,
                {100: rate * int(a)},
                swept={"a": a, "b": b},
                config=config,
                summary={"tables": tables},
            )
    publish(build.study, figures=False)
    lines = [
        " ".join(line.split()) for line in (build.study.path / "ablation_table.md").read_text().splitlines()
    ]
    assert "| 1 | 0.300 ± 0.141 | 0.300 ± 0.141 |" in lines
    assert "| 2x | 1 | 0.600 |" in lines
    assert "| all | vote | 0.340 |" in lines
    assert "| arm | reward.weights.f |" in lines


def test_figures_are_drawn_again_only_when_something_changed(build):
    study = build.arm("a", [0.5, 0.6]).study
    plot, page = study.path / "plots/differences.png", study.path / "report.html"

    def redrawn(**options):
        before = page.stat().st_ino
        publish(study, **options)
        return page.stat().st_ino != before

    publish(study)
    assert not redrawn()
    assert not redrawn(figures=False)
    plot.unlink()
    assert redrawn()
    build.arm("b", [0.7, 0.8])
    assert redrawn()

    (study.path / "plots/mine.png").touch()
    assert redrawn(figures=False, view=View(baseline="b"))
    assert [path.name for path in plot.parent.iterdir()] == ["mine.png"]  # no plot contradicts the table
