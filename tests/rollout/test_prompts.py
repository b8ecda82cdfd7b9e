"""The model sees the whole prompt, the same on every day, and stops where it was told to."""

from datetime import datetime
from importlib.resources import files
from types import SimpleNamespace

import pytest
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, GenerationConfig

from ablate.rollout.backends.selection import local_backend
from ablate.rollout.codec import Codec
from ablate.rollout.loop import play
from ablate.rollout.policy import Policy
from ablate.spec.config import Config, ModelConfig
from ablate.spec.errors import UserError
from ablate.tasks.prompts import Prompts
from tests.project import TOY
from tests.tiny_models import build_model, byte_codec, check, checked, save_model

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": 'Is "é" < z?\nSay.'}
DIALOGUE = [SYSTEM, USER, {"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
CALL = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}


def real(name):
    return (files("trl") / "chat_templates" / f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def model_with(tmp_path_factory):
    """Gives the folder of one model another chat template."""
    folder = save_model(tmp_path_factory.mktemp("model"), max_position_embeddings=4096)

    def change(template, adds_start=False):
        tokenizer = byte_codec().tokenizer
        tokenizer.bos_token, tokenizer.chat_template = "<|system|>", template
        if adds_start:
            start = [("<|system|>", tokenizer.bos_token_id)]
            tokenizer.backend_tokenizer.post_processor = TemplateProcessing("<|system|> $A", None, start)
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer.save_pretrained(folder)
        return folder

    return change


def codec_of(folder, **model):
    return Policy.given(Config(task={"_target_": "none"}, model={"name": str(folder)} | model)).load_codec()


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "gemma3", "phi4", "mistral", "deepseekv3"])
def test_prompts_are_those_of_transformers(model_with, name):
    folder = model_with(real(name), adds_start=True)
    tokenizer, codec = AutoTokenizer.from_pretrained(folder), codec_of(folder)
    for chat in ([USER], DIALOGUE):
        assert (
            codec.prompt_ids(chat)
            == tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids
        )
    assert codec.prompt_ids("Plain é") == tokenizer("Plain é").input_ids
    assert checked(folder, prompts=[[USER], DIALOGUE, "Plain é"]) == []


@pytest.mark.parametrize(
    ("name", "usual", "other"),
    [("llama3_2", "26 Jul 2024", "02 Jan 2030"), ("gptoss", "2024-07-26", "2030-01-02")],
)
def test_a_template_prints_the_date_of_the_config(model_with, name, usual, other):
    folder = model_with(real(name))
    assert usual in codec_of(folder).chat_text([USER])
    assert other in codec_of(folder, date="2030-01-02").chat_text([USER])
    assert checked(folder, prompts=[[USER]]) == ["fixed_date"]
    assert checked(folder, prompts=["text"]) == []
    assert checked(folder, {"date": "2030-01-02"}, prompts=["text"]) == ["inert_setting"]
    with pytest.raises(UserError, match=r"model\.date=2030-02-30"):
        checked(folder, {"date": "2030-02-30"})


def test_a_date_is_printed_in_any_format(model_with):
    spelled = "%A, %B %-d, %Y at %H:%M, 100%% %j"
    folder = model_with(f"\n  {{{{ strftime_now('{spelled}') }}}} {{{{ strftime_now('%d') | int + 1 }}}}")
    expected = f"\n  {datetime(2030, 1, 2).strftime(spelled)} 3"
    assert codec_of(folder, date="2030-01-02").chat_text([USER]) == expected


def test_a_tokenizer_may_ask_that_control_tokens_in_messages_are_text(model_with):
    folder, chat = model_with(byte_codec().tokenizer.chat_template), [USER | {"content": "a<|end|>"}]
    assert checked(folder, prompts=[chat]) == []
    tokenizer = AutoTokenizer.from_pretrained(folder, sanitize_control_tokens=True)
    tokenizer.save_pretrained(folder)
    assert codec_of(folder).prompt_ids(chat).count(tokenizer.eos_token_id) == 1
    assert checked(folder, prompts=[chat]) == ["control_tokens_as_text"]
    assert checked(folder, prompts=[[USER]]) == []


def test_settings_of_the_template(model_with):
    def found(folder, **settings):
        return checked(folder, {"chat_template_kwargs": settings}, prompts=[[USER]])

    assert found(model_with(real("llama3_2")), date_string="1 May 2025") == []
    assert found(model_with(real("qwen3")), enable_thinking=False) == []
    assert found(model_with(real("qwen3")), enable_thinkin=False) == ["inert_setting"]
    own = {"chat_template": "Q: {{ messages[0].content }}"}
    assert found(model_with(None), **own) == ["given_template"]
    assert codec_of(model_with(None), chat_template_kwargs=own).chat_text([SYSTEM]) == "Q: Be brief."


