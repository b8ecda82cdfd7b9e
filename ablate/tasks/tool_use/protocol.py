"""The text of a turn: a thought, then a call or FINISH."""

import json
import re
from dataclasses import dataclass
from typing import Any, NoReturn

FINISH = "FINISH"
FORCE_STOP = "FORCE_STOP"
ERROR = "ERROR"
INCOMPLETE = "incomplete"

OBSERVATION = "Observation:"
FAILED = "Error:"
UNPARSABLE = f'{FAILED} write Action: {{"name": "<tool>", "args": {{...}}}} or Action: {FINISH}'

INSTRUCTIONS = f"""\
You serve requests about arXiv papers with these tools:
- get_recently_submitted_cs_papers(aspect, days, max_results, save_to_file, output_path); \
aspect is AI, LG, CL, CV, RO, CR or *
- search_arxiv_papers(query, max_results, days)
- download_arxiv_pdf(ref, force)
- translate_arxiv_pdf(ref, force, service, threads, keep_dual)
- get_paper_cache_status(ref)
ref is a position in the last listing, an arXiv id, part of a title, or null for the paper last used.
Answer with one step at a time:
Thought: <why>
Action: {{"name": "<tool>", "args": {{...}}}}
When the request is served, or cannot be, say so in the thought and write Action: {FINISH}"""

_ACTION = re.compile(r"\baction:", re.IGNORECASE)
_THOUGHT = re.compile(r"^\s*thought:", re.IGNORECASE)


@dataclass(frozen=True)
class Call:
    name: str
    args: Any  # the model may have written something that is no object


def split_turn(text: str) -> tuple[str, str]:
    """Return a turn's thought and action. The action is empty if the model wrote none."""
    thought, *action = _ACTION.split(text.partition(f"\n{OBSERVATION}")[0], maxsplit=1)
    return _THOUGHT.sub("", thought).strip(), "".join(action).strip()


def is_finish(action: str) -> bool:
    return action.strip().partition("\n")[0].strip().upper() == FINISH


def parse_call(action: str) -> Call | None:
    """Return the call from the first `{` to the last `}`, if that is strict JSON with a name."""
    try:
        call = json.loads(action[action.index("{") : action.rindex("}") + 1], parse_constant=_refuse)
    except (ValueError, RecursionError):
        return None
    name = call.get("name")
    return Call(name, call.get("args", {})) if isinstance(name, str) and name.strip() else None


def write_turn(thought: str, call: Call | None) -> str:
    return f"Thought: {thought}\nAction: {write_call(call) if call else FINISH}"


def write_call(call: Call) -> str:
    return json.dumps({"name": call.name, "args": call.args}, ensure_ascii=False)


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"{constant} is not JSON")
