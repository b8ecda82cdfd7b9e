import json
from importlib.resources import files

import pytest

from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.spec.reader import read_rows
from ablate.tasks.verify.protocol import EXPLORE, NONE_LEFT, TIMED_OUT, TOOLS, Call, first_call
from tests.tiny_models import byte_codec
from tests.verify.problems import LOOK, as_verl, problem, submit, write_parquet


def hermes(name, arguments):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize(
    ("text", "call"),
    [
        ("Let me look. <explore/>", EXPLORE),
        ("<submit> 7 </submit>", Call("7")),
        (hermes("explore", "{}"), EXPLORE),
        ('{"name": "explore"}', EXPLORE),
        (hermes("submit", '{"answer": 7.50}'), Call("7.50")),
        (hermes("submit", '"{\\"answer\\": \\"7\\"}"'), Call("7")),
        (hermes("submit", r'{"answer": "\\frac{1}{2}"}'), Call(r"\frac{1}{2}")),
        (hermes("submit", r'{"answer": "\frac{\pi}{2} \times 3"}'), Call(r"\frac{\pi}{2} \times 3")),
        ('{"type": "function", "name": "submit", "parameters": {"answer": "7"}}', Call("7")),
        ('[{"name": "submit", "arguments": {"answer": "7"}}]', Call("7")),
        ("<tool_call>\n<function=explore>\n</function>\n</tool_call>", EXPLORE),
        ("<function=submit>\n<parameter=answer>\n7\n</parameter>\n</function>", Call("7")),
        ("<explore/> Answer: 3 <submit>3</submit>", EXPLORE),
        ("<think>I could <explore/></think><submit>7</submit>", Call("7")),
        ("Or <submit>3</submit>?</think><explore/>", EXPLORE),
        ("<think>" + hermes("explore", "{}"), None),
        ("<think>a</think><think><submit>7</submit></think>", None),
        (hermes("search", "{}"), None),
        (hermes("submit", "{}"), None),
        (hermes("submit", '{"answer": [7]}'), None),
        (hermes("submit", '{"answer": "7"'), None),
        ("The answer is 7.", None),
    ],
)
def test_the_first_call_outside_a_thought_counts(text, call):
    assert first_call(text) == call


def test_a_thought_that_the_template_opened_and_the_model_never_closed_holds_no_call():
    assert first_call("Perhaps <submit>7</submit>", opens_think=True) is None


def test_explores_reveal_candidates_in_order_until_none_is_left(make_task):
    task = make_task()
    row = task.check_row(problem("3", {"timed_out": True, "answer": "7"}, "7", max_explores=2))
    episode = task.replay(row, [LOOK, LOOK, LOOK, submit(7)])
    assert [turn.observation for turn in episode.turns] == [
        "Answer: 3\nReasoning: So it is 3.\nExplores left: 1",
        f"{TIMED_OUT}\nExplores left: 0",
        NONE_LEFT,
        None,
    ]
    assert episode.ending == "submit"


def test_a_row_with_fewer_candidates_than_max_explores_counts_down_its_own(make_task):
    task = make_task("task.max_explores=8")
    episode = task.replay(task.check_row(problem("3", "4", "5", max_explores=1)), [LOOK])
    assert episode.turns[0].observation.endswith("Explores left: 2")


class Scripted:
    """Says its turns, as far as its budget goes, and keeps all that it was shown."""

    def __init__(self, codec, turns):
        self.codec, self.turns, self.shown = codec, iter(turns), []

    def generate(self, requests, end_ids, stop):
        ids = [*self.codec.encode(next(self.turns)), self.codec.tokenizer.eos_token_id]
        self.shown += [request.ids for request in requests]
        return [ids[: request.max_tokens] for request in requests]


def templated(name):
    """TRL ships copies of real models' chat templates."""
    tokenizer = byte_codec().tokenizer
    tokenizer.bos_token = tokenizer.pad_token
    tokenizer.chat_template = name and (files("trl") / "chat_templates" / f"{name}.jinja").read_text()
    return Codec(tokenizer)


@pytest.mark.parametrize(
    ("template", "native"),
    [("qwen2_5", True), ("qwen3", True), ("llama3_1", True), ("llama3", False), (None, False)],
)
def test_tools_go_through_the_template_where_it_has_them_and_else_as_text(make_task, template, native):
    task, codec = make_task("task.max_turn_length=99"), templated(template)
    (episode,) = play(task, [task.check_row(problem("3"))], 1, Scripted(codec, [LOOK, submit(3)]), codec)
    prompt, rest = (codec.tokenizer.decode(ids) for ids in (episode.prompt_ids, episode.completion_ids))
    assert ('"name": "explore"' in prompt, TOOLS.text in prompt) == (native, not native)
    assert ("<tool_response>" in rest or "ipython" in rest) == native
    assert native or ("user" in rest.lower() and "tool" not in rest.lower())
    assert "So it is 3." in rest and episode.ending == "submit"


