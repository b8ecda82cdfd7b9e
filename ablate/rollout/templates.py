"""Finds what a chat template leaves out of a dialogue. Many drop what they do not know without a word."""

import json
from typing import Any

from ablate.tasks.episode import Message

_REASONING = ("reasoning_content", "reasoning", "thinking")


def marked(messages: list[Message]) -> list[Message]:
    """Return a dialogue of the same shape, with a distinct mark in place of each text."""
    return [_marked(message, f"mark{number}x") for number, message in enumerate(messages)]


def _marked(message: Message, mark: str) -> Message:
    content = message.get("content")
    if isinstance(content, list):
        content = [
            part | {"text": f"{mark}{place}x"} if _is_text(part) else part
            for place, part in enumerate(content)
        ]
    elif isinstance(content, str) and content.strip():
        content = f"{mark}text"
    return message | {"content": content} if "content" in message else message


def lost_message(stand_in: list[Message], text: str) -> tuple[str, str] | None:
    """Return the role of a `marked` message that its rendered `text` lacks, and what became of it."""
    for message in stand_in:
        role, content = str(message["role"]), message.get("content")
        if isinstance(content, list):
            if not all(map(_is_text, content)):
                return role, "cannot show the part that is not text in"
            if any(repr(part) in text or json.dumps(part) in text for part in content):
                return role, "prints as raw data the list of parts in"
        parts = _texts(message) + _called(message)
        if parts and not any(part in text for part in parts):
            return role, "leaves out"
    return None


def lost_text(messages: list[Message], text: str) -> bool:
    """Return whether the rendered `text` lacks some of what the messages say. White space is ignored."""
    for message in messages:
        reasoning = [message[key] for key in _REASONING if isinstance(message.get(key), str)]
        for part in (*_texts(message), *_called(message), *reasoning):
            spellings = (part, json.dumps(part, ensure_ascii=False)[1:-1])
            if part not in text and not any(_dense(spelled) in _dense(text) for spelled in spellings):
                return True
    return False


def _texts(message: Message) -> list[str]:
    content = message.get("content")
    texts = [part["text"] for part in content if _is_text(part)] if isinstance(content, list) else [content]
    return [text for text in texts if isinstance(text, str) and text.strip()]


def _called(message: Message) -> list[str]:
    """Return the names of the tools that a message calls."""
    calls = [call.get("function", call) for call in message.get("tool_calls") or () if isinstance(call, dict)]
    return [call["name"] for call in calls if isinstance(call, dict) and isinstance(call.get("name"), str)]


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)


def _dense(text: str) -> str:
    return "".join(text.split())
