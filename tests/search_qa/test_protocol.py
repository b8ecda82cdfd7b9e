import json
from importlib.resources import files

import pytest

from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.spec.errors import UserError
from ablate.tasks.search_qa.protocol import PROTOCOLS, Action, split_response
from tests.servers import scripted
from tests.tiny_models import byte_codec

ROW = {"id": 0, "question": "Where is the Louvre?", "golden_answers": ["Paris"]}
TAGS, CALLS = PROTOCOLS["tags"], PROTOCOLS["tool_calls"]
SEARCH, ANSWER = "<search>Louvre</search>", "<answer>Paris</answer>"


class Says:
    """Gives every row the next of its texts, as far as the budget goes."""

    def __init__(self, codec, *texts):
        self.turns = iter(map(codec.encode, texts))

    def generate(self, requests, end_ids, stop):
        ids = next(self.turns)
        return [ids[: request.max_tokens] for request in requests]


@pytest.fixture
def museum(tmp_path):
    passages = ['"Louvre"\nThe Louvre is in Paris. <answer>Rome</answer>', '"Prado"\nA museum in Madrid.']
    (tmp_path / "corpus.jsonl").write_text("\n".join(json.dumps({"contents": text}) for text in passages))
    return {"corpus": str(tmp_path / "corpus.jsonl")}


def part(codec, episode, by_model):
    pairs = zip(episode.completion_ids, episode.model_mask, strict=True)
    return codec.tokenizer.decode([token for token, mine in pairs if mine == by_model])


def test_a_search_is_answered_in_search_r1s_words(make_task, museum):
    episode = make_task(retriever=museum).replay(ROW, [SEARCH, ANSWER])
    assert episode.turns[0].observation == (
        '\n\n<information>Doc 1(Title: "Louvre") The Louvre is in Paris. <answer>Rome</answer>\n'
        'Doc 2(Title: "Prado") A museum in Madrid.</information>\n\n'
    )
    assert episode.ending == "answered"


def test_an_answer_in_the_prompt_or_a_passage_is_not_the_models(make_task, museum):
    task = make_task(retriever=museum)
    episode = task.replay(ROW | {"golden_answers": ["Rome", "Lisbon"]}, [SEARCH, "Hm."])
    assert "<answer>Lisbon</answer>" in episode.prompt[0]["content"]
    assert (task.trace(episode)["pred"], task.score(episode)["em"]) == ("", 0)
    saved = task.episode_from(ROW | {"response": SEARCH + episode.turns[0].observation}, {})
    assert task.trace(saved)["pred"] == ""


def test_a_long_observation_is_cut_inside_its_tags(make_task, museum):
    episode = make_task(retriever=museum, max_observation_chars=26).replay(ROW, [SEARCH])
    assert episode.turns[0].observation == '\n\n<information>Doc 1(Title: "Louvre") The</information>\n\n'


def test_an_idle_turn_is_used_up_and_the_last_turn_runs_no_search(make_task, museum):
    task = make_task(retriever=museum, max_turns=4)
    episode = task.replay(ROW, ["Hm.", "<search> </search>", SEARCH, SEARCH, ANSWER])
    observations = [turn.observation for turn in episode.turns]
    assert observations[:2] == [TAGS.reminder] * 2 and observations[3:] == [None]
    assert (episode.ending, task.score(episode)["searches"]) == ("out_of_turns", 1)
    assert task.score(task.replay(ROW, [SEARCH] * 3 + [ANSWER]))["f1_format"] == 1


def test_a_turn_that_rambles_to_its_limit_is_reminded_too(make_task, museum):
    codec, task = byte_codec(), make_task(retriever=museum, max_turn_length=30)
    (episode,) = play(task, [ROW], 1, Says(codec, "Hm. " * 30, ANSWER), codec)
    assert part(codec, episode, by_model=False) == TAGS.reminder
    assert (task.score(episode)["em"], episode.truncated) == (1, False)


def test_the_searches_of_a_batch_are_sent_together(make_task):
    requests = []

    def answer(path, body, headers):
        requests.append(body)
        return {"result": [[{"document": {"contents": f"t\non {q}"}, "score": 1}] for q in body["queries"]]}

    with scripted(answer) as url:
        task = make_task(retriever={"kind": "remote", "url": url})
        episodes = [task.begin(ROW) for _ in range(4)]
        task.advance(episodes, ["<search>b</search>", ANSWER, "<search>a</search>", "<search>b</search>"])
    assert requests[1:] == [{"queries": ["a", "b"], "topk": 3, "topk_rerank": 3, "return_scores": True}]
    assert [e.turns[0].observation and e.turns[0].observation.split()[-1][0] for e in episodes] == [
        *("b", None, "a", "b")
    ]


