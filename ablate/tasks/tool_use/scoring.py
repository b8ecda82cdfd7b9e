"""The five components, the caps and the metrics of a finished trajectory."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from ablate.rewards.weights import CAP, Scores
from ablate.spec.reader import Row
from ablate.tasks.tool_use.protocol import ERROR, FAILED, FINISH, FORCE_STOP, Call, is_finish, parse_call

# AgenticArXiv-RL's traces say these in Chinese.
_FOREIGN_FAILURES = ("错误:", "工具执行失败:")
_FOREIGN_UNPARSED = "无法解析"

_OBSTACLES = {
    "invalid_reference": r"out of (range|bounds)|invalid|not (a )?valid|no such|does(n't| not) exist|"
    r"beyond|exceeds?|(has|have|are|lists?) only|only (has|have|lists?|\d+)|超出|越界|无效|不存在|只有",
    "paper_not_found": r"not (be )?found|can(not|'t) find|could(n't| not) find|no such|does(n't| not) exist|"
    r"unknown|not in the|未找到|找不到|不存在",
    "missing_context": r"no (earlier|previous|prior|recent|last|paper|context|session)|missing|unclear|"
    r"which paper|not been (used|named|mentioned)|没有|缺少|缺乏|无法确定|上下文",
    "unsupported_capability": r"unsupported|not supported|no (such |available |suitable )?tool|"
    r"none of the tools|tools? (can(not|'t)|do(es)?(n't| not))|"
    r"不支持|(没有|无).{0,12}工具|工具.{0,6}(无法|不能)",
}
_ANY_OBSTACLE = r"can(not|'t)|unable|impossible|not possible|无法|不能"
_SUCCESS = r"\b(success\w*|complete[d]?|done|served|finished|downloaded|translated|sent)\b|成功|完成"
_DENIAL = rf"\b(not|no|never|fail\w*)\b|n't|未|没|失败|{_ANY_OBSTACLE}"


@dataclass(frozen=True)
class Step:
    thought: str
    call: Call | None
    terminal: bool
    tool_failed: bool

    @classmethod
    def read(cls, thought: str, action: str, observation: str) -> "Step":
        terminal = is_finish(action)
        call = None if terminal or _FOREIGN_UNPARSED in observation else parse_call(action)
        failed = observation.startswith(FAILED) or any(mark in observation for mark in _FOREIGN_FAILURES)
        return cls(thought, call, terminal, tool_failed=call is not None and failed)


def score_trajectory(steps: Sequence[Step], ending: str, row: Row) -> Scores:
    """Return the components, the cap and the metrics of `steps`, against the calls that `row` expects."""
    calls = [step.call for step in steps if step.call]
    called, expected = [call.name for call in calls], row["expected_tools"]
    n = max(1, len(steps))
    valid = sum(step.terminal or bool(step.call and isinstance(step.call.args, dict)) for step in steps)
    good = sum(step.terminal or step.call is not None for step in steps)
    unparsed = len(steps) - good
    tool_failures = sum(step.tool_failed for step in steps)
    failures = unparsed + tool_failures
    extra = max(0, len(called) - len(expected))
    common = longest_common_subsequence(called, expected)
    share = argument_share(calls, expected_calls(row))
    finished, exact = ending == FINISH, called == expected
    declined = finished and not calls and row.get("expected_terminal_mode") == "blocked"
    verdict = _judge_refusal(steps[-1].thought, row.get("expected_terminal_reason")) if declined else None

    if ending == ERROR:
        outcome = -1.0
    elif ending == FORCE_STOP:
        outcome = -0.5
    elif tool_failures:
        outcome = -1.0
    elif verdict is not None:
        outcome = verdict
    elif finished:
        outcome = max(0.25, 1.0 if share is None else 2 * share - 1) if exact else 0.25
    else:
        outcome = -0.25

    cap = None  # any failure gives the lower cap, so failures never count towards the excess below
    if ending == ERROR or failures or bool(called) != bool(expected):
        cap = -0.75
    elif (finished and common < len(expected)) or (verdict or 0) < 0 or extra / (len(expected) or 1) >= 0.875:
        cap = -0.25

    return {
        "format": 2 * valid / n - 1,
        "tool": 4 * common / (len(called) + len(expected)) - 1 if called or expected else 1.0,
        "argument": None if share is None else 2 * share - 1,
        "process": max(-1.0, (good - unparsed) / n - 0.25 * failures - 0.1 * extra),
        "outcome": outcome,
        CAP: cap,
        "strict_success_rate": finished and exact and not failures and {share, verdict} <= {None, 1},
        "tool_accuracy": exact,
        "argument_accuracy": share,
    }


def expected_calls(row: Row) -> list[Call | None] | None:
    """Return the row's calls. None stands for arguments that it leaves open, of one call or of all."""
    if row.get("expected_tool_args") is None:
        return None
    pairs = zip(row["expected_tools"], row["expected_tool_args"], strict=True)
    return [None if args is None else Call(name, args) for name, args in pairs]


def longest_common_subsequence(first: Sequence[str], second: Sequence[str]) -> int:
    lengths = [0] * (len(second) + 1)
    for item in first:
        above = lengths.copy()
        for j, other in enumerate(second, 1):
            lengths[j] = above[j - 1] + 1 if item == other else max(above[j], lengths[j - 1])
    return lengths[-1]


def argument_share(calls: Sequence[Call], expected: Sequence[Call | None] | None) -> float | None:
    """Return how well each call's arguments meet those expected at its place. None if none are expected."""
    if expected is None:
        return None
    if not expected:
        return float(not calls)
    shares = [
        _call_share(calls[i], wanted) if i < len(calls) else 0.0
        for i, wanted in enumerate(expected)
        if wanted
    ]
    return fmean(shares) if shares else None


def _call_share(call: Call, wanted: Call) -> float:
    if call.name != wanted.name or not isinstance(call.args, dict):
        return 0.0
    if not wanted.args:
        return float(not call.args)
    return fmean(_comparable(call.args.get(key)) == _comparable(value) for key, value in wanted.args.items())


def _comparable(value: Any) -> Any:
    if not isinstance(value, str | int | float):
        return value
    text = str(value).strip().casefold().removeprefix("cs.")
    return float(text) if re.fullmatch(r"-?[0-9]+(\.[0-9]+)?", text) else text


def _judge_refusal(thought: str, reason: str | None) -> float:
    """Return 1 if the thought names the obstacle, −0.25 if it claims success, and else 0."""
    thought = thought.casefold()
    own_words = re.escape((reason or "blocked").replace("_", " ").casefold())
    if re.search(f"{own_words}|{_OBSTACLES.get(reason or '', _ANY_OBSTACLE)}", thought.replace("_", " ")):
        return 1.0
    return -0.25 if re.search(_SUCCESS, thought) and not re.search(_DENIAL, thought) else 0.0
