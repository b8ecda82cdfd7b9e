import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ablate.cli.main import main
from ablate.spec.reader import read_rows
from ablate.tasks.search_qa.scoring import Attempt, Search, normalize, score_attempt

METRICS = ("em", "f1", "acc")


def scored(answer, golds, well_formed=True, searches=()):
    return score_attempt(Attempt(answer, well_formed, searches), golds)


@pytest.fixture
def score(tmp_path, monkeypatch, capsys):
    """`ablate score`'s JSON, or its error."""
    monkeypatch.chdir(tmp_path)

    def run(file, *overrides):
        status = main(["score", str(file), "--task", "search_qa", "--json", *overrides])
        out, err = capsys.readouterr()
        return err if status else json.loads(out)

    return run


def test_normalising():
    assert normalize("The Jean-Paul Sartre!") == "jeanpaul sartre"
    assert normalize(" A\ttheatre,  an Émile… ") == "theatre émile…"


@pytest.mark.parametrize(
    ("answer", "gold", "em", "f1", "acc", "token_f1"),
    [
        ("Paris, France", "Paris", 0, 2 / 3, 1, 2 / 3),
        ("Barack Hussein Obama", "Barack Obama", 0, 0.8, 0, 0.8),
        ("yes it is", "yes", 0, 0, 1, 0.5),
        ("no", "no man", 0, 0, 0, 2 / 3),
        ("Nobody", "no", 0, 0, 1, 0),
        ("New New York", "New York New", 0, 1, 0, 1),
        ("anything", "The", 0, 0, 1, 0),
        (None, "Paris", 0, 0, 0, 0),
        (r"\boxed{Paris}", "Paris", 0, 0, 1, 1),
        (r"So \boxed{{New} York}.", "New York", 0, 0.4, 1, 1),
    ],
)
def test_metrics(answer, gold, em, f1, acc, token_f1):
    scores = scored(answer, ["something else", gold])
    assert [scores[name] for name in (*METRICS, "token_f1")] == pytest.approx([em, f1, acc, token_f1])


def test_em_lower_keeps_punctuation_and_articles():
    assert [scored(answer, ["The Who"])["em_lower"] for answer in (" the WHO ", "Who", "The Who!")] == [
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    ("response", "rewards"),
    [
        ("<answer>Obama</answer>", [2 / 3, 2 / 3, 0, 0.4 * 2 / 3]),
        ("<answer>Biden</answer>", [0, 0.1, 0, 0]),
        ("<think><answer>Barack Obama</answer>", [1, 0, 1, -0.5]),
        ("Barack Obama", [0, 0, 0, -0.5]),
    ],
)
def test_the_four_reward_options(score, tmp_path, response, rewards):
    (tmp_path / "one.jsonl").write_text(
        json.dumps({"response": response, "golden_answers": ["Barack Obama"]})
    )
    options = ("f1_only", "f1_format", "em_only", "search_shaped")
    assert [score("one.jsonl", f"reward={o}")["metrics"]["reward"] for o in options] == pytest.approx(rewards)


def test_the_format_reward_is_no_floor():
    assert scored(" ".join(["Obama", *"bcdefghijklmnopqrstuvwxyz"]), ["Obama"])["f1_format"] == 2 / 27


def test_shaped_pays_for_evidence_and_charges_for_waste():
    miss, hit = Search("who", "Doc 1(Title: x) Parisian"), Search("capital", "Doc 1(Title: Paris) A city.")
    values = [
        scored(answer, ["Paris"], searches=searches)["shaped"]
        for answer, searches in [
            ("Paris", [miss, hit]),
            ("Paris", [miss, miss, hit]),
            ("Paris", [hit, miss]),
            ("Rome", [hit]),
            ("Rome", [miss]),
        ]
    ]
    assert values == pytest.approx([1, 0.95, 0.95, 0.2, 0])
    assert scored("2", ["1"], searches=[miss])["shaped"] == 0  # a passage's number is no evidence


WORDS = st.lists(st.sampled_from(["new", "york", "city", "yes"]), max_size=4).map(" ".join)
SEARCHES = st.lists(st.builds(Search, WORDS, WORDS), max_size=12)


@settings(derandomize=True, deadline=None)
@given(WORDS.filter(lambda answer: answer != "new york"), st.booleans(), SEARCHES, SEARCHES)
def test_under_shaped_no_wrong_answer_outranks_a_right_one(answer, well_formed, searches, right_searches):
    right = scored("New York", ["new york"], searches=right_searches)["shaped"]
    assert scored(answer, ["new york"], well_formed, searches)["shaped"] < right


def test_every_row_and_file_equals_flashrag(shared_data, make_task, score):
    task, count = make_task(), 0
    for file in sorted((shared_data / "flashrag_oracle").glob("*.jsonl")):
        for place, row in read_rows(file):
            scores = task.score(task.episode_from({"id": 0} | row, {}))
            assert [scores[m] for m in METRICS] == pytest.approx([row[m] for m in METRICS], abs=1e-12), place
        lines = file.with_suffix(".metric_score.txt").read_text().splitlines()
        theirs = {name: float(value) for name, value in (line.split(":") for line in lines)}
        result = score(file)
        assert {name: result["metrics"][name] for name in theirs} == pytest.approx(theirs, abs=1e-12)
        count += result["n"]
    assert count == 3375


def test_the_parser_recovers_the_predictions_of_real_rollouts(shared_data, make_task):
    task = make_task()
    rows = [row for _, row in read_rows(shared_data / "flashrag_oracle/rollouts/bamboogle_instruct.jsonl")]
    for row in rows:
        episode = task.episode_from({"id": 0, "response": row["response"], "golden_answers": ["?"]}, {})
        assert task.trace(episode)["pred"] == row["pred"]
        assert task.score(episode)["searches"] == row["response"].count("</information>")
    assert len(rows) == 125


def test_intermediate_data_is_scored_anew(score, tmp_path):
    rows = [
        {"id": "a", "golden_answers": ["Paris"], "output": {"pred": "paris", "metric_score": {"em": 0}}},
        {"id": "b", "golden_answers": ["Rome"], "output": {"pred": None, "metric_score": {"em": 0}}},
    ]
    (tmp_path / "intermediate_data.json").write_text(json.dumps(rows, indent=4))
    result = score("intermediate_data.json", "reward=f1_format")
    assert (result["n"], result["metrics"]["em"]) == (2, 0.5)
    # A bare prediction shows neither format nor searches.
    assert [result["metrics"][name] for name in ("format_rate", "searches", "reward")] == [None] * 3


def test_predictions_are_joined_to_their_questions_by_id(score, tmp_path):
    (tmp_path / "test.json").write_text('[{"id": "q2", "pred": 1999}]')
    (tmp_path / "gold.csv").write_text("ID,Question,Golden Answers\nq1,Who?,Me\nq2,When?,1999\n")
    assert "test.json: row 1: no golden_answers" in score("test.json")
    assert score("test.json", "task.eval_data=gold.csv")["metrics"]["em"] == 1
    assert "gold.csv:2: a row needs `pred`" in score("gold.csv")