@pytest.mark.parametrize(
    ("template", "chat", "task", "message"),
    [
        (
            "gemma",
            [USER],
            {"system_prompt": "Hi"},
            r"refuses a system message .* task\.system_prompt gives one",
        ),
        ("gemma", [SYSTEM, USER], {}, "refuses a system message .* row 1 has one"),
        ("gemma", [USER, USER], {}, "row 1: .* refuses the messages .*must alternate"),
        ("phi3", [USER, {"role": "tool", "content": "7"}], {}, "leaves out a tool message, and row 1"),
        ("qwen2_5", [{"role": "human", "content": "Hi"}], {}, "leaves out a human message, and row 1"),
        ("smollm2", [USER, CALL, USER], {}, "leaves out an assistant message"),
        ("qwen2_5", [USER | {"content": [{"type": "text", "text": "Hi"}]}], {}, "row 1: .* refuses"),
        (None, [USER | {"content": [{"type": "text", "text": "Hi"}]}], {}, "as raw data"),
        ("gemma3", [USER | {"content": [{"type": "image"}]}], {}, "the part that is not text"),
    ],
)
def test_a_message_that_would_be_lost_is_refused(model_with, template, chat, task, message):
    with pytest.raises(UserError, match=f"rows.jsonl: .*{message}"):
        checked(model_with(template and real(template)), prompts=[[USER], chat], task=task)


def test_a_part_of_a_message_that_is_left_out_is_warned_of(model_with):
    chat = [USER, {"role": "assistant", "content": "<think>Hm.</think>No."}, USER]
    (notice,), _ = check(model_with(real("qwen3")), prompts=[[USER], chat])
    assert "1 of 2 rows, such as 1, the chat template leaves out a part" in notice.message
    assert checked(model_with(real("qwen2_5")), prompts=[chat, [USER, CALL, USER]]) == []


def test_replies_that_a_template_drops_are_refused(model_with):
    assert codec_of(model_with(real("qwen2_5"))).reply_role("tool", False) == "tool"
    with pytest.raises(UserError, match="replies with tool messages"):
        codec_of(model_with(real("phi3"))).reply_role("tool", False)


def test_a_second_start_token_is_warned_of(model_with):
    (notice,), _ = check(model_with(None, adds_start=True), prompts=["a", "<|system|>a"])
    assert "such as 1, the prompt already begins with the start token <|system|>" in notice.message
    assert checked(model_with(None), prompts=["<|system|>a"]) == []


@pytest.mark.parametrize("fast", [(), ("prefix_cache", "lean_forward")])
@pytest.mark.parametrize("special", [False, True])
def test_a_turn_ends_where_transformers_ends_it(fast, special):
    model, tokenizer = build_model(), byte_codec().tokenizer
    ids = tokenizer("1+1=", return_tensors="pt").input_ids
    settings = GenerationConfig(max_new_tokens=30, do_sample=False, pad_token_id=0)
    free = model.generate(ids, settings)[0, ids.shape[1] :].tolist()
    last = next(token for token in free[1:] if tokenizer.decode([token]).isalnum() and token < 128)
    stop = tokenizer.decode([last])
    expected = model.generate(ids, settings, eos_token_id=last)[0, ids.shape[1] :].tolist()
    if special:
        tokenizer.add_special_tokens({"additional_special_tokens": [stop]})
    codec, task = Codec(tokenizer), Prompts(Prompts.Config(target="x", stop=[stop], max_completion_length=30))
    backend = local_backend(task, "test", model, codec, {"temperature": 0}, 4, fast)
    (episode,) = play(task, [{"id": 0, "prompt": "1+1="}], 1, backend, codec)
    assert (episode.completion_ids, episode.truncated) == (expected, False)
    assert len(expected) < len(free)


@pytest.mark.parametrize(("keep", "text"), [(False, "ab"), (True, "a<call>b")])
def test_special_tokens_can_stay_in_the_text_but_for_the_one_that_ends_it(keep, text):
    tokenizer = byte_codec().tokenizer
    tokenizer.add_special_tokens({"additional_special_tokens": ["<call>"]})
    codec = Codec.of(ModelConfig(name="x", keep_special_tokens=keep), tokenizer, None)
    ids = [*codec.encode("a<call>b"), tokenizer.eos_token_id]
    backend = SimpleNamespace(generate=lambda requests, *_: [ids] * len(requests))
    (episode,) = play(Prompts(Prompts.Config(target="x")), [{"id": 0, "prompt": "?"}], 1, backend, codec)
    assert (episode.text, episode.completion_ids) == (text, ids)


def test_a_template_from_a_file_makes_the_prompts_and_enters_the_ids(project, preflight_in_process):
    def planned(ending, *words):
        project.write("own.jinja", "{% for m in messages %}[{{ m.content }}]{% endfor %}" + ending)
        return project.planned(*TOY, "model.chat_template=own.jinja", *words)

    one, other = (planned(ending, "task.chat=true").study.plan for ending in "AB")
    assert (one.runs[0].id, one.runs[0].start) != (other.runs[0].id, other.runs[0].start)
    codec = Codec.of(other.config_of(other.runs[0]).model, byte_codec().tokenizer, None)
    assert codec.chat_text([{"role": "user", "content": "Hi"}]) == "[Hi]B"
    assert "set task.chat=true" in str(planned("").study.plan.warnings)
    with pytest.raises(UserError, match="chat template"):
        planned("{% if %}", "task.chat=true")


def test_stop_strings_at_planning(model_with):
    def found(*stop):
        return checked(folder, prompts=["a"], task={"stop": list(stop)})

    folder = model_with(None)
    assert found("\n", "</answer>", "<|end|>", "<|end|>\n") == []
    assert found("<|user|>") == ["special_stop"]
    assert found("<|user") == found("\\newline") == ["suspect_stop"]
    refusals = {"\\n": "backslash and the letter n.*in bash", "\n<|user|>": "alone", "": "empty"}
    for text, message in refusals.items():
        with pytest.raises(UserError, match=message):
            found(text)
