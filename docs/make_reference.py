"""Writes docs/reference.md from the docstrings of the public API: `make reference`.

A field is described under `Attributes:`, or by the comment at the end of its line or directly above it.
A line `# --- Title ---` starts a group of members.
"""

import ast
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path

import ablate
import ablate.tasks
from ablate.report.frames import Results
from ablate.spec.schema import Role
from ablate.tasks.episode import ToolsOrText

PAGE = Path(__file__).with_name("reference.md")
UNDOCUMENTED = "(no docstring)"
OPENING = """\
# Python reference

<!-- Made by `make reference`. To change this page, edit the docstrings. -->
<!-- fmt:off -->

All that a program may import from `ablate`. [Another page](own-task.md) shows how to write a task.
In signatures, a `Row` is a dict by column, and `Scores` is a dict of floats or None by name."""

Function = ast.FunctionDef | ast.AsyncFunctionDef


def page() -> str:
    """Return the whole page, as Markdown."""
    studies = {f"ablate.{name}": getattr(ablate, name) for name in ablate.__all__}
    studies = dict(sorted(studies.items(), key=lambda entry: inspect.isclass(entry[1])))
    studies["Results"] = Results
    names = sorted(ablate.tasks.__all__, key=lambda name: name != "Task")
    tasks = {f"ablate.tasks.{name}": getattr(ablate.tasks, name) for name in names}
    tasks |= {f"{kind.__module__}.{kind.__name__}": kind for kind in (ToolsOrText, Role)}

    parts = [OPENING]
    for title, entries in {"Studies": studies, "Tasks": tasks}.items():
        parts.append(f"## {title}")
        for path, value in entries.items():
            parts += [f"### `{path}`", *_entry(path.rpartition(".")[2], value)]
    return "\n\n".join(parts) + "\n"


def _entry(name: str, value: object) -> list[str]:
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return _alias(name)
    source = inspect.getsource(value)
    (node,) = ast.parse(source).body
    if isinstance(node, Function):
        return [_signature(node), *_docstring(node)]
    return [*_docstring(node), *_members(node, source.splitlines())]


def _alias(name: str) -> list[str]:
    """Return the definition of a type alias and its comment. The alias itself does not know its module."""
    for module in [module for path, module in sys.modules.items() if path.startswith("ablate.")]:
        found = re.search(rf"^({name} = .*)  # (.*)", inspect.getsource(module), re.MULTILINE)
        if found:
            return [f"`{found[1]}`: {found[2]}."]
    return [UNDOCUMENTED]


def _members(node: ast.ClassDef, lines: list[str]) -> Iterator[str]:
    end, described = node.lineno, "Attributes:" in (ast.get_docstring(node) or "")
    for member in node.body:
        for title in re.findall(r"# --- (.*) ---", "\n".join(lines[end : member.lineno])):
            yield f"#### {title}"
        end = member.end_lineno
        if isinstance(member, Function):
            is_constructor = member.name == "__init__" and ast.get_docstring(member)
            if is_constructor or not member.name.startswith("_"):
                yield _signature(member)
                yield from _docstring(member)
        elif isinstance(member, ast.Assign | ast.AnnAssign) and not described:
            declared, comment = ast.unparse(member), lines[end - 1].partition("  # ")[2]
            above = re.fullmatch(r" +# (?!---)(.*)", lines[member.lineno - 2])
            if not comment and above:
                comment = above[1]
            if not declared.startswith(("_", "model_config")):
                yield f"- `{declared}`: {comment}" if comment else f"- `{declared}`"


def _signature(node: Function) -> str:
    returns = ast.unparse(node.returns).strip("'") if node.returns else "None"
    if any("property" in ast.unparse(decorator) for decorator in node.decorator_list):
        return f"**`{node.name}`**`: {returns}`"
    arguments = re.sub(r"^(self|cls)\b(, )?", "", ast.unparse(node.args))
    return f"**`{node.name}`**`({arguments}) -> {returns}`"


def _docstring(node: ast.ClassDef | Function) -> Iterator[str]:
    """Yield the paragraphs. An `Example:` or `>>>` becomes code, and a section such as `Args:` a list."""
    for paragraph in re.split(r"\n\n(?=\S)", ast.get_docstring(node) or UNDOCUMENTED):
        title, _, body = paragraph.partition("\n")
        body = textwrap.dedent(body)
        if title.startswith(">>>"):
            yield _code(paragraph)
        elif title in ("Example:", "Examples:"):
            yield _code(body)
        elif re.fullmatch(r"\w+:", title):
            yield f"{title}\n\n" + re.sub(r"(?m)^(?=\S)", "- ", re.sub(r"(?m)^([\w*]+):", r"`\1`:", body))
        else:
            yield paragraph


def _code(text: str) -> str:
    if text.startswith(">>>"):  # what is printed becomes a comment
        text = re.sub(r"(?m)^(>>>|\.\.\.) ?", "", re.sub(r"(?m)^(?!>>>|\.\.\.)(?=.)", "# ", text))
    return f"```python\n{text}\n```"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
