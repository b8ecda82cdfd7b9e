"""`ablate score` passes what training would pass, and makes nothing up."""

import pytest

from ablate.cli.commands.score import score_predictions
from ablate.spec.errors import UserError
from tests.tiny_models import save_model

CORRECT = "def correct(completions, answer, **kwargs): return [c == a for c, a in zip(completions, answer)]\n"
# As in a merged test file: each part numbers its own rows.
MERGED = [{"id": f"test_{n % 2}", "prompt": f"Say {n}", "answer": str(n)} for n in range(6)]


@pytest.fixture
def scored(project):
    def run(source, rows, *words):
        project.write("mine.py", source)
        words = ["task=prompts", "task.rewards=mine.py", *words]
        return score_predictions(project.write_rows("said.jsonl", rows), words, project.path)

    project.write_rows("merged.jsonl", MERGED)
    return run


def test_tool_turns_are_kept(scored):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "times"}}]}
    said = [call, {"role": "tool", "name": "times", "content": "42"}, {"role": "assistant", "content": "42"}]
    rows = [{"prompt": [{"role": "user", "content": "6*7?"}], "completion": said[:n]} for n in (1, 3)]
    source = f"""
        def same(completions): return [c == {said!r}[: len(c)] for c in completions]
        def messages(completions): return [len(c) for c in completions]
        def turns(episodes, **kwargs): return [len(episode.turns) for episode in episodes]
    """
    assert scored(source, rows)["metrics"] == {"same": 1, "messages": 2, "turns": 1.5, "reward": 4.5}


def test_ids_that_repeat_are_joined_in_order(scored):
    rows = [{"id": row["id"], "completion": row["answer"]} for row in MERGED]
    assert scored(CORRECT, rows, "task.eval_data=merged.jsonl")["metrics"]["correct"] == 1
    with pytest.raises(UserError, match="the id test_0 has 3 rows in the data and 2 here"):
        scored(CORRECT, rows[2:], "task.eval_data=merged.jsonl")


def test_a_trace_finds_its_row_by_its_prompt(scored):
    traces = [
        {"id": row["id"], "sample": sample, "prompt": row["prompt"], "turns": [{"text": row["answer"]}]}
        for row in reversed(MERGED[1:])
        for sample in (0, 1)
    ]
    assert scored(CORRECT, traces, "task.eval_data=merged.jsonl")["metrics"]["correct"] == 1


def test_tokens_come_from_the_file_or_the_tokenizer_or_are_asked_for(scored, project):
    source = "def size(completion_ids, **kwargs): return [len(ids) for ids in completion_ids]"
    row = {"prompt": "a", "completion": "four"}
    with pytest.raises(UserError, match=r"size failed .* add a completion_ids column, or .* model=NAME"):
        scored(source, [row])
    assert scored(source, [row | {"completion_ids": [7, 8]}])["metrics"]["size"] == 2
    assert scored(source, [row], f"model={save_model(project.path / 'bytes')}")["metrics"]["size"] == 5


def test_a_score_that_follows_the_step_is_flagged(scored):
    source = "def ramp(completions, trainer_state): return [1 + trainer_state.global_step]"
    result = scored(source, [{"prompt": "a", "completion": "b"}])
    assert (result["metrics"]["ramp"], result["warnings"][0]["code"]) == (1, "scored_at_step_0")


def test_a_component_that_is_off_or_unused_asks_for_nothing(scored):
    source = f"{CORRECT}def tested(completions, tests, **kwargs): raise RuntimeError"
    rows = [{"prompt": "a", "completion": "b", "answer": "b"}]
    with pytest.raises(UserError, match="tested needs the column tests"):
        scored(source, rows)
    unused = scored(source, rows, "reward.weights.tested=0")
    assert unused["metrics"] == {"correct": 1, "tested": None, "reward": 1}
    assert [warning["code"] for warning in unused["warnings"]] == ["unmeasured_component"]
    off = scored(source, rows, "reward.weights.tested=2", "task.components.tested.enabled=false")
    assert off == {"n": 1, "metrics": {"correct": 1, "reward": 1}}
