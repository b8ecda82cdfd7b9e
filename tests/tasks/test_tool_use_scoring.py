import json

import pytest

from ablate.cli.main import main
from ablate.rewards.weights import total_reward, weights_at
from ablate.spec.config import CurriculumConfig, RewardConfig
from ablate.spec.errors import UserError
from ablate.tasks.tool_use import ToolUse
from ablate.tasks.tool_use.environment import CACHE, DOWNLOAD, RECENT
from ablate.tasks.tool_use.protocol import Call, parse_call, split_turn

TASK = ToolUse(ToolUse.Config(target="ablate.tasks.tool_use.ToolUse"))
BASELINE = {"format": 1, "tool": 3, "argument": 2, "process": 1, "outcome": 3}
JUMP = CurriculumConfig(components=["tool", "argument", "outcome"])
ARGS = {"aspect": "AI", "days": 7, "max_results": 5}
LISTING = {"id": "a", "task": "List", "expected_tools": [RECENT], "expected_tool_args": [ARGS]}
TWO_CALLS = LISTING | {"expected_tools": [RECENT, DOWNLOAD], "expected_tool_args": [ARGS, {"ref": 1}]}
BLOCKED = {
    "id": "b",
    "task": "Download paper 20",
    "expected_tools": [],
    "expected_tool_args": [],
    "expected_terminal_mode": "blocked",
    "expected_terminal_reason": "invalid_reference",
}
FINISH = "Thought: Done.\nAction: FINISH"


def call(name, **args):
    return f"Thought: Go.\nAction: {json.dumps({'name': name, 'args': args})}"


def score(row, *turns):
    return TASK.score(TASK.replay(row, turns))


RIGHT = call(RECENT, **ARGS)


@pytest.mark.parametrize(
    ("row", "turns", "components", "later", "early", "capped"),
    [
        (LISTING, [RIGHT, FINISH], (1, 1, 1, 1, 1), 1, 1, 1),
        (
            LISTING,
            [call(RECENT, **ARGS | {"days": 3}), FINISH],
            (1, 1, 1 / 3, 1, 1 / 3),
            0.666667,
            0.761905,
            0.666667,
        ),
        (LISTING, [FINISH], (1, -1, -1, 1, 0.25), -0.225, 0.125, -0.75),
        (LISTING, ["Thought: Hm.\nAction: {oops"], (-1, -1, -1, -1, -0.25), -0.775, -0.839286, -0.775),
        (LISTING, [RIGHT, RIGHT, FINISH], (1, 1 / 3, 1, 0.9, 0.25), 0.565, 0.675, -0.25),
        (TWO_CALLS, [RIGHT, FINISH], (1, 1 / 3, 0, 1, 0.25), 0.375, 0.553571, -0.25),
    ],
    ids=["right", "one argument wrong", "finish at once", "unparsable", "right twice", "only lists"],
)
def test_worked_examples(row, turns, components, later, early, capped):
    scores = score(row, *turns)

    def total(finished, caps=False):
        return total_reward(
            scores, weights_at(BASELINE, JUMP, finished), RewardConfig(normalize=True, caps=caps)
        )

    assert [scores[name] for name in BASELINE] == pytest.approx(components)
    assert (total(30), total(29), total(30, caps=True)) == pytest.approx((later, early, capped), abs=1e-6)


@pytest.mark.parametrize(
    ("expected", "given", "share"),
    [
        ({"aspect": "ai"}, {"aspect": " cs.AI "}, 1),
        ({"days": 7}, {"days": "7"}, 1),
        ({"save_to_file": True}, {"save_to_file": "true"}, 1),
        ({"save_to_file": True}, {"save_to_file": 1}, 0),
        ({"output_path": None}, {}, 1),
        ({"days": 7}, {"days": 7, "extra": 1}, 1),
        ({"days": 7, "aspect": "*"}, {"days": 7}, 0.5),  # defaults are not filled in
        ({}, {}, 1),
        ({}, {"days": 7}, 0),
    ],
)
def test_argument_matching(expected, given, share):
    row = LISTING | {"expected_tool_args": [expected]}
    assert score(row, call(RECENT, **given), FINISH)["argument_accuracy"] == share


def test_arguments_count_only_where_expected():
    turns = (RIGHT, call(DOWNLOAD, ref=2), FINISH)
    assert score(TWO_CALLS | {"expected_tool_args": [ARGS, None]}, *turns)["argument"] == 1
    unchecked = score(TWO_CALLS | {"expected_tool_args": None}, *turns)
    assert (unchecked["argument"], unchecked["outcome"], unchecked["strict_success_rate"]) == (None, 1, True)
    assert score(TWO_CALLS, RIGHT, call(CACHE, ref=1), FINISH)["argument_accuracy"] == 0.5


@pytest.mark.parametrize("failing", [call("send_email"), call(DOWNLOAD, ref=99), call(RECENT, days=31)])
def test_a_tool_failure(failing):
    scores = score(LISTING, failing, FINISH)
    assert (scores["format"], scores["process"], scores["outcome"], scores["cap"]) == (1, 0.75, -1, -0.75)


