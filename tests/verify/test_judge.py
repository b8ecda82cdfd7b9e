"""A judge's verdict is a finished one, and belongs to the model that gave it."""

import pytest

from ablate.spec.errors import ServiceError, UserError
from ablate.store.root import Store
from ablate.tasks.verify.config import JudgeConfig
from ablate.tasks.verify.judge import INSTRUCTIONS, Case, Judge
from tests.servers import scripted

CASE = Case("3+4?", "7", "seven")


def verdict(url, root):
    return Judge(JudgeConfig(url=url, model="m", max_tokens=9, retries=0), Store(root)).verdicts([CASE])[0]


def cut_off(**message):
    return lambda *_: {"choices": [{"message": message, "finish_reason": "length"}]}


@pytest.mark.parametrize(
    "message",
    [
        {"content": "No, wait. Seven is"},
        {"content": "<think>Yes, it"},
        {"content": None, "reasoning_content": "Yes"},
        {"content": "Yes it is.</think>"},
    ],
    ids=str,
)
def test_a_thought_that_is_cut_off_is_no_verdict(tmp_path, message):
    with scripted(cut_off(**message)) as url, pytest.raises(UserError, match="max_tokens, which is 9"):
        verdict(url, tmp_path)
    assert not list(tmp_path.glob(".store/memo/verdicts/**/*.json"))


@pytest.mark.parametrize("content", ["Yes", "No, wait.</think> Yes, because"])
def test_a_verdict_may_use_the_last_token(tmp_path, content):
    with scripted(cut_off(content=content)) as url:
        assert verdict(url, tmp_path) is True


def test_stored_verdicts_belong_to_the_weights_and_not_to_their_name_or_port(tmp_path):
    def judge(weights, says):
        listing = {"data": [{"id": "m", "root": weights}]}
        return scripted(lambda path, *_: listing if "models" in path else cut_off(content=says)())

    with judge("a", "yes") as first, judge("a", "no") as moved, judge("b", "no") as other:
        assert [verdict(url, tmp_path) for url in (first, moved, other)] == [True, True, False]


def test_a_reasoning_model_is_asked_in_the_form_that_it_takes(tmp_path, capsys):
    accepted = []

    def answer(path, body, _):
        if "models" in path:
            return 404, {}
        refusals = {
            "'max_tokens' is not supported. Use 'max_completion_tokens'.": "max_tokens" in body,
            "'temperature' does not support 0 with this model.": "temperature" in body,
            "'messages[0].role' does not support 'system'.": body["messages"][0]["role"] == "system",
        }
        refusal = next((text for text, applies in refusals.items() if applies), None)
        if refusal:
            return 400, {"error": {"message": refusal}}
        accepted.append(body)
        return {"choices": [{"message": {"content": "yes"}}]}

    cases = [CASE._replace(answer=f"seven {number}") for number in range(8)]
    with scripted(answer) as url:
        for _ in range(2):  # the second judge finds the stored verdicts
            judge = Judge(JudgeConfig(url=url, model="m", max_tokens=9, retries=0), Store(tmp_path))
            assert judge.verdicts(cases) == [True] * 8
    assert [body["max_completion_tokens"] for body in accepted] == [9] * 8
    (message,) = accepted[0]["messages"]
    assert message["content"].startswith(INSTRUCTIONS) and "3+4?" in message["content"]
    assert capsys.readouterr().err.count("the judge refuses temperature") == 1


def test_a_refusal_that_no_other_form_mends_is_shown(tmp_path):
    refusal = (400, {"error": "max_completion_tokens is too large"})
    with scripted(lambda *_: refusal) as url, pytest.raises(ServiceError, match="is too large"):
        verdict(url, tmp_path)
