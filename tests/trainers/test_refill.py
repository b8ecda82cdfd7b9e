"""`train.refill_groups`: DAPO trains only on groups with 0 < correct answers < G."""

import csv
import io
import random
from itertools import groupby

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.planning.amend import plan_fork
from ablate.planning.planner import save
from ablate.report.build import Report
from ablate.report.render.spreadsheet import table_csv
from ablate.report.selection import View
from ablate.rewards.refill import further_rows
from ablate.spec.errors import UserError
from ablate.spec.ids import derive_seed
from ablate.trainers.trl.grpo import EpisodeTrainer
from tests.jobs import execute
from tests.project import TOY, metrics
from tests.trainers.short_runs import EVERY_STAGE, assert_resumes_exactly, noisy_rewards

# Only the rows with an odd answer can be solved, and those by half of a group.
SOLVED = """
def solved(completions, answer, **kwargs):
    return [float(truth % 2 and place % 2) for place, truth in enumerate(answer)]
"""
KEPT = (*TOY, "train.keep_trajectories=true", "train.prompts_per_step=3", "reward.weights.solved=0")


def groups(folder, step):
    return [list(group) for _, group in groupby(folder.trajectories.read(step), lambda e: e["group"])]


def test_only_groups_with_right_and_wrong_answers_are_trained_on_and_the_rest_is_counted(
    project, monkeypatch
):
    project.add_rewards(SOLVED)
    played, play_batch = [], EpisodeTrainer.play_batch

    def recording(trainer):
        episodes = play_batch(trainer)
        played.append((bool(trainer._config.train.refill_groups), trainer.state.global_step + 1, episodes))
        return episodes

    monkeypatch.setattr(EpisodeTrainer, "play_batch", recording)
    study = save(project.planned(*KEPT, "train.refill_groups=false,{by:solved}", "eval.limit=2"))
    plain, refilled = execute(study, EVERY_STAGE)
    for step, record in enumerate(metrics(refilled), start=1):
        (usual,), batches = (
            [e for on, at, e in played if (on, at) == (kind, step)] for kind in (False, True)
        )
        rows = [episode.row for batch in batches for episode in batch[::4]]
        assert rows[:3] == [episode.row for episode in usual[::4]]
        mixed = [row["id"] for row in rows if row["answer"] % 2]
        assert [group[0]["id"] for group in groups(refilled, step)] == mixed[:3]
        assert all(0 < sum(e["components"]["solved"] for e in group) < 4 for group in groups(refilled, step))
        assert sum(row["answer"] % 2 for row in rows[:-3]) < 3  # the last batch was needed
        assert (record["refill/rollouts"], record["refill/unfilled"]) == (4 * len(rows), 0)
        assert record["rewards/solved/mean"] == metrics(plain)[step - 1]["rewards/solved/mean"]
    total = sum(len(episodes) for on, _, episodes in played if on)
    report = Report.of(study, View())
    assert [arm["rollouts"] for arm in report.summary["arms"]] == [48, total] != [48, 48]
    assert any(f"{total} ({total / 48:.2f}×)" in finding for finding in report.summary["findings"])
    assert [line["rollouts"] for line in csv.DictReader(io.StringIO(table_csv(report)))][-2:] == [
        "48.0",
        f"{total}.0",
    ]


def test_a_step_that_cannot_be_filled_stops_at_max_batches_and_trains_on_its_first(project):
    project.write("rewards.py", "def solved(completions, **kwargs): return [1.0] * len(completions)")
    words = (*TOY, "train.keep_trajectories=true", "train.max_steps=1")
    (plain,) = execute(project.plan(*words))
    (folder,) = execute(project.plan(*words, "train.refill_groups.max_batches=3"))
    (record,) = metrics(folder)
    assert (record["refill/rollouts"], record["refill/unfilled"], record["frac_reward_zero_std"]) == (
        24,
        1,
        1,
    )
    assert groups(folder, 1) == groups(plain, 1)


def test_a_fork_counts_its_parents_rollouts_and_a_batch_is_counted_once(project):
    project.add_rewards(SOLVED.replace("float(truth % 2 and place % 2)", "truth % 2 or None"))
    words = (*TOY, "train.trl.num_iterations=2", "eval.limit=4", "eval.metric=solved")
    study = save(project.planned(*words))
    execute(study, EVERY_STAGE)
    changes = ["train.refill_groups={by:solved,max_batches:2}", "train.prompts_per_step=1"]
    study = save(plan_fork(study, study.plan.runs, 2, changes, "late", dry_run=False))
    _, fork = execute(study, EVERY_STAGE)
    assert [record.get("refill/rollouts") for record in metrics(fork)] == [None, None, 8, 0]
    summary = Report.of(study, View()).summary
    assert [arm["rollouts"] for arm in summary["arms"]] == [16, 8 + 8]
    assert "partial_metric" in {notice["code"] for notice in summary["warnings"]}


def test_a_resumed_run_equals_an_unbroken_one(project, monkeypatch):
    noisy_rewards(project)
    project.write("rewards.py", (project.path / "rewards.py").read_text() + SOLVED)
    words = (*KEPT, "train.max_steps=2", "train.save_steps=1", "train.refill_groups.by=solved")
    study = assert_resumes_exactly(project, monkeypatch, *words)
    assert metrics(study.run_folder(study.plan.runs[0]))[1]["refill/rollouts"] > 12


def test_an_edit_of_the_score_that_chooses_trains_again_at_weight_0(project):
    project.add_rewards(SOLVED)
    words = (*KEPT, "train.max_steps=1", "train.refill_groups.by=solved")
    study = save(project.planned(*words))
    execute(study)
    project.add_rewards(SOLVED.replace("truth % 2", "truth % 3"))
    assert project.plan(*words).plan.runs[0].id != study.plan.runs[0].id


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.refill_groups.by=corect", "did you mean correct?"),
        ("train.refill_groups.batches=3", "did you mean max_batches?"),
        ("train.refill_groups=true train.command=sleep", "samples by itself"),
    ],
)
def test_a_mistake_is_named_at_planning(project, override, message):
    with pytest.raises(UserError) as refusal:
        project.plan(*TOY, *override.split())
    assert message in str(refusal.value)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.integers(1, 4), st.integers(0, 99))
def test_further_rows_are_as_hard_as_the_first_and_repeat_only_once_all_are_used(difficulty, size, seed):
    first = list(range(min(size, len(difficulty))))
    levels = [difficulty[number] for number in first]
    fitting = {number for number, level in enumerate(difficulty) if min(levels) <= level <= max(levels)}
    drawn = [n for draw in (1, 2, 3) for n in further_rows(first, len(difficulty), difficulty, seed, 0, draw)]
    assert len(drawn) == 3 * len(first) and set(drawn) <= fitting
    assert len({*first, *drawn}) == min(len(fitting), 4 * len(first))


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.integers(1, 60), st.lists(st.integers(0, 59), min_size=1, max_size=4), st.integers(1, 9))
def test_further_rows_are_those_of_a_whole_shuffle(rows, first, draw):
    first = [number % rows for number in first]
    shuffled = random.Random(derive_seed("refill", 7, 3)).sample(range(rows), rows)
    queue = sorted(shuffled, key=first.__contains__) * 40
    assert further_rows(first, rows, None, 7, 3, draw) == queue[(draw - 1) * len(first) :][: len(first)]
