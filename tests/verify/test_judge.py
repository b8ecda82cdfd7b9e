"""A judge's verdict is a finished one, and belongs to the model that gave it."""

import pytest

from ablate.spec.errors import UserError
from ablate.store.root import Store
from ablate.tasks.verify.config import JudgeConfig
from ablate.tasks.verify.judge import Case, Judge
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
