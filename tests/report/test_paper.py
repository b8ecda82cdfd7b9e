"""`ablate table`, `ablate plot` and the methods paragraph."""

import csv
import io
import json
import re
import shutil
from statistics import fmean, stdev
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from PIL import Image

from ablate.cli.main import main
from ablate.report.export import export
from ablate.report.methods import TRL_DEFAULTS
from ablate.report.publish import publish
from ablate.report.render.plots.canvas import MOST_STYLES, numbered_style
from ablate.report.render.tex_text import _SYMBOLS, paragraph
from ablate.spec.names import DisplayNames
from ablate.spec.plan import Lineage
from ablate.store.study import Study
from tests.project import Project
from tests.report.paper_studies import ARMS, CONFIG, evaluate, nine_arms, typeset
from tests.report.studies import Builder, answers, arm_of, log
from tests.report.test_outputs import HOSTILE

KINDS = ("curves", "differences", "scores", "tradeoff", "learning_curves", "rewards", "components")
NAMES = """
display_names:
  arms: {outcome_only: Outcome only, baseline: All five, start policy: SFT}
  metrics: {em: Exact match}
"""


@pytest.fixture(scope="module")
def nine(tmp_path_factory):
    return nine_arms(tmp_path_factory.mktemp("root"))


@pytest.fixture(scope="module")
def report(nine, tmp_path_factory):
    out = tmp_path_factory.mktemp("report")
    return publish(nine, figures=False, out=out), out


@pytest.fixture
def pdflatex(require):
    require(shutil.which("pdflatex"), "pdflatex is not installed")


def records(text):
    return list(csv.DictReader(io.StringIO(text)))


def data_of(figure):
    return records(figure.with_name(f"{figure.name}.csv").read_text())


def figure_float(file, caption, kind="figure"):
    return rf"\begin{{{kind}}}\includegraphics{{{file.name}}}\caption{{{paragraph(caption)}}}\end{{{kind}}}"


def assert_embeds_its_fonts(file):
    content = file.read_bytes()
    assert content.count(b"/FontFile2") == content.count(b"/Type /FontDescriptor") > 0
    assert b"/Type3" not in content


# The table


def test_the_table_has_the_arms_and_metrics_asked_for_with_the_tests_of_the_whole_study(
    nine, report, command, tmp_path
):
    (tmp_path / "names.yaml").write_text(NAMES)
    words = [
        "table",
        nine.path,
        "--arms",
        "outcome_only,baseline",
        "start policy",
        "--metrics",
        "turns",
        "em",
    ]
    words += ["--names", tmp_path / "names.yaml"]
    lines = records(command(*words, "--format", "csv"))
    assert [line["arm"] for line in lines] == ["Outcome only", "All five", "SFT"]
    assert list(lines[0])[2:7] == ["turns_mean", "turns_sd", "Exact match_mean", "Exact match_sd", "delta"]
    arm = arm_of(report[0].summary, "outcome_only")
    assert float(lines[0]["Exact match_mean"]) == arm["metrics"]["em"]["mean"]
    assert (
        float(lines[0]["p_holm"]) == arm["vs_baseline"]["p_holm"] == pytest.approx(8 * float(lines[0]["p"]))
    )
    assert [float(lines[0][end]) for end in ("ci_low", "ci_high")] == arm["vs_baseline"]["ci"]

    text = command(*words, "--format", "latex", "--caption", "100% ours.", "--label", "tab:ours")
    assert r"\caption{100\% ours. turns and Exact match (higher is better) at step 100" in text
    assert r"\label{tab:ours}" in text
    assert "minus All five" in text
    assert "corrected for the 8 comparisons" in text
    assert "and 4 more" in text.partition("Not shown: uniform")[2]


def test_a_lost_run_shows_in_the_table_and_warnings_stay_out_of_it(nine, capsys):
    assert main(["table", str(nine.path), "--metrics", "turns"]) == 0
    printed = capsys.readouterr()
    assert re.search(r"no_outcome† \(1 run diverged\) +\| +2 \|", printed.out)
    assert "Δ" not in printed.out
    assert "(lost_runs)" in printed.err
    assert "rank on another with --metric turns" in printed.err