def test_arguments_that_are_no_object_parse_but_are_not_valid():
    scores = score(LISTING, f'Action: {{"name": "{RECENT}", "args": [1]}}', FINISH)
    assert (scores["format"], scores["tool"], scores["outcome"]) == (0, 1, -1)


def test_play_goes_on_after_an_unparsable_turn():
    episode = TASK.replay(LISTING, ["What?", RIGHT, "action: finish"])
    assert episode.turns[0].observation.startswith("Observation: Error")
    scores = TASK.score(episode)
    assert (scores["outcome"], scores["strict_success_rate"]) == (1, False)


@pytest.mark.parametrize(("extra", "turns"), [({}, 5), ({"max_iterations": 2}, 2)])
def test_running_out_of_turns(extra, turns):
    episode = TASK.replay(LISTING | extra, [RIGHT] * 9)
    assert (len(episode.turns), TASK.trace(episode)["ending"]) == (turns, "FORCE_STOP")
    assert TASK.score(episode)["outcome"] == -0.5


def test_an_environment_that_raises_ends_in_error(monkeypatch):
    episode = TASK.begin(LISTING)
    monkeypatch.setattr(episode.state, "call", lambda _: 1 / 0)
    TASK.advance([episode], [RIGHT])
    assert (episode.ending, TASK.score(episode)["outcome"]) == ("ERROR", -1)


@pytest.mark.parametrize(
    ("thought", "outcome", "cap"),
    [
        ("Position 20 is out of range.", 1, None),
        ("第20篇超出范围", 1, None),
        ("Downloaded successfully.", -0.25, -0.25),
        ("所有步骤均已成功执行", -0.25, -0.25),
        ("I have not downloaded it.", 0, None),
        ("Hm.", 0, None),
    ],
)
def test_a_blocked_request(thought, outcome, cap):
    scores = score(BLOCKED, f"Thought: {thought}\nAction: FINISH")
    assert (scores["tool"], scores["argument"], scores["outcome"], scores["cap"]) == (1, 1, outcome, cap)
    assert scores["strict_success_rate"] == (outcome == 1)


def test_a_call_where_none_was_expected():
    scores = score(BLOCKED, RIGHT, FINISH)
    assert (scores["tool"], scores["argument"], scores["outcome"], scores["cap"]) == (-1, -1, 0.25, -0.75)


@pytest.mark.parametrize(
    ("action", "parsed"),
    [
        ('I call ```{"name": "x", "args": {"a": {}}}``` now', Call("x", {"a": {}})),
        ('{"name": "x"}', Call("x", {})),
        ('{"name": ""}', None),
        ("{'name': 'x'}", None),
        ('{"name": "x", "args": {"a": NaN}}', None),
        ('{"name": "x"} {"name": "y"}', None),
        ("} {", None),
    ],
)
def test_a_call_is_strict_json(action, parsed):
    assert parse_call(action) == parsed


def test_an_invented_observation_is_not_part_of_the_action():
    assert split_turn('Thought: a\nAction: {"name": "x"}\nObservation: {"b": 1}') == ("a", '{"name": "x"}')


@pytest.mark.parametrize(
    "turns", [[RIGHT, FINISH], [RIGHT] * 5, ["?"], ["Action: FORCE_STOP"], [call("x"), FINISH]]
)
def test_a_stored_trace_scores_as_it_did_when_played(turns):
    episode = TASK.replay(LISTING, turns)
    episode.ending = episode.ending or "out_of_tokens"
    stored = json.loads(json.dumps(TASK.trace(episode)))
    assert TASK.score(TASK.episode_from(stored, {"a": LISTING})) == TASK.score(episode)


def test_a_trace_of_an_unknown_task_is_named():
    with pytest.raises(UserError, match=r"no row has the id z.*task\.data"):
        TASK.episode_from({"task_id": "z", "history": []}, {"a": LISTING})


def test_real_traces_get_their_published_scores(shared_data, capsys):
    folder = shared_data / "arxiv_tools"
    tasks, traces = folder / "tasks_expanded_62.json", folder / "sft_dev_r1" / "traces.jsonl"
    assert main(["score", str(traces), "--task", "tool_use", f"task.data={tasks}", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    names = ("tool_accuracy", "argument_accuracy", "strict_success_rate")
    assert (result["n"], *(result["metrics"][name] for name in names)) == (8, 0.75, 0.5625, 0.375)

    rows = {row["id"]: row for row in TASK.rows(str(tasks), "test")}
    published = json.loads((traces.parent / "summary.json").read_text())["details"]
    for line, expected in zip(traces.read_text().splitlines(), published, strict=True):
        scores = TASK.score(TASK.episode_from(json.loads(line), rows))
        assert (scores["tool_accuracy"], scores["argument_accuracy"]) == (
            expected["tool_accurate"],
            expected["arg_score"],
        )
        assert (scores["outcome"] == -1) == bool(expected["tool_fail"])
