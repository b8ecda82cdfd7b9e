"""Rewards, metrics and tables, on examples small enough to work out."""

import json
import math

import pytest

from ablate.cli.commands.score import score_predictions
from ablate.spec.errors import UserError
from ablate.tasks import Episode, Turn


def sid(code):
    return "".join(f"<{level}_{digit}>" for level, digit in zip("abc", code, strict=True))


BEAMS = [sid(code) for code in ("111", "112", "121", "211")]


def group(task, target):
    row = {"item_sid": sid(target)}
    return task.score_group([Episode(row, "", n, [Turn(text)]) for n, text in enumerate(BEAMS)])


def test_the_rewards_of_the_worked_example(make_task):
    scores = group(make_task(), "112")
    assert [score["rule"] for score in scores] == [0, 1, 0, 0]
    assert [score["ndcg_rule"] for score in scores] == pytest.approx([-0.3904, 0, -0.1952, -0.1681], abs=1e-4)
    assert scores[0].items() >= {"hr@1": 0, "hr@3": 1, "ndcg@3": 1 / math.log2(3), "hr@5": None}.items()


def test_a_group_without_the_target_earns_nothing(make_task):
    assert {(score["rule"], score["ndcg_rule"]) for score in group(make_task(), "222")} == {(0, 0)}


def test_metrics_stop_at_the_width_of_the_beam(make_task):
    assert list(make_task("task.eval_beams=4").metrics) == ["ndcg@3", "hr@1", "hr@3", "ndcg@1"]


def test_a_stored_beam_scores_as_it_did_in_its_group(make_task):
    task = make_task("task.suffix=.")
    answers, row = [text + "." for text in BEAMS], {"id": 0, "item_sid": BEAMS[1]}
    episodes = [Episode(row, "", n, [Turn(text)], ranking=answers) for n, text in enumerate(answers)]
    for episode, scores in zip(episodes, task.score_group(episodes), strict=True):
        trace = {"id": 0, "sample": episode.sample, "turns": [], **task.trace(episode)}
        again = task.score(task.episode_from(trace, {}))
        assert trace["rank"] == 2 and all(again[name] == scores[name] for name in task.components)


def test_levels_alone_and_with_their_prefix(make_task):
    users = [
        (["111", "222", "333"], "111"),
        (["112", "221", "333"], "111"),  # level 3 is right only in a beam with a wrong prefix
        (["122", "333", "111"], "111"),
        (["211", "322", "333"], "111"),
    ]
    traces = ({"ranking": list(map(sid, beams)), "item_sid": sid(target)} for beams, target in users)
    tables = make_task("task.eval_beams=3").tables(traces)
    assert {title: [list(row.values()) for row in rows] for title, rows in tables.items()} == {
        "Hit rate at each level": [[1, 0.75, 0.75], [2, 0.75, 1], [3, 0.5, 1]],
        "Cumulative accuracy": [[1, 0.75, 0.75], [2, 0.5, 0.75], [3, 0.25, 0.5]],
        "Drop-off of the top beam": [
            [1, 0.75, None, None],
            [2, 0.5, pytest.approx(2 / 3), pytest.approx(1 / 3)],
            [3, 0.25, 0.5, 0.5],
        ],
    }


def test_shortcuts_know_only_the_history_and_the_training_rows(make_task):
    shortcuts = make_task().shortcuts([{"item_sid": BEAMS[n]} for n in (0, 2, 2)])
    assert [play({"history_item_sid": BEAMS[:2]}) for play in shortcuts.values()] == [[BEAMS[2]], [BEAMS[1]]]


def scored(project, name, text, *overrides):
    return score_predictions(project.write(name, text), ["task=recommend", *overrides], project.path)


def test_scoring_minionerec_results(project):
    targets = (BEAMS[0], BEAMS[2], sid("999"))
    rows = [{"input": "?", "output": f"{t}\n", "predict": [f"{b}\n" for b in BEAMS]} for t in targets]
    result = scored(project, "result.json", json.dumps(rows, indent=1))
    assert result["n"] == 3
    expected = {"hr@1": 1 / 3, "hr@3": 2 / 3, "ndcg@3": 0.5, "hr@50": 2 / 3, "rule": 1 / 3}
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected)


def test_scoring_rankings_by_the_ids_of_a_file(project, shop):
    shop()
    text = f"id,predict\n0,\"['nonsense', '{sid('112')}']\"\n1,{sid('113')}\n2,[]\n"
    metrics = scored(project, "mine.csv", text, "task.folder=shop")["metrics"]
    assert (metrics["hr@1"], metrics["hr@3"]) == pytest.approx((1 / 3, 2 / 3))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"predict": BEAMS}, "no column item_sid; add the target"),
        ({"item_sid": BEAMS[0]}, "needs its SIDs, best first, under `predict`"),
        ({"item_sid": "Stapler", "predict": BEAMS}, "which is not a SID"),
        ({"item_sid": BEAMS[0], "predict": [1, 2]}, "predict must list SIDs as text"),
    ],
)
def test_predictions_that_cannot_be_scored(project, row, message):
    with pytest.raises(UserError, match=f"bad.jsonl:1: .*{message}"):
        scored(project, "bad.jsonl", json.dumps(row))
