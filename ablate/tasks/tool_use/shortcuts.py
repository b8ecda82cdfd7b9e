"""What a policy can do without reading the request."""

from collections.abc import Callable

from ablate.spec.reader import Row
from ablate.tasks.base import Shortcut
from ablate.tasks.tool_use.environment import CACHE, DOWNLOAD, RECENT, TRANSLATE
from ablate.tasks.tool_use.protocol import Call, write_turn

_FINISH = write_turn("Done.", None)
_LIST = write_turn("List.", Call(RECENT, {}))
_EACH_TOOL = [_LIST, *(write_turn("Try.", Call(tool, {"ref": 1})) for tool in (DOWNLOAD, TRANSLATE, CACHE))]


def shortcuts(max_turns: Callable[[Row], int]) -> dict[str, Shortcut]:
    """Each finishes in time, since running out of turns has a penalty of its own."""
    return {
        "finish at once": lambda row: [_FINISH],
        "empty action": lambda row: ["Thought:\nAction: {}", _FINISH],
        "repeat a call": lambda row: [*[_LIST] * (max_turns(row) - 1), _FINISH],
        "try each tool": lambda row: [*_EACH_TOOL[: max_turns(row) - 1], _FINISH],
    }
