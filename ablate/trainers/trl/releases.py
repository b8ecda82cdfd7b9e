"""Decides whether the installed releases of TRL and transformers can be trusted to train rightly.

One that has not been tried is compared with `parts.json`, which describes the newest that has:

| Key | It holds | A difference |
|---|---|---|
| `used` | The required parameters of each name in `compat.py`, or null for an attribute | is refused |
| `watched` | A fingerprint of those methods, of the loss, and of the defaults of `train.trl` | is warned of |

A part is named as `pkgutil.resolve_name` takes it, such as `trl:GRPOConfig.beta`.
"""

import inspect
import json
import pkgutil
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from ablate.report.units import listed
from ablate.spec.errors import UserError, one_line
from ablate.spec.ids import digest
from ablate.spec.plan import Notice
from ablate.spec.version import install_hint, library_versions
from ablate.trainers.trl.fields import Fields

TRIED = {"trl": ("1.17", "1.20"), "transformers": ("5.24", "5.25", "5.26", "5.27")}
PARTS = Path(__file__).with_name("parts.json")
_DRIVERS = ("ablate.trainers.trl.grpo", "ablate.trainers.trl.sft")


def check_releases() -> Iterator[Notice]:
    """Yield a warning for an untried release that may train otherwise. Raise `UserError` if it cannot train.

    With releases that have been tried, this imports neither library.
    """
    versions = library_versions()
    untried = [library for library, minors in TRIED.items() if _minor(versions[library]) not in minors]
    if not untried:
        return
    releases = listed(f"{library} {versions[library]}" for library in untried)
    fix = install_hint(*(f"{library}=={TRIED[library][-1]}.*" for library in untried))
    recorded = json.loads(PARTS.read_text(encoding="utf-8"))
    used, watched = (
        {part: was for part, was in recorded[key].items() if re.split("[.:]", part)[0] in untried}
        for key in ("used", "watched")
    )
    try:
        for driver in _DRIVERS:
            import_module(driver)
        faults = [fault for part, parameters in used.items() if (fault := _fault(part, parameters))]
    except (ImportError, AttributeError, RuntimeError) as error:  # TRL's lazy imports raise the last
        faults = [one_line(error)]
    if faults:
        raise UserError(f"ablate cannot train with {releases}: {listed(faults, most=3)}; {fix}")

    changed = [part.partition(":")[2] for part, was in watched.items() if fingerprint(part) != was]
    if changed:
        found = f"results may differ, since it changes {listed(changed, most=4)}"
    elif "trl" in untried:  # all of its trainer bears on the objective, and only some is watched
        found = "the parts that ablate relies on are unchanged"
    else:
        return
    message = f"ablate has not been tried with {releases}: {found}; to use a tested release, {fix}"
    yield Notice(code="untried_release", message=message)


def refuse_old_objectives(trl: Fields) -> None:
    """Raise `UserError` for an objective that TRL computes in another way before 1.20."""
    found = library_versions()["trl"]
    if tuple(map(int, _minor(found).split("."))) >= (1, 20):
        return
    fix = install_hint("trl>=1.20")
    by_sequence = trl.get("importance_sampling_level") == "sequence"
    if by_sequence and trl.get("beta") and trl.get("use_bias_correction_kl", True):
        raise UserError(
            f"train.trl.importance_sampling_level=sequence: trl {found} weighs each token's KL term by the "
            f"ratio of its whole sequence, which biases it; {fix}"
        )
    if trl.get("loss_type") == "vespo" and trl.get("vllm_importance_sampling_mode") == "token_mask":
        raise UserError(
            f"train.trl.vllm_importance_sampling_mode=token_mask: under vespo, trl {found} drops a whole "
            f"episode for one masked token; {fix}"
        )


def required_parameters(part: str) -> list[str] | None:
    """Return the parameters without a default of a function, or None for anything else."""
    function = getattr(*_owner_and_name(part), None)
    if not callable(function):
        return None
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and not str(p).startswith("*")]


def fingerprint(part: str) -> str | None:
    """Return a digest of a function's code, without its lines of comment, or else the value as text."""
    owner, name = _owner_and_name(part)
    if not hasattr(owner, name):
        return None
    value = getattr(owner, name)
    if not callable(value):
        return str(value)
    return digest(re.sub(r"(?m)^\s*#.*", "", inspect.getsource(value)).split())


def _fault(part: str, parameters: list[str] | None) -> str | None:
    """Return what keeps ablate from using a part that had these required parameters."""
    owner, name = _owner_and_name(part)
    shown, now = part.partition(":")[2], required_parameters(part)
    if now != parameters:
        return f"{shown} is gone" if now is None else f"{shown} takes ({', '.join(now)})"
    # An override that the library no longer calls would be skipped without an error.
    places = owner.__mro__[:-1] if inspect.isclass(owner) else [owner]
    sources = (inspect.getsource(import_module(getattr(p, "__module__", p.__name__))) for p in places)
    use = re.compile(rf"\.{name}\b" if inspect.isclass(owner) else rf"(?<!def )\b{name}[.(]")
    return None if any(map(use.search, sources)) else f"{shown} is no longer used"


def _owner_and_name(part: str) -> tuple[Any, str]:
    module, _, path = part.partition(":")
    owner, _, name = path.rpartition(".")
    return pkgutil.resolve_name(f"{module}:{owner}"), name


def _minor(version: str) -> str:
    return ".".join(re.findall(r"\d+", version)[:2])
