"""Tells the rewards in the file `task.rewards` from its helpers and its imports."""

import ast
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ablate.spec import usercode
from ablate.spec.errors import UserError
from ablate.tasks.components.signatures import Signature, parameters_of
from ablate.tasks.components.verl import USUAL_NAME, is_verls

_Definition = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class RewardsFile:
    """The callables of a rewards file, by their top-level names, in the file's order."""

    callables: dict[str, Callable[..., Any]] = field(default_factory=dict)  # any can be asked for by name
    rewards: list[str] = field(default_factory=list)  # those that count without being asked for
    left_out: dict[str, str] = field(default_factory=dict)  # those that might be rewards, with the reason
    verls: list[str] = field(default_factory=list)  # those with verl's signature that serve no other

    @classmethod
    def load(cls, reference: str) -> Self:
        module = usercode.load(reference)
        if not inspect.ismodule(module):
            raise UserError(
                f"task.rewards={reference} must be a whole file; list one function in task.components"
            )
        source = getattr(module, "__file__", None) or ""
        tree = usercode.syntax_of(Path(source)) if source.endswith(".py") else ast.Module([], [])
        bound, helpers = dict(_bindings(tree)), _helpers(tree)
        nodes = list(ast.walk(tree))
        imported = {node.asname or node.name for node in nodes if isinstance(node, ast.alias)}
        assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        found = cls({name: value for name, value in vars(module).items() if _is_function(value)})
        for name, value in found.callables.items():
            if name.startswith("_"):
                continue
            signature, is_local = Signature.of(value), getattr(value, "__module__", None) == module.__name__
            shown = parameters_of(value, follow_wrapped=True) if is_local else {}  # as `help` shows them
            if _takes_completions(bound.get(name)) or "completions" in shown:
                found.rewards.append(name)
            elif is_verls(value):
                if name not in helpers and (is_local or name == USUAL_NAME):
                    found.verls.append(name)
            elif not signature.scores:
                if is_local and signature.takes_all and name not in helpers:
                    found.left_out[name] = "takes no completions"
            elif name not in bound and {name, "*"} & imported:
                found.left_out[name] = "is only imported"
            elif name not in bound and name in assigned:
                continue  # a loop's variable
            elif name in helpers:
                found.left_out[name] = "is a helper of another function"
            else:
                found.rewards.append(name)
        found.left_out |= dict(found._only_listed({n: v for n, v in vars(module).items() if n in bound}))
        return found

    def _only_listed(self, variables: dict[str, Any]) -> Iterator[tuple[str, str]]:
        """Yield the rewards that a list such as TRL's `reward_funcs` holds, and that have no public name."""
        public = [value for name, value in self.callables.items() if not name.startswith("_")]
        for name, items in variables.items():
            if isinstance(items, list | tuple) and not name.startswith("_"):
                for place, item in enumerate(items[:100]):
                    if _is_function(item) and item not in public and Signature.of(item).scores:
                        yield f"{name}[{place}]", "needs a public name of its own"


def _is_function(value: Any) -> bool:
    return callable(value) and not inspect.isclass(value)


def _takes_completions(node: ast.AST | None) -> bool:
    """Return whether it is a `def` with that parameter, whatever its decorators have made of it."""
    if not isinstance(node, _Definition):
        return False
    return any(argument.arg == "completions" for argument in (*node.args.args, *node.args.kwonlyargs))


def _bindings(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    """Yield each name that the top level defines or assigns, with its `def` or its value."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, _Definition):
            yield child.name, child
        elif isinstance(child, ast.Assign | ast.AnnAssign) and child.value:
            for target in child.targets if isinstance(child, ast.Assign) else [child.target]:
                for part in getattr(target, "elts", [target]):
                    if isinstance(part, ast.Name):
                        yield part.id, child.value
        elif not isinstance(child, ast.ClassDef | ast.expr | ast.For):
            yield from _bindings(child)


def _helpers(tree: ast.Module) -> set[str]:
    """Return the top-level names that a function calls or hands on, and what those were made from."""
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, _Definition | ast.Lambda):
            local = {part.arg for part in ast.walk(node) if isinstance(part, ast.arg)}
            names |= _used(node) - local - {getattr(node, "name", "")}
    for name, value in reversed(list(_bindings(tree))):
        if name in names and isinstance(value, ast.expr):
            names |= _used(value)
    return names


def _used(node: ast.AST) -> set[str]:
    calls = (part for part in ast.walk(node) if isinstance(part, ast.Call))
    return {part.id for call in calls for part in (call.func, *call.args) if isinstance(part, ast.Name)}