def test_health_flags_are_a_mark_in_the_table_and_a_sentence_below_it(build, command):
    cut_off = log([0.1, 0.2] * 5, completions__clipped_ratio=[1.0] * 10)
    path = build.arm("a", [0.1, 0.2], training=cut_off).arm("b", [0.3, 0.4]).study.path
    text = command("table", path)
    assert re.search(r"\| a† +\|.*\n\| b +\|", text)
    assert "† Training showed mostly cut-off completions in 2 runs of a." in text
    assert "completions in every run." in command("table", path, "--arms", "a")
    assert "†" not in command("table", path, "--arms", "b")
    assert r"a$^\dagger$ &" in command("table", path, "--format", "latex")
    assert records(command("table", path, "--format", "csv"))[0]["notes"] == "truncated in 2 runs"


def test_arms_that_cannot_be_compared_get_no_difference(build, command, tmp_path):
    for arm, function in (("a", "one.py:em"), ("b", "other.py:em")):
        build.arm(arm, [0.5, 0.6], config={"task": {"components": {"em": {"function": function}}}})
    line = records(command("table", build.study.path, "--format", "csv"))[1]
    assert (line["delta"], line["verdict"], line["no_verdict"]) == ("", "", "different scoring")
    assert "b: not comparable" in command(
        "plot", build.study.path, "differences", "--out", tmp_path / "d.pdf"
    )
    assert not data_of(tmp_path / "d.pdf")[1].get("delta")


def test_a_difference_stays_beside_its_score_and_its_verdict(build, command):
    build.arm("length penalty, but only when correct", [0.1, 0.9]).arm("Regularization", [0.2, 0.5, 0.9])
    text = command("table", build.study.path, "--format", "latex", "--metrics", "turns", "em")
    assert re.search(r"^Arm & .*em & .*Delta.* & Verdict", text, re.MULTILINE)
    assert "\nRegularization & " in text, "a word is not cut to save room"


@pytest.mark.parametrize(
    ("scale", "row"),
    [(1e-8, "4.50e−8 ± 7.07e−9"), (1e29, "4.50e29 ± 7.07e28"), (1e5, "450000 ± 70711")],
)
def test_tiny_and_huge_values_get_exponents(build, command, pdflatex, tmp_path, scale, row):
    path = build.arm("a", [4 * scale, 5 * scale]).arm("b", [7 * scale, 9 * scale]).study.path
    assert row in command("table", path)
    assert typeset(tmp_path, command("table", path, "--format", "latex")) == []


def test_common_signs_are_set_and_other_characters_are_warned_of(build, capsys, pdflatex, tmp_path):
    signs = "".join(_SYMBOLS)
    path = build.arm("a", [0.1, 0.2]).arm(f"中{signs[-40:]}", [0.3, 0.4]).study.path
    assert main(["table", str(path), "--format", "latex", "--caption", f"Acc ↑ {' '.join(signs)} ours"]) == 0
    printed = capsys.readouterr()
    assert r"\caption{Acc $\uparrow$ " in printed.out
    assert " ours. em (higher" in printed.out
    assert set(re.findall(r"U\+(\w+)", printed.out)) == {"4E2D"}
    assert "pdflatex lacks 中," in printed.err
    assert typeset(tmp_path, printed.out) == []


def test_a_caption_begins_no_list(build, command):
    path = build.arm("a", [0.1, 0.2]).study.path
    for caption in ("1. one", "    2) two"):
        page = MarkdownIt("commonmark").render(command("table", path, "--caption", caption))
        assert f"<p>{caption.strip()}. em" in page
    assert "draw `scores` instead" in command("plot", path, "differences", "--out", path / "d.pdf", status=2)


