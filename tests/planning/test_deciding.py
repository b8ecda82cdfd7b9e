"""Planning a study with `decide.margin` or `tune`."""

import pytest

from ablate.planning.amend import plan_evaluation
from ablate.planning.planner import save
from ablate.scheduling.needs import run_range
from ablate.scheduling.scheduler import needed_runs
from ablate.spec.errors import UserError
from tests.project import TOY

pytestmark = pytest.mark.usefixtures("preflight_in_process")

ARMS = (*TOY, "reward.weights.brevity=0,1")
RATES = ("train.learning_rate=1e-3,1e-2", "tune=[train.learning_rate]")
DEV = "eval.benchmarks.dev=dev.jsonl"
HELD_OUT = ("task.eval_data=null", "task.hold_out=0.3")


@pytest.fixture
def project(project):
    project.write_rows("dev.jsonl", [{"question": f"{a}+4=", "answer": a + 4} for a in range(3, 6)])
    return project


@pytest.mark.parametrize(
    ("words", "seeds"),
    [
        ([], list(range(42, 58))),
        (["seed=7,3", "decide.max_seeds=5"], [7, 3, 8, 9, 10]),
        (["seed=999", "decide.max_seeds=3", *RATES, DEV], [999, 1000, 1003]),
    ],
)
def test_the_seeds_go_on_from_those_that_are_given(project, words, seeds):
    assert project.plan(*ARMS, "decide.margin=0.03", *words).plan.seeds == seeds


def test_a_staged_study_shares_its_runs_with_any_other_and_begins_with_three_seeds(project):
    plain = project.plan(*ARMS, "seed=42,43,44")
    staged = project.plan(*ARMS, "decide.margin=0.03")
    assert [(run.id, run.cells) for run in needed_runs(staged)] == [(r.id, r.cells) for r in plain.plan.runs]
    assert run_range(project.plan(*ARMS, "decide.margin=0.03", quick_test=True).plan) == (6, 6)


def test_a_dry_run_gives_the_fewest_and_the_most_runs(project):
    shown = project.run("-m", *ARMS, "decide.margin=0.03", "decide.max_seeds=12", "--dry_run").stdout
    assert "2 arms × 3 to 12 seeds" in shown
    assert "6 runs at the fewest, and 24 at the most" in shown
    assert len(list(project.root.glob("study/*/seed*/config.json"))) == 6


@pytest.mark.parametrize(("margin", "said"), [(0.03, "960 questions"), (0.1, None)])
def test_too_few_questions_for_the_margin_are_named_before_any_run(project, margin, said):
    planned = project.planned("reward=baseline,uniform", "task.train_size=20", f"decide.margin={margin}")
    messages = [finding.message for finding in planned.findings if finding.code == "few_questions"]
    assert [said in message for message in messages] == ([True] if said else [])


def test_a_tuned_key_is_out_of_the_names_and_the_grid(project):
    project.write(
        "sweeps/mine.yaml",
        """
        arms: {short: {reward.weights.brevity: 1}, plain: {reward.weights.brevity: 0}}
        baseline: plain
        tune: [train.learning_rate]
        decide: {margin: 0.1, max_seeds: 5}
        """,
    )
    plan = project.plan(*TOY, "sweep=mine", RATES[0], DEV).plan
    rows = plan.candidates("")
    assert [arm.tuned for arm in rows["plain"]] == [{"train.learning_rate": v} for v in ("0.001", "0.01")]
    assert (list(rows), plan.baseline_row(plan.blocks[0]), plan.warnings) == (["short", "plain"], "plain", [])
    assert (plan.blocks[0].metric, run_range(plan)) == ("test_correct", (8 + 6, 8 + 10))


def test_tune_chooses_on_a_built_in_tasks_own_development_split(project):
    (block,) = project.plan("reward=baseline,uniform", *RATES, "task.train_size=20").plan.blocks
    assert (block.datasets, block.metric) == (["test", "dev"], "test_strict_success_rate")


def test_a_file_to_tune_on_leaves_the_held_out_share_to_rank_on(project):
    (block,) = project.plan(*ARMS, *RATES, DEV, *HELD_OUT).plan.blocks
    assert (block.datasets, block.metric) == (["test", "dev"], "test_correct")


def test_a_file_of_further_questions_in_place_of_the_held_out_share_trains_nothing(project):
    before, after = (
        project.plan(*ARMS, *HELD_OUT, *more).plan for more in ([], ["eval.benchmarks.test=dev.jsonl"])
    )
    assert [run.id for run in after.runs] == [run.id for run in before.runs]
    assert after.arms[0].setup.eval_rows == {"test": 3}


@pytest.mark.parametrize("own", [(), HELD_OUT], ids=["a_file", "held_out"])
def test_the_studys_command_still_gives_its_table_after_further_evaluations(project, own, monkeypatch):
    monkeypatch.chdir(project.path)
    study = save(project.planned(*ARMS, *own))
    study.plan.command = ["ablate", *ARMS, *own, "eval.limit=3"]
    words = ["eval.benchmarks.more=dev.jsonl", "eval.limit=2", "launcher.slots=1"]
    amended = plan_evaluation(study, words, dry_run=True).study.plan
    again = project.plan(*amended.command[1:]).plan
    assert [run.cells for run in again.runs] == [run.cells for run in amended.runs]
    assert (again.blocks[0].metric, "launcher.slots=1" in amended.command) == ("avg_correct", False)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((*ARMS, "decide.margin=0"), "decide.margin=0: expected greater than 0"),
        ((*ARMS, "decide.margin=0.03,0.05"), "cannot be swept"),
        ((*ARMS, "decide.margin=0.03", "decide.max_seeds=10"), "one of 3, 5, 8, 12, 16, 24, 32"),
        ((*ARMS, "decide.max_seeds=8"), "no effect without a margin"),
        ((*ARMS, "decide.margin=0.03", "decide.max_seeds=3", "seed=1,2,3,4"), "4 seeds are given"),
        ((*TOY, "decide.margin=0.03"), "needs two arms"),
        (("reward=baseline,uniform", "task.train_size=20", "decide.margin=3"), "give 0.03"),
        ((*ARMS, *RATES), "needs a development benchmark"),
        ((*ARMS, *RATES, DEV, "eval.metric=dev_correct"), "the benchmark that is used for tuning"),
        ((*ARMS, *RATES, DEV, "seed=1001"), "cannot also count in a verdict"),
        ((*TOY, RATES[1]), "give it several values"),
        ((*ARMS, RATES[0], "tune=learning_rate"), "did you mean train.learning_rate"),
        ((*ARMS, *RATES, "by=train.learning_rate"), "in both by and tune"),
        ((*ARMS, "decide.tuning_seeds=[1]"), "no effect without tune"),
    ],
)
def test_a_study_that_cannot_be_decided_is_refused(project, words, cause):
    with pytest.raises(UserError, match=cause):
        project.plan(*words)


def test_no_seeds_are_spent_on_arms_that_are_scored_differently(project):
    project.add_rewards("def near(completions, by=1, **kwargs):\n    return [by] * len(completions)\n")
    with pytest.raises(UserError, match="no number of seeds"):
        project.plan(*TOY, "task.components.near.args.by=1,2", "eval.metric=near", "decide.margin=0.03")
