"""`ablate table --by COLUMN`."""

import csv
import io
import math
import random
from statistics import fmean, variance

import pytest
from scipy import stats

from ablate.report.groups import split_by
from ablate.stats.sequential import LEVELS
from tests.report.paper_studies import evaluate
from tests.report.studies import Builder, answers

LEVEL = ["hard"] * 30 + ["easy"] * 40 + ["medium"] * 5 + [None] * 3


def add(build, arm, by_seed, values=LEVEL):
    """An arm with these scores for each question. With `values=None`, its traces have no columns."""
    for seed, scores in enumerate(by_seed, 42):
        run = build.run(arm, seed, {100: None})
        for cell in run.cells:
            own = scores[cell.dataset] if isinstance(scores, dict) else scores
            columns = values and [{"level": value, "row": row} for row, value in enumerate(values)]
            evaluate(build.study, run, cell, {"em": own}, columns)


def seeds(on_hard, first):
    return [answers(on_hard, seed, 30) + answers(0.6, -seed, 48) for seed in range(first, first + 3)]


def split(command, build, *words):
    lines = csv.DictReader(
        io.StringIO(command("table", build.study.path, "--by", "level", "--format", "csv", *words))
    )
    return {(line["group"], line["arm"]): line for line in lines}


def half_width(ours, theirs, level):
    """The manual's formula, for three seeds an arm."""
    means = [[fmean(scores) for scores in side] for side in (ours, theirs)]
    gaps = [
        fmean(a) - fmean(b) for a, b in zip(zip(*ours, strict=True), zip(*theirs, strict=True), strict=True)
    ]
    noises = [variance(side) for side in means]
    degrees = 2 * sum(noises) ** 2 / sum(noise**2 for noise in noises)
    of_seeds = stats.t.isf(level / 2, degrees) * math.sqrt(sum(noises) / 3)
    return math.hypot(of_seeds, stats.t.isf(level / 2, len(gaps) - 1) * math.sqrt(variance(gaps) / len(gaps)))


def test_each_group_has_its_own_interval_and_all_are_corrected_together(build, command):
    arms = {"a": seeds(0.1, 1), "b": seeds(0.95, 4), "c": seeds(0.1, 7)}
    for arm, scores in arms.items():
        add(build, arm, scores)
    found = split(command, build)
    assert [(group, line["questions"]) for (group, arm), line in found.items() if arm == "a"] == [
        ("easy", "40"),
        ("medium", "5"),
        ("hard", "30"),
        ("", "3"),
    ]
    ours, theirs = ([scores[:30] for scores in arms[arm]] for arm in "ba")
    delta, half = fmean(map(fmean, ours)) - fmean(map(fmean, theirs)), half_width(ours, theirs, 0.05)
    hard = found["hard", "b"]
    assert [float(hard[key]) for key in ("ci_low", "ci_high")] == pytest.approx([delta - half, delta + half])
    assert float(hard["p_holm"]) == pytest.approx(4 * float(hard["p"]))  # two arms in two groups
    assert [found[group, "b"]["verdict"] for group in ("hard", "easy")] == ["better", "inconclusive"]
    for small in (found["medium", "b"], found["", "b"]):
        assert small["delta"] and (small["ci_low"], small["p"], small["no_verdict"]) == (
            "",
            "",
            "few questions",
        )

    assert split(command, build, "--arms", "b")["hard", "b"] == hard, "leaving arms out eases no correction"
    text = command("table", build.study.path, "--by", "level")
    assert "no level (3 questions)" in text
    assert "corrected for the 4 comparisons of all arms and groups" in text


def test_a_staged_study_is_split_at_the_level_of_its_look(build, command):
    arms = {"a": seeds(0.1, 1), "b": seeds(0.95, 4)}
    for arm, scores in arms.items():
        add(build, arm, scores)
    build.study.plan.margin = 0.02
    build.study.save()
    hard = split(command, build)["hard", "b"]
    ours, theirs = ([scores[:30] for scores in arms[arm]] for arm in "ba")
    half = half_width(ours, theirs, LEVELS[3] / 2)
    assert float(hard["ci_high"]) - float(hard["delta"]) == pytest.approx(half)
    assert (hard["p"], hard["verdict"]) == ("", "better" if float(hard["delta"]) > half else "inconclusive")


def test_runs_without_the_column_take_it_from_the_others(build, command):
    add(build, "old", seeds(0.1, 1), values=None)
    assert "keep no columns of the rows" in command("table", build.study.path, "--by", "level", status=2)
    add(build, "new", seeds(0.9, 4))
    build.arm("means only", [0.4, 0.5, 0.6])
    found = split(command, build)
    assert float(found["hard", "old"]["em_mean"]) == pytest.approx(
        fmean(fmean(s[:30]) for s in seeds(0.1, 1))
    )
    assert (found["hard", "means only"]["em_mean"], found["hard", "means only"]["delta"]) == ("", "")


def test_benchmarks_are_pooled_numbers_sort_by_size_and_a_question_without_a_score_has_no_say(
    tmp_path, command
):
    build = Builder(tmp_path, datasets=("one", "two"))
    add(build, "a", [{"one": [1.0, None, 0.0], "two": [0.0, 0.0, 1.0]}], values=[10, 10, 9])
    found = split(command, build)
    assert [(group, float(line["avg_em_mean"])) for (group, _), line in found.items()] == [
        ("9", 0.5),
        ("10", 1 / 3),
    ]
    refusal = command("table", build.study.path, "--by", "level", "--metrics", "one_em", status=2)
    assert "--metric one_em" in refusal


def test_what_cannot_be_split_is_refused(build, command):
    def refusal(*words):
        return command("table", build.study.path, "--by", *words, status=2)

    add(build, "a", seeds(0.1, 1))
    assert "did you mean level?" in refusal("levle")
    assert "78 different values" in refusal("row")
    add(build, "b", seeds(0.1, 4), values=LEVEL[::-1])
    assert "has two values" in refusal("level")
    add(build, "c", [scores[:50] for scores in seeds(0.1, 7)])
    assert "needs the same questions" in refusal("level")


@pytest.mark.slow
@pytest.mark.soak
def test_few_splits_of_equal_arms_give_any_verdict(tmp_path):
    """Six groups of the smallest size that is tested, where arms differ on questions but not on average."""
    chance, values, studies, wrong = random.Random(0), [row % 6 for row in range(120)], 300, 0
    for number in range(studies):
        build = Builder(tmp_path / str(number))
        for arm in "abc":
            rates = [chance.betavariate(0.3, 0.3) for _ in values]
            add(build, arm, [[float(chance.random() < rate) for rate in rates] for _ in range(3)], values)
        (table,) = build.report().tables
        tests = [
            test for group in split_by(table, "level", [table.metric]).groups for test in group.tests.values()
        ]
        assert sum(test.ci is not None for test in tests) == 12
        wrong += any(test.verdict != "inconclusive" for test in tests)
    print(f"{wrong} of {studies} studies have a false verdict")
    assert wrong <= 0.05 * studies
