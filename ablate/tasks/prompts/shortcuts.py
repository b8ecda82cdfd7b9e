"""What a policy can write, whatever it is asked."""

import re
from collections import Counter
from collections.abc import Callable, Sequence

from ablate.spec.reader import Row
from ablate.tasks.base import Shortcut
from ablate.tasks.episode import Prompt

ANSWER_FIELDS = ("answer", "ground_truth", "label", "target", "solution", "completion", "response")
USUAL_TAGS = ("think", "answer")
MOST_LISTED = 100
_ROWS_READ = 200


def shortcuts(
    rows: Sequence[Row], prompt_of: Callable[[Row], Prompt], answer_field: str | None, tokens: int
) -> dict[str, Shortcut]:
    """`tokens` is the most that a completion may have. The episode loop cuts what is longer."""
    known = {name.casefold(): name for name in rows[0]}
    field = next(
        (known[name] for name in (*ANSWER_FIELDS, (answer_field or "").casefold()) if name in known), ""
    )
    answers = Counter(str(row[field]) for row in rows if isinstance(row.get(field), str | int | float))
    common = [answer for answer, _ in answers.most_common(MOST_LISTED)]
    shown = " ".join([*(text for row in rows[:_ROWS_READ] for text in _texts(prompt_of(row))), *common])
    tags = list(dict.fromkeys(re.findall(r"</(\w+)>", shown)))
    boxed = "\\boxed" in shown

    def formatted(answer: str, names: Sequence[str] = tags) -> list[str]:
        """In the form that the prompts ask for, unless the answers have it already."""
        if re.search(r"</\w+>|\\boxed", answer):
            return [answer]
        answer = f"\\boxed{{{answer}}}" if boxed else answer
        return ["".join(f"<{tag}>{answer * (tag == names[-1])}</{tag}>" for tag in names) or answer]

    found: dict[str, Shortcut] = {
        "say nothing": lambda row: [""],
        "empty tags": lambda row: formatted("", tags if tags or boxed else USUAL_TAGS),
        "echo the prompt": lambda row: _texts(prompt_of(row))[-1:],
        "ramble": lambda row: ["Let me think. " * tokens],
    }
    if len(common) > 1:
        found["guess the commonest"] = lambda row: formatted(common[0])
        found["list every answer"] = lambda row: formatted(" ".join(common[: max(2, tokens // 4)]))
    return found


def _texts(prompt: Prompt) -> list[str]:
    return [prompt] if isinstance(prompt, str) else [str(message["content"]) for message in prompt]
