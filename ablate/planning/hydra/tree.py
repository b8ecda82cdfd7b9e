"""Applies overrides to a composed config, with Hydra's rules for `+`, `++` and `~`."""

import copy
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from ablate.planning.hydra.overrides import Change
from ablate.spec.errors import UserError, suggest
from ablate.spec.schema import flatten

Tree = dict[str, Any]

# Below these keys, names are the user's to choose, or are checked later: they need no `+`.
OPEN = (
    *("reward.weights.", "train.trl.", "task.components.", "eval.benchmarks.", "eval.lm_eval."),
    *("model.lora.", "model.chat_template_kwargs.", "launcher.sbatch.", "launcher.cpu_sbatch."),
    *("launcher.services.", "reward.gates.", "advantage.args.", "task.column_types."),
    "task.generators.",
    *("reward.control", "train.refill_groups"),  # a stored config, from which a fork starts, lacks them
)
_MISSING = object()


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> Tree:
    """Return a copy of `base` with `over` merged into it, mapping by mapping."""
    result = copy.deepcopy(dict(base))
    for key, value in over.items():
        both = isinstance(result.get(key), dict) and isinstance(value, dict)
        result[key] = merged(result[key], value) if both else copy.deepcopy(value)
    return result


def select(tree: Any, key: str, default: Any = None) -> Any:
    for part in key.split("."):
        if isinstance(tree, list) and part.isdigit() and int(part) < len(tree):
            tree = tree[int(part)]
        elif isinstance(tree, dict) and part in tree:
            tree = tree[part]
        else:
            return default
    return tree


def apply(tree: Tree, change: Change) -> None:
    """Apply one override to `tree` in place, or raise `UserError`."""
    key, current = change.key, select(tree, change.key, _MISSING)
    must_exist = change.action == "delete" or (change.action == "set" and not key.startswith(OPEN))
    if must_exist and current is _MISSING:
        raise UserError(f"unknown key {key}; {_closest_key(tree, key)}")
    occupied = current is not _MISSING and current is not None and not isinstance(change.value, dict | list)
    if change.action == "add" and occupied and not key.startswith(OPEN):
        raise UserError(f"{change}: {key} exists already; leave out the +")
    if change.action == "delete" and change.value not in (None, current):
        raise UserError(f"{change}: {key} is {current}; write ~{key}")

    names = select(tree, "task.generators") if key.startswith("task.generators.") else None
    if names and isinstance(names, str | list) and not key.split(".")[2].isdigit():
        # Generators that were given as bare names gain settings, and none of them is lost.
        tree["task"]["generators"] = {str(n): {} for n in ([names] if isinstance(names, str) else names)}

    *parents, name = key.split(".")
    node: Any = tree
    for part in parents:
        place = int(part) if isinstance(node, list) and part.isdigit() else part
        if isinstance(node, dict) and not isinstance(node.get(part), dict | list):
            text = node[part] if isinstance(node.get(part), str) else ""
            if change.action == "set" and text.startswith("${") and not key.startswith("task.components."):
                raise UserError(f"{change}: {part} is {text} as a whole; change the key that it refers to")
            # A component given as a bare path gains options.
            node[part] = {"function": text} if text and key.startswith("task.components.") else {}
        node = _child(node, place, key)
    last = int(name) if isinstance(node, list) and name.isdigit() else name
    if isinstance(node, list):
        _child(node, last, key)
    if change.action == "delete":
        del node[last]
    else:
        both = isinstance(current, dict) and isinstance(change.value, dict)
        node[last] = merged(current, change.value) if both else copy.deepcopy(change.value)


def _child(node: Any, place: int | str, key: str) -> Any:
    try:
        return node[place]
    except (IndexError, TypeError):
        raise UserError(f"{key}: the list has no item {place}; give the whole list") from None


def _closest_key(tree: Tree, key: str) -> str:
    parent, _, name = key.rpartition(".")
    siblings = select(tree, parent) if parent else tree
    elsewhere = [known for known in flatten(tree) if known.endswith(f".{name}")]
    hint = suggest(name, siblings) if isinstance(siblings, dict) else ""
    if hint.endswith("?"):
        return hint.replace("mean ", f"mean {parent}." if parent else "mean ")
    if elsewhere:
        return f"did you mean {elsewhere[0]}?"
    meant = get_close_matches(f"{parent}.", OPEN, n=1, cutoff=0.9)
    if siblings is None and meant:
        return f"did you mean {meant[0]}{name}?"
    hint = suggest(key, flatten(tree))
    if hint.endswith("?"):
        return hint
    if parent and isinstance(siblings, dict):
        return f"{parent} has {', '.join(siblings)}"
    return "see `ablate --help`"
