"""The text of an episode: what the model is told, how it calls its two tools, and what they answer."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ablate.tasks.episode import JSON_CALL, ToolsOrText, json_tool_call, text_argument, tool_schema

SYSTEM_PROMPTS = {
    "plain": (
        "Other solvers have tried the user's problem. You may look at their solutions, one at a time, with "
        "explore. When you are ready, give your final answer with submit."
    ),
    "checking": (
        "Other solvers have tried the user's problem. You may look at their solutions, one at a time, with "
        "explore. Many are wrong, and several can share one mistake, so neither the first answer nor the "
        "commonest proves anything. Check each one:\n"
        "- Put its answer back into the problem, and see whether every condition holds.\n"
        "- Redo its arithmetic, and look for a number that it misread or left out.\n"
        "- Estimate the answer's size, sign and unit.\n"
        "- Where two disagree, find the first step at which they part, and settle that step.\n"
        "Once an answer passes, or you can mend one, give your final answer with submit."
    ),
}

PRICE_OPENING = "\n\nA right answer earns "
PRICE_MIDDLE = ". Each explore costs "

SUBMIT, NO_CALL, CONTEXT = ENDINGS = ("submit", "no_call", "context")

ANSWER, REASONING, LEFT = "Answer: ", "\nReasoning: ", "\nExplores left: "
TIMED_OUT = "This solver timed out, and gave no answer."
NONE_LEFT = "No explores are left. Submit your answer."

TOOLS = ToolsOrText(
    [
        tool_schema(
            "explore", "Show the next solver's answer and reasoning, and how many explores are left."
        ),
        tool_schema("submit", "Give your final answer. This ends the episode.", answer="The answer alone."),
    ],
    text=(
        "End each of your replies with exactly one of these two calls.\n"
        "To see the next solution, write: <explore/>\n"
        "To give your final answer, write it alone between these tags: <submit>ANSWER</submit>"
    ),
)

_THOUGHT = re.compile(r"<think>.*?(?:</think>|\Z)", re.DOTALL)
_EXPLORE = re.compile(r"<explore\s*/?>|<function=explore>")
_SUBMIT = re.compile(
    r"<submit>((?:(?!<submit>).)*?)</submit>|<function=submit>\s*<parameter=answer>(.*?)</parameter>",
    re.DOTALL,
)
# JSON's own escapes, or else a lone backslash. Before more letters, as in \frac or \times, it is LaTeX.
_LATEX_BACKSLASH = re.compile(r'(\\[\\"/]|\\u[0-9a-fA-F]{4}|\\[bfnrt](?![a-z]))|\\')


@dataclass(frozen=True)
class Call:
    answer: str | None = None  # None for an explore


EXPLORE = Call()


def price_statement(correct: float, per_explore: float, per_usd: float) -> str:
    spent = f", plus {per_usd:g} for each dollar that its solution cost" if per_usd else ""
    return f"{PRICE_OPENING}{correct:g}{PRICE_MIDDLE}{per_explore:g}{spent}."


def first_call(text: str, opens_think: bool = False) -> Call | None:
    """Return a turn's first call outside its thoughts, in the plain form or in any template's own."""
    before, closing, _ = text.partition("</think>")
    if opens_think or (closing and "<think>" not in before):  # the template wrote the opening tag
        text = "<think>" + text
    calls = _calls(_THOUGHT.sub(" ", text))
    return min(calls, key=lambda found: found[0], default=(0, None))[1]


def write_call(call: Call, plain: bool) -> str:
    if plain:
        return "<explore/>" if call.answer is None else f"<submit>{call.answer}</submit>"
    name, arguments = ("explore", {}) if call.answer is None else ("submit", {"answer": call.answer})
    return json_tool_call(name, arguments)


def revelation(candidate: dict[str, Any], left: int) -> str:
    """Return the text that shows a candidate to the model. No other function does that."""
    shown = f"{ANSWER}{candidate['answer']}{REASONING}{candidate['reasoning']}"
    return f"{TIMED_OUT if candidate['timed_out'] else shown}{LEFT}{left}"


def _calls(text: str) -> Iterator[tuple[int, Call]]:
    """Yield the first call of each form, with its place. Qwen, Llama and Mistral write JSON, Qwen3.5 XML."""
    explore, submit = _EXPLORE.search(text), _SUBMIT.search(text)
    if explore:
        yield explore.start(), EXPLORE
    if submit:
        yield submit.start(), Call((submit[1] or submit[2] or "").strip())
    for start in JSON_CALL.finditer(text):
        call = _json_call(text, start.start())
        if call:
            yield start.start(), call
            return


def _json_call(text: str, start: int) -> Call | None:
    # A number keeps its spelling, and a backslash of LaTeX is no escape unless the model doubled it.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
    try:
        called, _ = decoder.raw_decode(_LATEX_BACKSLASH.sub(lambda found: found[1] or "\\\\", text[start:]))
    except (ValueError, RecursionError):
        return None
    if called.get("name") == "explore":
        return EXPLORE
    answer = text_argument(called, "submit", "answer", decoder.decode)
    return None if answer is None else Call(answer.strip())