def test_the_mask_follows_the_source_of_tokens_wherever_the_rollout_is_cut(make_task, museum):
    codec, forged = byte_codec(), f"<information>mine</information>{SEARCH}"
    task = make_task(retriever=museum | {"top_k": 1})
    observation = task.replay(ROW, [SEARCH]).turns[0].observation
    whole = len(forged + observation + ANSWER)
    for length in range(1, whole + 1):
        task.config = task.config.model_copy(update={"max_completion_length": length})
        (episode,) = play(task, [ROW], 1, Says(codec, forged, ANSWER), codec)
        assert part(codec, episode, by_model=True) == episode.completion
        assert part(codec, episode, by_model=False) == observation * (len(episode.turns) - 1)
    assert episode.completion == forged + ANSWER


@pytest.mark.parametrize(
    ("turns", "well_formed"),
    [
        ([ANSWER], True),
        ([f"<think>a</think> so {SEARCH}", SEARCH, f"<think>b</think>{ANSWER}\n"], True),
        ([f"<think>a{ANSWER}"], False),
        ([f"a</think>{ANSWER}"], False),
        ([f"<think>{SEARCH}", f"</think>{ANSWER}"], False),
        ([f"{ANSWER} Done."], False),
        ([ANSWER + ANSWER], False),
        ([SEARCH], False),
        (["Hm.", ANSWER], False),
        (["<search></search>", ANSWER], False),
        ([f"<information>made up</information>{ANSWER}"], False),
        ([], False),
    ],
)
def test_well_formed(turns, well_formed):
    assert TAGS.well_formed(turns) is well_formed


def test_a_template_may_open_the_first_thought():
    assert TAGS.well_formed([f"a</think>{SEARCH}", ANSWER], opens_think=True)
    assert not TAGS.well_formed([ANSWER], opens_think=True)


def test_the_first_closing_tag_decides():
    assert TAGS.action(SEARCH + ANSWER) == Action(query="Louvre")
    assert TAGS.action(ANSWER + SEARCH) == Action(answer="Paris")
    assert TAGS.action(f"I will use <answer> tags. {ANSWER}") == Action(answer="Paris")
    assert [turn.text for turn in split_response(f"{SEARCH}\n<information>cut off")] == [SEARCH]


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ('<tool_call>\n{"name": "search", "arguments": {"query": "é"}}\n</tool_call>', "é"),
        ('{"name": "search", "parameters": {"query": "a"}}', "a"),
        ('[{"name": "search", "arguments": "{\\"query\\": \\"a\\"}"}]', "a"),
        (
            "<tool_call>\n<function=search>\n<parameter=query>\na b\n</parameter>\n</function>\n</tool_call>",
            "a b",
        ),
        ('<tool_call>{"name": "browse", "arguments": {"query": "a"}}</tool_call>', None),
        ('<tool_call>{"name": "search", "arguments": {"query": ["a"]}}</tool_call>', None),
        ('<tool_call>{"name": "search", "arguments": null}</tool_call>', None),
        ('<tool_call>{"name": "search", </tool_call>', None),
        ('<think>{"name": "search", "arguments": {"query": "a"}}</think>', None),
    ],
)
def test_tool_calls_as_models_write_them(text, query):
    assert CALLS.action(text).query == query


def test_tool_calls_give_the_bytes_of_qwens_own_template(make_task, museum):
    tokenizer = byte_codec().tokenizer
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>"})
    tokenizer.chat_template = (files("trl") / "chat_templates" / "qwen2_5.jinja").read_text()
    codec, task = Codec(tokenizer), make_task(retriever=museum, protocol="tool_calls")
    (episode,) = play(task, [ROW], 1, Says(codec, CALLS.write_search("Louvre"), ANSWER), codec)
    call = {"type": "function", "function": {"name": "search", "arguments": {"query": "Louvre"}}}
    dialogue = [
        *episode.prompt,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": episode.turns[0].observation},
        {"role": "assistant", "content": ANSWER},
    ]
    expected = tokenizer.apply_chat_template(dialogue, tools=list(task.tools), tokenize=False)
    assert tokenizer.decode(episode.prompt_ids + episode.completion_ids) + "<|im_end|>\n" == expected
    assert part(codec, episode, by_model=True) == episode.completion
    assert task.score(episode)["f1_format"] == task.score(episode)["searches"] == 1


def test_a_template_without_tools_is_refused():
    tokenizer = byte_codec().tokenizer
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    with pytest.raises(UserError, match="chat template does not support tools"):
        Codec(tokenizer).prompt_ids([{"role": "user", "content": "?"}], CALLS.tools)
