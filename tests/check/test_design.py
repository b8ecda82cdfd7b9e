"""The warnings of every launch, which need no model."""

import pytest

from ablate.planning.lint import equivalence
from ablate.planning.lint.size import smallest_gap
from ablate.rewards import weights as curriculum
from tests.project import TOY


@pytest.fixture
def found(planned):
    """Each code's findings, for a toy study of three seeds."""

    def findings(*overrides, base=(*TOY, "seeds=three")):
        by_code = {}
        for finding in planned(*base, *overrides).findings:
            by_code.setdefault(finding.code, []).append(finding)
        return by_code

    return findings


def sweep(project, **arms):
    lines = [f"  {name}: {list(overrides)}" for name, overrides in arms.items()]
    project.write("sweeps/own.yaml", "\n".join(["arms:", *lines]))
    return "sweep=own"


def weights(correct, brevity):
    return [f"reward.weights.correct={correct}", f"reward.weights.brevity={brevity}"]


def test_the_nine_arms_have_one_inert_curriculum(found):
    findings = found(base=["sweep=reward_weights"])
    assert findings.keys() == {"inert_curriculum", "smallest_gap"}
    assert [finding.arms for finding in findings["inert_curriculum"]] == [["outcome_only"]]


def test_a_sound_grid_gets_no_warning(found):
    findings = found("reward.weights.brevity=0,0.5", "train.learning_rate=1e-3,1e-4", "advantage=group,batch")
    assert findings.keys() == {"smallest_gap"}


@pytest.mark.parametrize(
    ("shared", "equivalent"),
    [
        ([], True),
        (["advantage=batch"], True),
        (["advantage=unscaled"], True),
        (["advantage=unscaled", "train.trl.beta=0.1"], False),
        (["advantage=unscaled", "train.trl.beta=0.1", "reward.normalize=true"], True),
        (["curriculum.components=[brevity]", "curriculum.steps=2", "curriculum.interpolation=linear"], True),
    ],
)
def test_proportional_weights(project, found, shared, equivalent):
    arms = sweep(project, a=weights(1, 2), b=weights(2, 4), c=weights(2, 1), d=weights(-1, -2))
    groups = [finding.arms for finding in found(arms, *shared).get("equivalent_arms", [])]
    assert groups == [["a", "b"]] * equivalent


def test_weights_must_be_proportional_at_every_step(project, found):
    held_back = ["curriculum.components=[brevity]", "curriculum.factor=0.5"]
    arms = sweep(
        project,
        plain=weights(1, 2),
        briefly=[*weights(2, 4), *held_back, "curriculum.steps=2"],
        throughout=[*weights(1, 4), *held_back, "curriculum.steps=4"],
    )
    findings = found(arms)
    assert [finding.arms for finding in findings["equivalent_arms"]] == [["plain", "throughout"]]
    assert [finding.arms for finding in findings["long_curriculum"]] == [["throughout"]]


def test_arms_with_one_config_and_arms_that_only_evaluate_otherwise(project, found):
    arms = sweep(project, a=[], b=["reward.weights.brevity=1"], c=["eval.temperature=1"])
    (finding,) = found(arms)["equivalent_arms"]
    assert (finding.arms, "share their runs" in finding.message) == (["a", "b"], True)


def test_blocks_are_never_compared(project, found):
    project.write_rows("other.jsonl", [{"question": "9+9=", "answer": 18}])
    findings = found("train.max_steps=2,4", "task.data=train.jsonl,other.jsonl", "by=[train.max_steps]")
    assert "unequal_budget" not in findings


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["curriculum.components=[brevity]", "reward.weights.brevity=0"], "have no weight (brevity)"),
        (["curriculum.components=[brevity,correct]"], "a common factor cancels out"),
        (["curriculum.components=[brevity]", "curriculum.factor=1"], "factors are all 1"),
        (["curriculum.components=[brevity,correct]", "advantage=unscaled"], None),
        (["curriculum.components=[brevity]"], None),
    ],
)
def test_an_inert_curriculum(found, overrides, cause):
    findings = found("curriculum.steps=2", *overrides).get("inert_curriculum", [])
    assert [cause in finding.message for finding in findings] == [True] * bool(cause)


def test_an_order_by_a_constant(project, found):
    project.write_rows("train.jsonl", [{"question": f"{n}=", "answer": n, "difficulty": 1} for n in range(4)])
    assert "orders nothing" in found("curriculum=easy_to_hard")["inert_curriculum"][0].message


