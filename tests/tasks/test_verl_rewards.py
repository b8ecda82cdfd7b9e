"""Rewards with verl's signature, on rows in verl's layout."""

import runpy
import shutil

import pandas as pd
import pytest

from ablate.planning.planner import save
from ablate.report.definitions import scoring_differences
from ablate.scheduling.graph import graph_of
from ablate.spec import usercode
from ablate.spec.config import RewardConfig
from ablate.spec.errors import ComponentError, UserError
from ablate.store.root import Store
from ablate.tasks.components.cache import StoredVerdicts
from ablate.tasks.prompts import Prompts
from ablate.tasks.scorer import Scorer
from tests.jobs import execute
from tests.project import TOY, Project, weights

SOURCE = """
import numpy as np

CALLS = []

def short(solution_str):
    return len(solution_str) < 2

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0.25):
    CALLS.append(solution_str)
    acc = solution_str.strip() == ground_truth
    noise = extra_info["index"] / 100 + sum(map(ord, solution_str)) % 7 / 10
    parts = {"acc": np.bool_(acc), "short": short(solution_str)}
    return {"score": acc + bonus * parts["short"] + noise, **parts, "pred": solution_str, "reward": 3}
"""
FORMS = {
    "plain": "def compute_score(data_source, solution_str, ground_truth, extra_info=None): return _one({})",
    "async": "async def compute_score(data_source, solution_str, ground_truth, extra_info): return _one({})",
    "batched": "def judge(data_sources, solution_strs, ground_truths, extra_infos, **kwargs):\n"
    "    return np.array(list(map(_one, data_sources, solution_strs, ground_truths, extra_infos)))",
}
ONE = """
import numpy as np
def _one(source, text, truth, info):
    return len(source) + (text == truth) / 2 + info["index"] + info["num_turns"] / 8
"""


def rows(pairs):
    return [
        {
            "data_source": "sums",
            "prompt": [{"role": "user", "content": f"{a}+{b}="}],
            "reward_model": {"style": "rule", "ground_truth": str(a + b)},
            "extra_info": {"index": a},
        }
        for a, b in pairs
    ]


ROWS = [row | {"id": number} for number, row in enumerate(rows([(1, 1), (2, 2)]))]
STUDY = (*TOY, "task.prompt_field=prompt", "train.max_steps=2")


@pytest.fixture
def scorer(project):
    def make(source=SOURCE, weights=None, cache=None, **options):
        task = Prompts(Prompts.Config(target="x", rewards=str(project.write("mine.py", source)), **options))
        made = Scorer(task, cache, RewardConfig(weights=weights or {}))
        made.warnings = made.find_parts(episodes(made))
        return made

    return make


def episodes(scorer):
    return [scorer.task.replay(row, [text]) for row, text in zip(ROWS, ("2", "55"), strict=True)]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("options", [{}, {"concurrency": 2, "timeout": 60}])
def test_each_form_gets_verls_arguments(scorer, form, options):
    source = ONE + FORMS[form].format("data_source, solution_str, ground_truth, extra_info")
    made = scorer(source, components={"score": options})
    assert made.score(episodes(made)) == [{"score": value, "acc": value} for value in (5.75, 6.25)]


def test_a_dict_gives_its_numbers_as_parts_in_one_call_and_the_rest_to_the_trace(scorer):
    made = scorer(weights={"short": 1}, components={"score": {"args": {"bonus": 2}}})
    assert made.components == ["score", "acc", "short"]
    calls = usercode.load(made.task.config.rewards).CALLS
    calls.clear()
    played = episodes(made)
    assert made.score(played) == [
        {"score": pytest.approx(3.11), "acc": 1, "short": 1},
        {"score": pytest.approx(0.12), "acc": 0, "short": 0},
    ]
    assert (calls, played[1].reward_info) == (["2", "55"], {"pred": "55", "reward": 3})
    assert ROWS[0]["extra_info"] == {"index": 1}


def test_the_cache_keeps_the_parts(scorer, tmp_path):
    options = {
        "cache": StoredVerdicts(Store(tmp_path), {"score": "a"}),
        "components": {"score": {"cache": True}},
    }
    made = scorer(**options)
    first = made.score(episodes(made))
    made.added[0].function = None
    assert made.score(episodes(made)) == first


def test_if_the_trial_fails_the_weights_name_the_parts(scorer):
    made = scorer(SOURCE.replace("CALLS.append(solution_str)", "solution_str[0]"), weights={"short": 0})
    assert ([notice.code for notice in made.warnings], made.parts) == (["unknown_parts"], ["short"])
    assert [score["short"] for score in made.score(episodes(made))] == [1, 0]


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ("{'acc': 1}", "without a `score`"),
        ("{'score': float('nan'), 'acc': 1}", "return a finite number"),
        ("{'score': 1, 'acc': 1} if solution_str != '55' else {'score': 0}", "no number under acc for row 1"),
    ],
)
def test_a_result_that_cannot_be_paid_fails(scorer, result, message):
    made = scorer(f"def compute_score(solution_str): return {result}", weights={"acc": 1})
    with pytest.raises(ComponentError, match=message):
        made.score(episodes(made))


