"""The rewards of the `reasoning` workloads, for both sides."""

import re
from typing import Any

Chat = list[dict[str, str]]

_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?")
_FINAL_ANSWER = re.compile(rf"The answer is:? \$?{_NUMBER.pattern}\.?\s*$")


def correct(completions: list[Chat], answer: list[str], **_: Any) -> list[float]:
    """Pay 1 if the reply's last number is the answer."""
    found = (_NUMBER.findall(completion[-1]["content"]) for completion in completions)
    return [
        float(bool(numbers) and _value(numbers[-1]) == _value(wanted))
        for numbers, wanted in zip(found, answer, strict=True)
    ]


def formatted(completions: list[Chat], **_: Any) -> list[float]:
    """Pay 1 if the reply ends as the prompt asks."""
    return [float(bool(_FINAL_ANSWER.search(completion[-1]["content"]))) for completion in completions]


def variety(completions: list[Chat], **_: Any) -> list[float]:
    """Pay the share of the reply's words that are distinct. It differs within every group."""
    replies = (completion[-1]["content"].lower().split() for completion in completions)
    return [len(set(words)) / max(1, len(words)) for words in replies]


def _value(number: str) -> float:
    return float(number.replace(",", ""))
