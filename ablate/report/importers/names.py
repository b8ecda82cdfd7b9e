"""Arm, seed, step and benchmark, from the names of files and folders."""

import re
from dataclasses import dataclass, fields, replace

from ablate.spec.errors import UserError, suggest

STEP_FOLDER = re.compile(r"(?:global_)?(?:step|checkpoint|ckpt)[_-]?(\d+)", re.IGNORECASE)
_SEED_FOLDER = re.compile(r"(?:seed[_=-]?|s)(\d+)", re.IGNORECASE)
_RUN = re.compile(r"(.+)[_-](?:seed[_=-]?|s)(\d+)", re.IGNORECASE)
_INNER_SEED = re.compile(r"(?:^|[_,-])seed[_=-]?(\d+)(?=[_,-]|$)", re.IGNORECASE)
_FIELDS = {"arm": r"[^/]+?", "seed": r"\d+", "step": r"\d+", "dataset": r"[^/]+?"}


@dataclass(frozen=True)
class Place:
    """Whose result something is. None where it is not known."""

    arm: str | None = None
    seed: int | None = None
    step: int | None = None
    dataset: str | None = None
    repeat: int | None = None

    def over(self, fallback: "Place") -> "Place":
        known = {f.name: value for f in fields(self) if (value := getattr(self, f.name)) is not None}
        return replace(fallback, **known)


def run_place(parts: list[str], default_arm: str) -> Place:
    """From folder names such as `f1_s42/step_10` or `f1/seed42/checkpoint-10`."""
    arm, seed, step = [], None, None
    for part in parts:
        if match := STEP_FOLDER.fullmatch(part):
            step = int(match[1])
        elif match := _SEED_FOLDER.fullmatch(part):
            seed = int(match[1])
        elif match := _RUN.fullmatch(part):
            arm.append(match[1])
            seed = int(match[2])
        elif match := _INNER_SEED.search(part):  # `seed1_f1`, or Hydra's `reward=f1,seed=1`
            arm.append((part[: match.start()] + part[match.end() :]).strip("_,-"))
            seed = int(match[1])
        else:
            arm.append(part)
    if arm:
        return Place("/".join(arm), seed, step)
    match = _RUN.fullmatch(default_arm)
    return Place(None, seed, step).over(Place(match[1], int(match[2])) if match else Place(default_arm))


class Pattern:
    """A template for paths below the source, such as `{arm}/run-{seed}/*/ckpt{step}`."""

    def __init__(self, template: str) -> None:
        pieces = re.split(r"\{([^{}]*)\}", template.removeprefix("./").strip("/"))
        names = pieces[1::2]
        if not names:
            raise UserError(
                f"--pattern {template}: names nothing; write it like {{arm}}/run{{seed}}/ckpt{{step}}"
            )
        expression = _literal(pieces[0])
        for index, (name, literal) in enumerate(zip(names, pieces[2::2], strict=True)):
            if name not in _FIELDS:
                raise UserError(f"--pattern {template}: unknown field {{{name}}}; {suggest(name, _FIELDS)}")
            expression += f"(?P={name})" if name in names[:index] else f"(?P<{name}>{_FIELDS[name]})"
            expression += _literal(literal)
        # It may stop at a folder, or before the file's suffix.
        self._expression = re.compile(rf"(?:^|/){expression}(?:/|(?:\.[A-Za-z]+)?$)")

    def place(self, path: str) -> Place | None:
        if not (match := self._expression.search(path)):
            return None
        found = match.groupdict()
        seed, step = (int(found[name]) if name in found else None for name in ("seed", "step"))
        return Place(found.get("arm"), seed, step, found.get("dataset"))

    def reaches_into(self, path: str) -> bool:
        """Whether the template accounts for the name of the folder that holds the file."""
        match = self._expression.search(path)
        return match is not None and "/" not in path[match.end() :]


def _literal(text: str) -> str:
    return re.escape(text).replace(r"\*", "[^/]*")