@pytest.mark.parametrize(
    ("source", "args", "message"),
    [
        ("def a(solution_str): ...\ndef b(solution_str): ...", {}, "choose one, as in task.components.score"),
        ("def compute_score(solution_str, scale): ...", {}, "set task.components.score.args.scale"),
        (SOURCE, {"bonsu": 1}, "did you mean bonus"),
    ],
)
def test_what_cannot_be_called_is_refused(scorer, source, args, message):
    with pytest.raises(UserError, match=message):
        scorer(source, components={"score": {"args": args}})


def test_beside_trls_rewards_it_counts_once_it_is_asked_for(scorer):
    source = SOURCE + "\ndef mine(completions): return [0] * len(completions)"
    assert "verl's compute_score" in next(scorer(source).left_out_notices()).message
    assert scorer(source).components == ["mine"]
    assert scorer(source, weights={"score": 1}).components == ["score", "mine", "acc", "short"]


def test_score_reads_verls_rows_from_a_csv(project):
    project.write("mine.py", SOURCE)
    pd.DataFrame(rows([(1, 1), (2, 2)])).assign(completion=["2", "55"]).to_csv(
        project.path / "p.csv", index=False
    )
    words = ["task=prompts", "task.rewards=mine.py", "reward.weights.score=0", "reward.weights.short=3"]
    found = project.json("score", "p.csv", *words)["metrics"]
    assert found == pytest.approx({"score": 0.74, "acc": 0.5, "short": 0.5, "reward": 1.5})


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("verl") / "project")
    project.write("rewards.py", SOURCE)
    project.write_rows("train.jsonl", rows((a, b) for a in (1, 2) for b in range(4)))
    project.write_rows("test.jsonl", rows((a, 3) for a in range(3, 7)))
    study = save(project.planned(*STUDY, "reward.weights.score=1,0", "reward.weights.short=0.5"))
    execute(study, ("warm_start", "train", "evaluate"))
    return project


def test_a_study_stores_the_values_of_calling_it_directly(finished):
    study, compute_score = finished.study(), runpy.run_path(finished.path / "rewards.py")["compute_score"]
    first, second = study.plan.runs
    assert study.plan.setup_of(first).config["reward"]["weights"] == {"score": 1, "acc": 0, "short": 0.5}
    assert weights(study.run_folder(first)) != weights(study.run_folder(second))
    traces = list(study.cell_folder(first, first.cells[-1]).traces())
    for trace, row in zip(traces, rows((a, 3) for a in range(3, 7)), strict=True):
        truth = row["reward_model"]["ground_truth"]
        direct = compute_score("sums", trace["turns"][0]["text"], truth, row["extra_info"])
        assert trace["components"] | trace["reward_info"] == direct


@pytest.mark.parametrize(
    ("old", "new", "more", "trains_again"),
    [
        ("CALLS = []", "CALLS = []  # a comment", [], False),
        ("% 7", "% 5", [], True),
        ("< 2", "< 3", [], True),
        ("", "", ["task.components.score.args.bonus=1"], True),
    ],
    ids=["comment", "function", "helper_named_as_a_part", "argument"],
)
def test_an_edit_trains_again_also_where_only_a_part_is_paid(
    finished, tmp_path, old, new, more, trains_again
):
    shutil.copytree(finished.path, tmp_path / "project", symlinks=True)
    project = Project(tmp_path / "project", toy=False)
    project.write("rewards.py", SOURCE.replace(old, new))
    study = project.plan(*STUDY, "reward.weights.score=1,0", "reward.weights.short=0.5", *more)
    jobs = [job for job in graph_of(study).values() if job.stage == "train"]
    assert [not job.done() for job in jobs] == [trains_again] * 2


def test_swept_arguments_need_a_metric_that_is_the_same_in_all_arms(finished):
    swept = (*STUDY, "name=swept", "task.components.score.args.bonus=0,1")
    same = ("task.components.acc.function=rewards.py:compute_score", "task.components.acc.eval_only=true")
    for words, differ in ((swept, True), ((*swept, *same), False)):
        one, other = (arm.setup for arm in finished.plan(*words).plan.arms)
        assert bool(scoring_differences(one, other, "acc")) == differ


def test_a_misspelled_part_is_refused(finished):
    with pytest.raises(UserError, match="did you mean short"):
        finished.plan(*STUDY, "reward.weights.shrot=1")
