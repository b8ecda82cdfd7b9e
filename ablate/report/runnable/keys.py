"""Finds keys and passwords in the files that an export would share."""

import ast
import io
import re
import tokenize
from collections.abc import Collection, Iterator

from ablate.spec.secrets import HIDDEN, is_key, is_key_variable, starred

_SHORTEST_KEY = 8
_BYTES = "latin-1"  # one character for each byte, whatever the file's encoding
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]{1,80})["']?[ \t]*[:=][ \t]*(?:"([^"\n]+)"|'([^'\n]+)'|(\S+)[ \t\r]*$)""", re.M
)
_LOOKUPS = ("get", "getenv", "setdefault", "putenv")


def without_keys(source: bytes, keys: Collection[str]) -> tuple[bytes, list[int]]:
    """Return Python source with `(hidden)` for each key in a string or comment, and those lines' numbers."""
    text = source.decode(errors="surrogateescape")
    try:
        named = set(_named_keys(ast.parse(source)))
        tokens = list(tokenize.generate_tokens(io.StringIO(text, newline="").readline))
    except (SyntaxError, ValueError, tokenize.TokenError):
        named, tokens = set(), []
    covered = list(starred(text, [*keys, *(value for value in named if len(value) >= _SHORTEST_KEY)]))
    starts = [0]
    for line in io.StringIO(text, newline=""):
        starts.append(starts[-1] + len(line))
    for token in (token for token in tokens if token.string):
        start = starts[token.start[0] - 1] + token.start[1]
        end, inner = start + len(token.string), token.string.strip("\"'")
        if token.type in (tokenize.NAME, tokenize.NUMBER, tokenize.OP):  # as in `api_key=key1`
            covered[start:end] = token.string
        elif token.type == tokenize.STRING and inner in named:
            covered[start:end] = token.string.replace(inner, "*" * len(inner))
    marks = "".join("x" if new != old else " " for new, old in zip(covered, text, strict=True))
    spans = [match.span() for match in re.finditer("x+", marks)]
    lines = sorted({text.count("\n", 0, start) + 1 for start, _ in spans})
    for start, end in reversed(spans):
        text = text[:start] + HIDDEN + text[end:]
    return text.encode(errors="surrogateescape"), lines


def holds_key(content: bytes, keys: Collection[str], name: str) -> bool:
    """Return whether the file `name` holds one of `keys`, or what is written or named like a key."""
    text = content.decode(_BYTES)
    if starred(text, [key.encode(errors="surrogateescape").decode(_BYTES) for key in keys]) != text:
        return True
    if name.lower().endswith((".csv", ".tsv")):
        header = re.findall(r"[\w .-]+", text.partition("\n")[0])
        return any(is_key(column.strip().replace(" ", "_"), "any1") for column in header)
    if name.lower().endswith((".jsonl", ".ndjson")):  # a row's text may quote code, and its keys recur
        text = text.partition("\n")[0]
    return any(_is_key(found[0], "".join(found[1:])) for found in _SETTING.findall(text))


def _is_key(name: str, value: str) -> bool:
    if is_key(name, value):
        return True
    return len(value) >= _SHORTEST_KEY and " " not in value and is_key_variable(name, value)


def _named_keys(tree: ast.AST) -> Iterator[str]:
    """Yield the strings that the code gives a name like `API_KEY` or `password`."""
    for node in ast.walk(tree):
        for target, value in _bindings(node):
            name = target if isinstance(target, str) else _name_of(target)
            if (
                isinstance(value, ast.Constant)
                and isinstance(value.value, str)
                and _is_key(name, value.value)
            ):
                yield value.value


def _bindings(node: ast.AST) -> list[tuple[ast.AST | str | None, ast.AST | None]]:
    match node:
        case ast.Assign():
            return [(target, node.value) for target in node.targets]
        case ast.AnnAssign():
            return [(node.target, node.value)]
        case ast.keyword():
            return [(node.arg, node.value)]
        case ast.Dict():
            return list(zip(node.keys, node.values, strict=True))
        case ast.arguments():
            positional = zip(reversed(node.posonlyargs + node.args), reversed(node.defaults), strict=False)
            pairs = [*positional, *zip(node.kwonlyargs, node.kw_defaults, strict=True)]
            return [(argument.arg, default) for argument, default in pairs]
        case ast.Call(args=[name, value]) if _name_of(node.func) in _LOOKUPS:
            return [(name, value)]
    return []


def _name_of(node: ast.AST | None) -> str:
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name) | ast.Constant(value=str(name)):
            return name
        case ast.Subscript():
            return _name_of(node.slice)
    return ""
