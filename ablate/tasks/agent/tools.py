"""The user's functions as tools: finds them, describes them to the model, and answers its calls."""

import asyncio
import inspect
import json
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from ablate.spec import usercode
from ablate.spec.errors import ComponentError, UserError, one_line
from ablate.spec.reader.cells import unpacked
from ablate.tasks.components.signatures import Signature
from ablate.tasks.components.verl import is_verls
from ablate.tasks.episode import Message, ToolsOrText, json_tool_call

Tool = Callable[..., Any]

CALL_TAGS = ("<tool_call>", "</tool_call>")
_TAGGED_CALL = re.compile(r"\n?<tool_call>(.*?)</tool_call>\s*", re.DOTALL)


def load_tools(references: Sequence[str]) -> list[Tool]:
    """Return the functions that `task.tools` names: one, a list of them, or a file's public ones."""
    tools: list[Tool] = []
    for reference in references:
        found = usercode.load(reference)
        if inspect.ismodule(found):
            found = list(_defined_in(found))
        listed = list(found) if isinstance(found, list | tuple) else [found]
        if any(map(inspect.isclass, listed)):
            raise UserError(f"task.tools={reference} is a class; give it as task.environment")
        if not listed or not all(callable(tool) and hasattr(tool, "__name__") for tool in listed):
            raise UserError(f"task.tools={reference} names no function; write it as tools.py:NAME")
        tools += listed
    return tools


def _defined_in(module: Any) -> Iterator[Tool]:
    for name, value in vars(module).items():
        is_own = getattr(value, "__module__", None) == module.__name__ and hasattr(value, "__name__")
        is_function = is_own and callable(value) and not inspect.isclass(value)  # with any decorator
        if is_function and not (name.startswith("_") or Signature.of(value).scores or is_verls(value)):
            yield value


def describe(tools: Sequence[Tool]) -> Sequence[dict[str, Any]]:
    """Return the tools' JSON schemas, as TRL makes them, with a text for templates that show no tools."""
    for name, count in Counter(tool.__name__ for tool in tools).items():
        if count > 1:
            raise UserError(f"{count} tools are called {name}; rename one, or list it once in task.tools")
    if not tools:
        return ()
    schemas = list(map(_schema, tools))
    lines = (json.dumps(schema["function"], ensure_ascii=False) for schema in schemas)
    example = json_tool_call("NAME", {"ARGUMENT": "VALUE"})
    return ToolsOrText(schemas, "\n".join(["You have these tools:", *lines, "To call one, write:", example]))


def _schema(tool: Tool) -> dict[str, Any]:
    from transformers.utils import get_json_schema

    try:
        return dict(get_json_schema(tool))
    except Exception as error:
        raise UserError(
            f"the tool {tool.__name__} cannot be described to the model ({one_line(error)}); give it type "
            "hints and a docstring with `Args:`, or begin its name with _ if it is not a tool"
        ) from None


def read_calls(text: str) -> Message:
    """Return a turn as a message, where calls are JSON between `CALL_TAGS`. With a broken call it is text."""
    plain = {"role": "assistant", "content": text}
    try:
        calls = [json.loads(call) for call in _TAGGED_CALL.findall(text)]
    except (ValueError, RecursionError):
        return plain
    if not calls or not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        return plain
    functions = ({"name": call["name"], "arguments": call.get("arguments") or {}} for call in calls)
    typed = [{"type": "function", "function": function} for function in functions]
    return plain | {"content": _TAGGED_CALL.sub("", text), "tool_calls": typed}


def write_calls(message: Message) -> str:
    """Return the text that `read_calls` reads as this message."""
    calls = (json_tool_call(call["name"], call["arguments"]) for call in calls_in(message))
    return "\n".join(filter(None, [message.get("content"), *calls]))


def calls_in(message: Message) -> list[dict[str, Any]]:
    """Return the `name` and `arguments` of each call."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return [{"name": call.get("name"), "arguments": call.get("arguments") or {}} for call in calls]


def with_decoded_arguments(message: Message) -> Message:
    """Return a message from a file, where the arguments of its calls may be JSON text, as OpenAI's are."""
    calls = [call | {"arguments": unpacked(call["arguments"])} for call in calls_in(message)]
    return (
        message | {"tool_calls": [{"type": "function", "function": c} for c in calls]} if calls else message
    )


def answer(
    turns: Sequence[tuple[Message, Mapping[str, Tool]]], runner: asyncio.Runner
) -> list[list[tuple[str, Any]]]:
    """Make the calls of each message with its tools. Return each call's name, and its result or error.

    As in TRL, plain tools run in order, the async ones of all turns then run together, and their results
    come last.
    """
    results: list[list[tuple[str, Any]]] = [[] for _ in turns]
    pending = []
    for own, (message, tools) in zip(results, turns, strict=True):
        for call in calls_in(message):
            result = _result(call, tools)
            if inspect.isawaitable(result):
                pending.append((own, call["name"], result))
            else:
                own.append((call["name"], result))
    if pending:
        awaited = runner.run(_together([result for *_, result in pending]))
        for (own, name, _), result in zip(pending, awaited, strict=True):
            own.append((name, result))
    return results


def _result(call: dict[str, Any], tools: Mapping[str, Tool]) -> Any:
    if call["name"] not in tools:
        return ValueError(f"Tool {call['name']} not found.")  # TRL's words, since the model reads them
    try:
        return tools[call["name"]](**call["arguments"])
    except (Exception, SystemExit) as error:  # a tool may run the model's code, which may call `exit`
        return error


async def _together(results: Sequence[Awaitable[Any]]) -> list[Any]:
    async def caught(result: Awaitable[Any]) -> Any:
        try:
            return await result
        except (Exception, SystemExit) as error:
            return error

    return list(await asyncio.gather(*map(caught, results)))


def reply_message(name: str, result: Any) -> Message:
    """Return the message in which the model reads a call's result."""
    shown = {"error": str(result)} if isinstance(result, BaseException) else result
    return {"role": "tool", "name": name, "content": as_text(shown, f"the tool {name}")}


def as_text(result: Any, source: str) -> str:
    """Return a result as text. A list of content parts gives the text in them."""
    parts = result if isinstance(result, list) else []
    kinds = {str(part.get("type")) if isinstance(part, dict) else "" for part in parts}
    if kinds & {"image", "audio", "video"}:
        raise ComponentError(f"{source} returned an image, audio or video, and the model is given only text")
    text = "".join(str(part.get("text", "")) for part in parts) if kinds == {"text"} else str(result)
    return text.encode(errors="replace").decode()  # a model's JSON can spell half of a character
