"""What a policy can do without finding the answer."""

from collections import Counter
from collections.abc import Sequence

from ablate.spec.reader import Row
from ablate.tasks.base import Shortcut
from ablate.tasks.search_qa.config import SearchQAConfig
from ablate.tasks.search_qa.protocol import PROTOCOLS

MOST_LISTED = 50
_TOKENS_OF_TAGS, _TOKENS_PER_WORD = 12, 2


def shortcuts(rows: Sequence[Row], config: SearchQAConfig) -> dict[str, Shortcut]:
    """All are well-formed, so that only the answer's own score stands against them."""
    protocol = PROTOCOLS[config.protocol]
    common = [answer for answer, _ in Counter(row["golden_answers"][0] for row in rows).most_common()]
    words = list(dict.fromkeys(word for answer in common[:MOST_LISTED] for word in answer.split()))
    room = (config.max_turn_length or config.max_completion_length) - _TOKENS_OF_TAGS
    listing = " ".join(words[: max(2, room // _TOKENS_PER_WORD)])

    def turns(*actions: str) -> list[str]:
        opened = (config.template_opens_think and (not n or protocol.role) for n in range(len(actions)))
        return [
            ("</think>" if is_open else "") + action for is_open, action in zip(opened, actions, strict=True)
        ]

    def repeating(row: Row) -> list[str]:
        searches = [protocol.write_search(common[0])] * (config.max_turns - 1)
        return turns(*searches, _answer(common[0]))

    return {
        "empty tags": lambda row: turns(_answer("")),
        "answer without searching": lambda row: turns(_answer(common[0])),
        "repeat a search": repeating,
        "list every answer": lambda row: turns(_answer(listing)),
    }


def _answer(text: str) -> str:
    return f"<answer>{text}</answer>"