def test_a_swept_key_that_nothing_reads(project, found):
    (finding,) = found(*weights(1, 2), "reward.default_weight=0,1")["unused_key"]
    assert finding.message.startswith("reward.default_weight is swept")

    source = """
        from ablate.tasks import Task
        class Own(Task):
            components = ("long",)
            def prompt(self, row): return row["question"] * self.config.repeats
            def demonstrations(self, rows, mistakes, rng): return [(row, ["1"]) for row in rows]
            def score(self, episode): return {"long": len(episode.text)}
    """
    project.write("own.py", source)
    project.write(
        "conf/task/own.yaml", "{_target_: own.py:Own, data: train.jsonl, eval_data: test.jsonl, repeats: 1}"
    )
    own = ("task=own", "model=toy")
    assert "never names repaets" in found("+task.repaets=1,2", base=own)["unused_key"][0].message
    assert "unused_key" not in found("task.repeats=1,2", base=own)


def test_several_changes_at_once(project, found):
    both = ["reward.weights.brevity=0", "train.learning_rate=0.1"]
    (finding,) = found(sweep(project, base=[], both=both, two=weights(3, 1)))["confounded_arms"]
    assert finding.arms == ["both"]
    assert "in reward and train.learning_rate at once" in finding.message
    assert "confounded_arms" not in found(sweep(project, base=[], both=both, one=both[:1]))


@pytest.mark.parametrize("key", ["max_steps", "prompts_per_step", "num_generations"])
def test_unequal_budgets(project, found, key):
    (by_accident,) = found(sweep(project, a=[], b=[f"train.{key}=6"]))["unequal_budget"]
    (on_purpose,) = found(f"train.{key}=2,6")["unequal_budget"]
    assert (by_accident.severity, on_purpose.severity) == ("warning", "info")
    assert f"train.{key}" in by_accident.message and "6 (b)" in by_accident.message


def test_a_leaked_row_whatever_its_spacing_id_and_columns(project, found):
    rows = [
        {"id": "new", "question": "7+7=", "answer": 14},
        {"id": "old", "question": " 2+1= ", "answer": "3"},
    ]
    project.write_rows("test.jsonl", rows)
    (finding,) = found()["train_eval_overlap"]
    assert finding.message.startswith("1 of the 2 rows of test.jsonl also occurs in train.jsonl (id old)")


def test_rows_that_share_one_prompt_are_told_apart_by_their_columns(project, found):
    project.write_rows("train.jsonl", [{"question": "Guess.", "answer": n} for n in range(6)])
    project.write_rows("test.jsonl", [{"question": "Guess.", "answer": n} for n in (7, 8)])
    assert "train_eval_overlap" not in found()
    project.write_rows("test.jsonl", [{"question": "Guess.", "answer": n} for n in (7, 5)])
    assert "(id 1)" in found()["train_eval_overlap"][0].message


@pytest.mark.parametrize(("seeds", "warned"), [("1", True), ("1,2", True), ("1,2,2", True), ("1,2,3", False)])
def test_few_seeds(found, seeds, warned):
    assert ("few_seeds" in found(f"seed={seeds}")) == warned


def test_the_smallest_gap_is_found_four_times_in_five():
    import numpy as np

    questions, gap = 1000, smallest_gap([1000], tests=1)
    chances = [(0.1 + gap) / 2, (0.1 - gap) / 2, 0.9]
    wins, losses, _ = np.random.default_rng(0).multinomial(questions, chances, 4000).T
    mean = (wins - losses) / questions
    error = np.sqrt(((wins + losses) / questions - mean**2) / (questions - 1))
    assert np.mean(mean > 1.96 * error) == pytest.approx(0.8, abs=0.03)
    assert smallest_gap([500, 500], 1) == gap < smallest_gap([900, 100], 1) < smallest_gap([900, 100], 8)


def test_a_launch_prints_them_and_the_report_keeps_the_flaws(project):
    arms = sweep(project, a=weights(1, 2), b=weights(2, 4))
    printed = project.run(*TOY, arms, "--dry_run").stdout
    assert "warning: a and b train alike" in printed
    assert "warning: 1 seed allows no interval" in printed
    assert "info: with 7 questions" in printed
    assert [notice.code for notice in project.study().plan.warnings] == ["equivalent_arms"]


def test_no_work_is_done_for_each_seed(planned, monkeypatch):
    calls = []
    monkeypatch.setattr(
        equivalence, "weights_at", lambda *args: calls.append(1) or curriculum.weights_at(*args)
    )
    counts = []
    for seeds in ("range(0,3)", "range(0,200)"):
        planned(*TOY, "reward.weights.brevity=0,1,2", f"seed={seeds}")
        counts.append(len(calls) - sum(counts))
    assert counts[0] == counts[1] > 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["search_shapes", "sibling", "explore_cost", "prompt_probe"])
def test_the_other_shipped_sweeps_are_sound(found, name):
    assert found(base=[f"sweep={name}"]).keys() <= {"smallest_gap"}


def test_a_warning_about_one_blocks_data_names_the_block(found):
    (finding,) = found("task.eval_data=train.jsonl,test.jsonl", "by=task.eval_data")["train_eval_overlap"]
    assert finding.message.startswith("in task.eval_data=train.jsonl, 8 of the 8 rows")
