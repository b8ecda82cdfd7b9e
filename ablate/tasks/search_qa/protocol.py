"""The text of an episode: how the model searches and answers, and what it is told."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ablate.retrieval.config import MAX_QUERY_CHARACTERS, Passage
from ablate.tasks.episode import JSON_CALL, Turn, json_tool_call, text_argument, tool_schema

ANSWERED = "answered"
OPENING, CLOSING = "\n\n<information>", "</information>\n\n"

_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
_SEARCH = re.compile(r"<search>((?:(?!<search>).)*?)</search>", re.DOTALL)
_XML_CALL = re.compile(r"<function=search>\s*<parameter=query>(.*?)</parameter>\s*</function>", re.DOTALL)
_RETRIEVED = re.compile(r"(?<=</search>)(\s*<information>.*?(?:</information>\s*|\Z))", re.DOTALL)
_TAG = re.compile(r"</?(?:think|search|answer|information|tool_call|tool_response)>")
_THOUGHTS = "(?:<think></think>)*"


@dataclass(frozen=True)
class Action:
    query: str | None = None
    answer: str | None = None


class Tags:
    """Search-R1's protocol: one assistant message, into which the environment writes."""

    stop: Sequence[str] = ("</search>", "</answer>")
    role: str | None = None
    tools: Sequence[dict[str, Any]] = ()
    instructions = (
        "Answer the question below. Reason inside <think> and </think>. To look something up, write "
        "<search>your query</search>; the best passages then follow inside <information> and </information>. "
        "Search again if you need to. Once you know, write only the answer itself inside <answer> and "
        "</answer>, as in <answer>Lisbon</answer>.\n"
    )
    reminder = "\n\nThat was no action. Write <search>a query</search> or <answer>the answer</answer>.\n\n"
    _search_tags = "<search></search>"

    def action(self, text: str) -> Action:
        """Return what a turn does. Its first closing tag decides."""
        ends = [text.index(stop) + len(stop) for stop in self.stop if stop in text]
        text = text[: min(ends, default=len(text))]
        answer = _ANSWER.search(text)
        if answer:
            return Action(answer=answer[1].strip())
        return Action(query=self._query(text).strip()[:MAX_QUERY_CHARACTERS] or None)

    def write_search(self, query: str) -> str:
        return f"<search>{query}</search>"

    def observation(self, passages: Sequence[Passage], limit: int) -> str:
        return f"{OPENING}{listing(passages, limit)}{CLOSING}"

    def well_formed(self, turns: Sequence[str], opens_think: bool = False) -> bool:
        """Return whether thoughts are closed, each turn but the last searches, and the last answers."""
        if not turns or not turns[-1].rstrip().endswith("</answer>"):
            return False
        for number, text in enumerate(turns, 1):
            opening = "<think>" if opens_think and (number == 1 or self.role is not None) else ""
            action = "<answer></answer>" if number == len(turns) else self._search_tags
            if not re.fullmatch(_THOUGHTS + action, opening + "".join(_TAG.findall(text))):
                return False
        return all(self.action(text).query for text in turns[:-1])

    def _query(self, text: str) -> str:
        search = _SEARCH.search(text)
        return search[1] if search else ""


class ToolCalls(Tags):
    """The chat template describes `search(query)`, and its results come as tool messages."""

    stop = ("</tool_call>", "</answer>")
    role = "tool"
    tools = (
        tool_schema(
            "search",
            "Search a collection of passages, and return the best matches.",
            query="What to look for.",
        ),
    )
    instructions = (
        "Answer the question below. Call the search tool, one query at a time, for whatever you need to look "
        "up. Once you know, write only the answer itself inside <answer> and </answer>, as in "
        "<answer>Lisbon</answer>.\n"
    )
    reminder = "That was no action. Call search with a query, or write <answer>the answer</answer>."
    _search_tags = "(?:<tool_call></tool_call>)?"

    def write_search(self, query: str) -> str:
        return json_tool_call("search", {"query": query})

    def observation(self, passages: Sequence[Passage], limit: int) -> str:
        return listing(passages, limit)

    def _query(self, text: str) -> str:
        """Return the call's query. Qwen and Hermes wrap JSON in tags, Llama does not, Qwen3.5 writes XML."""
        text = text.rpartition("</think>")[2]
        call = _XML_CALL.search(text)
        if call:
            return call[1]
        start = JSON_CALL.search(text)
        try:
            called = json.JSONDecoder().raw_decode(text, start.start())[0] if start else {}
        except (ValueError, RecursionError):
            return ""
        return text_argument(called, "search", "query") or ""


PROTOCOLS = {"tags": Tags(), "tool_calls": ToolCalls()}


def listing(passages: Sequence[Passage], limit: int) -> str:
    lines = []
    for number, passage in enumerate(passages, 1):
        title, _, text = passage.contents.partition("\n")
        lines.append(f"Doc {number}(Title: {title}) {text}")
    return "\n".join(lines)[:limit].strip()


def final_answer(turns: Sequence[str]) -> str | None:
    """Return the last answer block among the model's own turns."""
    answers = [answer for text in turns for answer in _ANSWER.findall(text)]
    return answers[-1].strip() if answers else None


def split_response(response: str) -> list[Turn]:
    """Return the turns of a rollout saved as one string. Only what follows a search is the environment's."""
    pieces = _RETRIEVED.split(response)
    turns = [Turn(text, observation) for text, observation in zip(pieces[::2], pieces[1::2], strict=False)]
    return [*turns, Turn(pieces[-1])] if pieces[-1] or not turns else turns