def test_the_text_protocol_can_be_forced(make_task):
    task, codec = make_task("task.protocol=text"), templated("qwen2_5")
    prompt = codec.decode(codec.prompt_ids(task.prompt(task.check_row(problem("3"))), task.tools))
    assert prompt.count(TOOLS.text) == 1 and "<tool_call>" not in prompt


@pytest.mark.parametrize(
    ("turns", "setting", "ending", "explores"),
    [
        ([LOOK, "It is 7."], "task.max_turn_length=50", "no_call", 1),
        ([LOOK, "Well, " * 20], "task.max_turn_length=50", "context", 1),
        ([LOOK + " and so on" * 9, submit(7) + " and so on" * 9], "task.max_turn_length=50", "submit", 1),
        ([LOOK, LOOK], "task.max_completion_length=90", "context", 2),
        ([LOOK] * 5, "task.max_turns=3", "context", 2),
    ],
)
def test_every_episode_has_one_of_three_endings(make_task, turns, setting, ending, explores):
    task, codec = make_task(setting), byte_codec()
    row = task.check_row(problem("3", "7"))
    (episode,) = play(task, [row], 1, Scripted(codec, turns), codec)
    scores, trace = task.score(episode), task.trace(episode)
    assert (trace["ending"], scores[f"{ending}_rate"], scores["explores"]) == (ending, 1, explores)
    assert sum(scores[f"{name}_rate"] for name in ("submit", "no_call", "context")) == 1
    stored = trace | {"id": "q", "turns": [vars(turn) for turn in episode.turns]}
    assert task.score(task.episode_from(stored, {"q": row})) == scores


@pytest.mark.parametrize("layout", ["flat", "verl"])
@pytest.mark.parametrize(
    "settings", [(), ("task.shuffle=true", "task.stated=true", "task.system_prompt=checking")]
)
def test_the_truth_and_the_grades_never_reach_the_model(make_task, real_file, tmp_path, layout, settings):
    """With every grade flipped and another truth, the model is shown the very same tokens."""
    task, codec = make_task(*settings), templated("qwen2_5")
    rows = [row for _, row in read_rows(real_file)][:12]
    falsified = [
        row
        | {"ground_truth": "SECRET"}
        | {"cached_candidates": [c | {"is_correct": not c["is_correct"]} for c in row["cached_candidates"]]}
        for row in rows
    ]

    def shown(name, rows):
        path = tmp_path / f"{name}.{'parquet' if layout == 'verl' else 'jsonl'}"
        if layout == "verl":
            write_parquet(path, list(map(as_verl, rows)))
        else:
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        backend = Scripted(codec, [LOOK] * 5 + ["Done."])
        play(task, task.rows(str(path), "test"), 1, backend, codec)
        return [codec.decode(ids) for ids in backend.shown]

    seen = shown("true", rows)
    assert seen == shown("false", falsified)
    for row, text in zip(rows, seen[-len(rows) :], strict=True):
        assert all(candidate["reasoning"].strip() in text for candidate in row["cached_candidates"])
        assert "is_correct" not in text and "175b" not in text


def system_of(task, row):
    return task.prompt(task.check_row({"id": 0} | row))[0]["content"]


def test_the_prompt_states_the_price_that_the_reward_charges(make_task):
    row = problem("3", cost={"per_explore": 0.2, "per_usd": 4})
    assert system_of(make_task(), problem("3")).endswith("A right answer earns 1. Each explore costs 0.05.")
    assert "costs 0.2, plus 4 for each dollar" in system_of(make_task(), row)
    assert "costs 0.3, plus 4 " in system_of(make_task("reward.weights.per_explore=0.3"), row)
    assert system_of(make_task("reward.weights={per_explore:0,per_usd:0,correct:2}"), row).endswith(
        "earns 2. Each explore costs 0."
    )
    assert "cost" not in system_of(make_task("task.stated=false"), row)
    assert "cost" not in system_of(make_task(), problem("3", cost={"stated": False}))


def test_a_rows_own_prompt_is_kept_unless_it_would_state_a_wrong_price(make_task):
    own, cost = "A look costs 0.2.", {"per_explore": 0.2, "per_usd": 0, "stated": True}
    stated, unstated = (
        as_verl(problem("3"), cost, own),
        as_verl(problem("3"), cost | {"stated": False}, "Be good."),
    )
    assert system_of(make_task(), stated) == own
    assert system_of(make_task(), unstated) == "Be good."
    assert system_of(make_task("task.stated=true"), unstated).startswith("Be good.\n\nA right answer")
    for change in ("reward.weights.per_explore=0.01", "task.stated=false"):
        assert "0.2" not in system_of(make_task(change), stated)
    prompts = [system_of(make_task(f"reward.weights.per_explore={price}"), stated) for price in (0.2, 0.3)]
    assert prompts[0].replace("0.2", "0.3") == prompts[1]
    task = make_task("task.stated=false")
    assert "prompts are rebuilt" in next(task.row_warnings([task.check_row({"id": 0} | stated)]))
    replaced = system_of(make_task("task.system_prompt=checking"), stated)
    assert "Put its answer back" in replaced and replaced.endswith("costs 0.2.")
    assert system_of(make_task("task.system_prompt='Be brief.'"), unstated) == "Be brief."