def test_one_block_is_shown_and_a_smoke_test_says_so(build, command):
    build.arm("a", [0.1, 0.2], block="model=s").arm("a", [0.7, 0.8], block="model=l")
    build.study.plan.quick_test = True
    build.study.save()
    assert "--block: model=s model=l" in command("table", build.study.path, status=2)
    text = command("table", build.study.path, "--block", "model=l", "--format", "latex")
    assert "0.750" in text
    assert r"\caption{Smoke test. model=l. em" in text
    assert r"\label{tab:demo-model-l}" in text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("table --arms unifrom", "did you mean uniform?"),
        ("table --metrics turn", "did you mean turns?"),
        ("table --format latex --label a}b", "use only letters"),
        ("table --label tab:a", "add --format latex"),
        ("table --width 1", "inches from 2.5"),
        ("table --block x", "has no blocks"),
        ("plot curve --out a.pdf", "did you mean curves?"),
        ("plot curves --out a.jpg", "ends in .pdf"),
        ("plot curves --x token --out a.pdf", "did you mean tokens?"),
        ("plot scores --x steps --out a.pdf", "--x is for curves"),
        ("plot curves --out a.pdf", "eval.every=N"),
        ("plot rewards --out a.pdf", "no training logs"),
        ("plot tradeoff --out a.pdf", "name it with --x, such as turns"),
    ],
)
def test_a_mistake_is_named_with_its_fix(build, command, words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    build.arm("baseline", [0.5, 0.6]).arm("uniform", [0.6, 0.7])
    name, *rest = words.split()
    assert message in command(name, build.study.path, *rest, status=2)
    assert not list(tmp_path.glob("a.*"))


# Display names


def test_display_names_change_no_id_and_are_kept_in_the_plan(tmp_path):
    project = Project(tmp_path)
    sweep = "arms: {plain: {reward.weights.brevity: 0}, short: {reward.weights.brevity: 1}}\n"

    def planned(text):
        project.write("sweeps/lengths.yaml", text)
        plan = project.plan("sweep=lengths", "task=toy", "model=toy").plan
        return plan.display_names, [run.model_dump() for run in plan.runs], [arm.setup for arm in plan.arms]

    bare, named = planned(sweep), planned(sweep + "display_names: {arms: {plain: no, short: 0.10}}")
    assert (bare[0], named[0].arms) == (None, {"plain": "no", "short": "0.10"})
    assert named[1:] == bare[1:]


def test_the_sweep_file_as_it_is_now_wins_over_the_names_of_the_launch(build, capsys, command, tmp_path):
    study = build.arm("a,model=s", [0.5, 0.6], config={"sweep": "mine"}).arm("b", [0.6, 0.7]).study
    study.plan.project, study.plan.display_names = str(tmp_path), DisplayNames(arms={"a": "Old"})
    study.save()

    def names(path=study.path):
        return [line["arm"] for line in records(command("table", path, "--format", "csv"))]

    assert names() == names(export(study, tmp_path / "copy").path) == ["Old, model=s", "b"]
    (tmp_path / "sweeps").mkdir()
    sweep = tmp_path / "sweeps/mine.yaml"
    sweep.write_text(
        "seeds: [1]\nprobe: no\narms: {b: }\ndisplay_names: {arms: {a: New, model=s: small, bb: Typo}}"
    )
    assert names() == ["New, small", "b"]
    assert main(["table", str(study.path)]) == 0
    assert "display_names.arms has bb, which is not in this study; did you mean b?" in capsys.readouterr().err
    sweep.write_text("display_names: {arms: {'a,model=s': b}}")
    assert "both called b" in command("table", study.path, status=2)
    sweep.write_text("display_names: {arm: {a: A}}")
    assert "mine.yaml: unknown key display_names.arm; did you mean arms?" in command(
        "table", study.path, status=2
    )


def test_a_metric_of_one_benchmark_is_named_from_its_parts(tmp_path, command):
    study = Builder(tmp_path, datasets=("nq", "popqa")).arm("a", [0.5, 0.6]).study
    study.plan.display_names = DisplayNames(metrics={"em": "EM"}, benchmarks={"nq": "NQ"})
    study.save()
    header = command("table", study.path, "--metrics", "nq_em,popqa_em,em,nq_turns").splitlines()[0]
    assert re.split(r" *\| *", header)[2:-1] == ["NQ EM", "popqa EM", "Mean EM", "NQ turns"]


# Figures


def test_curves_are_means_of_the_counted_runs_over_steps_tokens_or_time(nine, report, command, tmp_path):
    figure = tmp_path / "curves.svg"
    ends = {}
    for unit in ("tokens", "gpu_hours", "hours"):
        caption = command("plot", nine.path, "curves", "--x", unit, "--arms", "no_outcome", "--out", figure)
        points = data_of(figure)
        assert [(point["step"], point["n"]) for point in points] == [(f"{25 * n}", "2") for n in range(5)]
        ends[unit] = [float(points[place][unit]) for place in (0, 2, 4)]
    # The arm logs 5,500 tokens and 18 seconds a step, on 2 GPUs.
    assert ends == {"tokens": [0, 275_000, 550_000], "gpu_hours": [0, 0.5, 1], "hours": [0, 0.25, 0.5]}
    scores = list(arm_of(report[0].summary, "no_outcome")["metrics"]["em"]["values"].values())
    assert [float(points[-1][key]) for key in ("mean", "sd")] == pytest.approx([fmean(scores), stdev(scores)])
    assert "1 run diverged" in caption
    assert not ElementTree.parse(figure).findall(".//{*}text"), "the letters are outlines, and need no font"


def test_a_curve_is_not_drawn_over_what_was_not_recorded(build, command, tmp_path):
    training = [{"step": step, "step_time": 36.0} for step in (10, 20)]  # each is the mean of ten steps
    build.run("a", 42, {5: 0.4, 20: 0.5}, training=training)
    words = ["plot", build.study.path, "curves", "--out", tmp_path / "c.pdf", "--x"]
    assert "has no num_tokens at step 20" in command(*words, "tokens", status=2)
    assert "no GPU is recorded for a/seed42; use --x hours" in command(*words, "gpu_hours", status=2)
    command(*words, "hours")
    assert [float(point["hours"]) for point in data_of(tmp_path / "c.pdf")] == pytest.approx([0.05, 0.2])


def test_a_forks_curve_begins_with_its_parents(build, command, tmp_path):
    parent = build.run("a", 42, {10: 0.1, 20: 0.2, 30: 0.3})
    build.run("b", 42, {30: 0.9}, fork=Lineage(arm="a", run=parent.id, step=20))
    command("plot", build.study.path, "curves", "--arms", "b", "--out", tmp_path / "c.pdf")
    assert [float(point["mean"]) for point in data_of(tmp_path / "c.pdf")] == [0.1, 0.2, 0.9]


def test_a_figure_has_the_width_asked_for_and_the_same_bytes_each_time(build, command, tmp_path):
    study = build.arm("a", [0.5, 0.6]).arm("b", [0.6, 0.8]).study
    (tmp_path / "f.csv").write_text("mine")
    command("plot", study.path, "differences", "--out", tmp_path / "f.png", "--width", 4)
    with Image.open(tmp_path / "f.png") as image:
        assert image.width == 4 * round(image.info["dpi"][0]) == 1600
    for name in ("f.pdf", "new/g.pdf"):
        command("plot", study.path, "differences", "--out", tmp_path / name)
    assert (tmp_path / "f.pdf").read_bytes() == (tmp_path / "new/g.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 218\.16 ", (tmp_path / "f.pdf").read_bytes())
    assert float(data_of(tmp_path / "f.pdf")[1]["delta"]) == pytest.approx(0.15)
    assert (tmp_path / "f.csv").read_text() == "mine"


def test_a_figure_says_what_it_had_to_cut(build, capsys, tmp_path):
    build.arm("base", [0.50, 0.501, 0.502]).arm("steady", [0.52, 0.521, 0.522])
    words = ["plot", str(build.study.path), "differences", "--out", str(tmp_path / "f.pdf")]
    assert main(words) == 0
    assert not re.search("arrow|cut short", "".join(capsys.readouterr()))
    build.arm("reward_weights_brevity=0.5,train_learning_rate=0.0001", [0.1, 0.9])
    assert main(words) == 0
    printed = capsys.readouterr()
    assert "An arrow marks an interval that goes on" in printed.out
    assert "Long names are cut short" in printed.err
    assert float(data_of(tmp_path / "f.pdf")[2]["ci_high"]) > 5


def test_arms_differ_without_their_colours():
    styles = [numbered_style(number) for number in range(MOST_STYLES)]
    looks = {(s["marker"], s.get("markerfacecolor") == "white", s.get("fillstyle")) for s in styles}
    assert len(looks) == MOST_STYLES  # as points too, without lines


# The methods paragraph


def test_the_methods_paragraph_gives_the_facts(report):
    text = (report[1] / "ablation_methods.md").read_text()
    for fact in (
        "9 arms. The start policy was Qwen2.5-0.5B, after 200 steps of supervised training",
        "LoRA of rank 16",
        "GRPO for 100 steps, with 8 prompts a step, 4 completions a prompt, and a learning rate of 1e-6",
        "We used TRL's loss type dapo, with a KL weight of 0.04. Completions were sampled at temperature 1.",
        "3 seeds (42, 43 and 44). No sequential stopping rule",
        "Of 27 runs, 1 diverged",
        "em on test (120 questions) at step 100. Decoding was greedy",
        "Welch's two-sided t-test over seeds, extended to allow for the noise of the questions",
        "the smaller gave the degrees of freedom",
        "Holm's correction for 8 comparisons",
        "PyTorch 2.9.1 and TRL 1.2.0, in bf16",
        "54.0 GPU-hours on NVIDIA H100",
    ):
        assert fact in text
    assert "someone" not in text
    assert "54.0 GPU-hours" in (report[1] / "report.html").read_text()
    assert "GPU-hours" not in json.dumps(report[0].summary)


def test_the_methods_paragraph_follows_the_study(build):
    for arm, rate, first in (("a", 1e-6, 0.5), ("b", 3e-6, 0.9)):
        config = CONFIG | {"train": CONFIG["train"] | {"learning_rate": rate}}
        build.arm(
            arm, [first, first + 0.001, first + 0.002], config=config, training=log([0], step_time=[60])
        )
    (text,) = build.report(select="best", margin=0.02).methods.values()
    for fact in (
        "learning rate of 1e-6 or 3e-6",
        "over seeds. The level was 0.05; one comparison needs no correction",
        "picked on the data that scores them",
        "within ±2 pp. This margin was chosen after training",
        "took 6.0 minutes in total",
    ):
        assert fact in text

    build.study.plan.margin, build.study.plan.seeds = 0.02, [42, 43, 44, 45, 46]
    for arm in "ab":
        for seed in (45, 46):
            build.run(arm, seed, {100: None}, state="pending")
    (text,) = build.report().methods.values()
    assert "after 3 and 5 seeds" in text
    assert "The arms had 3 seeds" in text
    assert "the levels 0.0005 and 0.002" in text
    assert "Holm" not in text


def test_the_defaults_that_the_paragraph_names_are_trls():
    from trl import GRPOConfig

    assert {key: GRPOConfig.__dataclass_fields__[key].default for key in TRL_DEFAULTS} == TRL_DEFAULTS


def test_names_that_were_added_after_training_reach_the_paragraph_and_an_export(build, command, tmp_path):
    task = {"hold_out": 0.2, "max_completion_length": 8}
    for arm, weights in (("baseline", {"em": 1, "short": 0.5}), ("outcome_only", {"em": 1, "short": 0})):
        config = CONFIG | {"sweep": "mine", "task": task, "reward": {"weights": weights}}
        build.arm(arm, [0.1, 0.2], config=config, start=0.9)
    build.study.plan.project = str(tmp_path / "project")
    build.study.save()
    sweep = tmp_path / "project/sweeps/mine.yaml"
    sweep.parent.mkdir(parents=True)
    sweep.write_text(NAMES)
    command("export", build.study.path, "--out", tmp_path / "copy", "--no_plots")
    command("report", build.study.path, "--no_plots")
    for folder in (build.study.path, tmp_path / "copy"):
        text = (folder / "ablation_methods.md").read_text()
        assert (
            "follows. All five: 1 for Exact match and 0.5 for short; Outcome only: 1 for Exact match." in text
        )
        assert "with up to 8 tokens" in text
        assert "These questions are about 20% of the data" in text
        assert "compared with All five" in text
    printed = command("table", tmp_path / "copy", "--format", "latex")
    assert "SFT is the model before reinforcement learning" in printed
    assert "% Warning: Every arm ends below the start policy" in printed

    sweep.write_text("display_names: [")
    assert "outcome_only" in command("report", build.study.path, "--no_plots")


def test_the_paragraph_names_wrong_demonstrations_and_takes_short_names(build, command, tmp_path):
    config = CONFIG | {"warm_start": {"steps": 700, "max_epochs": 40, "mistakes": 0.35}}
    config |= {"task": {"hold_out": 0.2, "eval_data": "test.csv"}}
    for weight in (0, 1, 2):
        build.arm(f"reward.weights.short={weight},model=m", [0.1, 0.2 + weight / 10], config=config)
    names = tmp_path / "names.yaml"
    names.write_text("display_names: {arms: {short=0: Plain, 'short=1,model=m': Brief}}")
    command("report", build.study.path, "--no_plots", "--names", names)
    text = (build.study.path / "ablation_methods.md").read_text()
    assert "after up to 700 steps of supervised training. About 35% of its demonstrations were wrong" in text
    assert "compared with Plain, model=m by" in text
    assert "held out" not in text
    table = command("table", build.study.path, "--names", names, "--format", "latex")
    assert "Brief" in table
    assert "not in this study" not in table


def test_the_methods_paragraph_of_an_import_makes_nothing_up(imported, source, tmp_path):
    imported(source({"results.csv": "arm,seed,step,em\na,1,10,0.5\nb,1,10,0.6\n"}))
    text = (tmp_path / "study/ablation_methods.md").read_text()
    assert "imported. Each arm had 1 seed (1). We measured the metric em" in text
    assert "No difference was tested (one seed)" in text
    assert not re.search("GRPO|greedy|stopping|Welch|hours", text)


# In a paper


def test_the_nine_arm_study_fits_a_two_column_paper(nine, report, command, pdflatex, tmp_path):
    tables = [[], ["--metrics", "em,turns,completion_tokens"], ["--by", "difficulty"], ["--width", "page"]]
    body = [command("table", nine.path, "--format", "latex", *words) for words in tables]
    assert body[0].count(r"\begin{tabular}") == body[0].count(r"\begin{table}") == 1
    assert r"\begin{table*}" in body[3]
    for kind in (*KINDS, "task_budget"):
        file = tmp_path / f"{kind}.pdf"
        body.append(figure_float(file, command("plot", nine.path, kind, "--out", file)))
        assert_embeds_its_fonts(file)
        assert {line.get("arm") or line["line"] for line in data_of(file)} >= set(ARMS)
    own = "".join((report[1] / f"ablation_{name}.tex").read_text() for name in ("methods", "table"))
    # With the columns of ACL's style, which are the narrowest, and its larger letters.
    narrow = r"\usepackage{booktabs,graphicx}\textwidth=16cm\columnsep=0.6cm"
    assert typeset(tmp_path, "".join(body) + r"\clearpage" + own, "twocolumn,11pt", narrow) == []
    assert typeset(tmp_path, own, "onecolumn", r"\usepackage{booktabs}") == []


@pytest.mark.slow
def test_the_imported_m5_fits_a_two_column_paper(command, shared_data, pdflatex, tmp_path):
    command("import", shared_data / "results/m5_csv", "--out", tmp_path / "m5")
    study = Study.open(tmp_path / "m5")
    publish(study, figures=False, out=tmp_path)
    every = ["--metrics", *(f"{name}_em" for name in (*study.plan.blocks[0].datasets, "avg"))]
    body = [r"\input{ablation_methods}\input{ablation_table}\clearpage"]
    for words in ([], every, [*every, "--width", "page"]):
        body.append(command("table", study.path, "--format", "latex", *words))
    for kind in KINDS[:5]:  # it has no training logs
        file, other = tmp_path / f"{kind}.pdf", ["--x", "f1"] if kind == "tradeoff" else []
        body.append(figure_float(file, command("plot", study.path, kind, "--out", file, *other)))
        assert_embeds_its_fonts(file)
    assert typeset(tmp_path, "".join(body)) == []


def test_long_names_and_many_arms_fit_too(build, command, pdflatex, tmp_path):
    names = [f"reward_weights_brevity=0.{number},train_learning_rate=0.0001" for number in range(30)]
    for number, name in enumerate(["W" * 40, "奖励" * 8, *names]):
        build.arm(name, [1000.5 + number, 1200.25], start=3.0)
    publish(build.study, figures=False, out=tmp_path)
    table = command("table", build.study.path, "--format", "latex", "--metrics", "em", "turns")
    assert table.count("brevity") >= 30
    assert typeset(tmp_path, table + r"\clearpage\input{ablation_methods}\input{ablation_table}") == []
    assert "give --arms" in command("plot", build.study.path, "scores", "--out", tmp_path / "f.pdf", status=2)


def test_names_and_columns_stay_text(build, capsys, pdflatex, tmp_path):
    column = HOSTILE[1]
    for number, name in enumerate(HOSTILE):
        for seed in (42, 43):
            run = build.run(name, seed, {100: None}, start=0.2, config={"model": {"name": HOSTILE[2]}})
            metrics = {"em": answers(0.5, seed + 2 * number, 60), "turns": [2.0] * 60}
            evaluate(build.study, run, run.cells[0], metrics, [{column: value} for value in HOSTILE * 20])
    build.study.plan.name = HOSTILE[1]
    build.study.plan.display_names = DisplayNames(metrics={"em": HOSTILE[0], HOSTILE[2]: "unused"})
    build.study.save()

    def printed(name, *words, status=0):
        assert main([name, str(build.study.path), *map(str, words)]) == status
        output = capsys.readouterr()
        assert "\x1b" not in output.out + output.err
        return output

    publish(build.study, figures=False, out=tmp_path)
    split = ["--by", column, "--format"]
    text = printed("table", *split, "markdown", "--caption", HOSTILE[0]).out
    text += (tmp_path / "ablation_methods.md").read_text()
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = [child for token in parser.parse(text) for child in token.children or []]
    assert {token.type for token in tokens} <= {"text", "strong_open", "strong_close", "softbreak"}
    assert {*HOSTILE[:2], f"{column}: {HOSTILE[0]} (20 questions)"} <= {token.content for token in tokens}
    assert "<b>" not in (tmp_path / "report.html").read_text()

    cells = [cell for line in csv.reader(io.StringIO(printed("table", *split, "csv").out)) for cell in line]
    assert f"'{HOSTILE[0]}" in cells
    assert not any(cell.startswith("=") for cell in cells)

    drawn = printed("plot", "differences", "--out", tmp_path / "f.pdf")
    assert "The font lacks 奖" in drawn.err
    printed("plot", "tradeoff", "--x", "turns", "--out", tmp_path / "f.svg")
    assert not ElementTree.parse(tmp_path / "f.svg").findall(".//{*}b")
    for words in (["--arms", "nobody"], ["--by", "nothing"], ["--baseline", "nobody"]):
        printed("table", *words, status=2)
    body = printed("table", *split, "latex", "--caption", HOSTILE[1]).out + r"\input{ablation_methods}"
    assert typeset(tmp_path, body + figure_float(tmp_path / "f.pdf", drawn.out)) == []
