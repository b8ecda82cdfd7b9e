"""The rewards of the `lora` workload, for both sides. Both vary within a group from the first step on."""

from typing import Any

Chat = list[dict[str, str]]


def on_topic(prompts: list[Chat], completions: list[Chat], **_: Any) -> list[float]:
    """The share of the reply's words that come from the prompt."""
    pairs = zip(map(_words, prompts), map(_words, completions), strict=True)
    return [sum(word in given for word in reply) / max(1, len(reply)) for given, reply in pairs]


def variety(completions: list[Chat], **_: Any) -> list[float]:
    return [len(set(_words(completion))) / 32 for completion in completions]


def _words(chat: Chat) -> list[str]:
    return chat[-1]["content"].lower().split()
