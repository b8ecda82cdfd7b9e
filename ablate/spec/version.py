"""Versions: of ablate, of the files that it writes, and of the libraries that it needs."""

import shlex
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError

__version__ = "0.2.0"

FORMAT = 1

_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "tokenizers")
# These repeat pyproject.toml, which a checkout on PYTHONPATH has no metadata of. A test keeps them equal.
DRIVEN = ("trl>=1.17", "transformers>=5.24,!=5.25.0")  # an older one could train wrongly in silence
EXTRAS = {
    "deepspeed": "deepspeed>=0.19.3",
    "dense": "faiss-cpu>=1.11",
    "linear-attention": "flash-linear-attention>=0.5",
    "lm-eval": "lm-eval>=0.4.13",
    "qlora": "bitsandbytes>=0.48",
    "reasoning-gym": "reasoning-gym>=0.1.25",
    "vllm": "vllm>=0.30",
    "wandb": "wandb>=0.22",
}
# An extra is looked for by its module, since FAISS is distributed under several names.
_MODULES = {"dense": "faiss", "linear-attention": "fla", "qlora": "bitsandbytes"}


def require_known_format(path: Path, content: Any) -> None:
    found = content.get("format", FORMAT) if isinstance(content, dict) else FORMAT
    if found not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {found}, and this release reads up to {FORMAT}; upgrade ablate")


def library_versions() -> dict[str, str]:
    """Return the versions of ablate and the training libraries, without importing them."""
    from importlib.metadata import version

    return {"ablate": __version__} | {name: version(name) for name in _LIBRARIES}


def require_supported_versions() -> None:
    """Raise `UserError`, with the command that installs them, if TRL or transformers is missing or old."""
    for requirement in DRIVEN:
        name, found, fits = _installed(requirement)
        if not fits:
            cause = f"ablate does not support {name} {found}" if found else f"{name} is not installed"
            raise UserError(f"{cause}; {install_hint(*DRIVEN)}")


def require_extra(extra: str, needed_by: str) -> None:
    """Raise `UserError`, with the command that installs it, if an optional library is missing or old."""
    if cause := why_not_extra(extra):
        raise UserError(f"{needed_by} needs the extra {extra}, but {cause}; {install_hint(EXTRAS[extra])}")


def why_not_extra(extra: str) -> str | None:
    """Return why an optional library cannot be used, or None if it can. It is not imported.

    Example:
        why_not_extra("vllm")  # "vllm 0.11.0 is too old"
    """
    module = find_spec(_MODULES.get(extra, extra.replace("-", "_")))
    if not (module and module.origin):  # a plain folder, such as W&B's logs, has no origin
        return "it is not installed"
    name, found, fits = _installed(EXTRAS[extra])
    return f"{name} {found} is too old" if found and not fits else None


def install_hint(*requirements: str) -> str:
    """Return the end of a message, which says how to install `requirements`."""
    return f"run `pip install {shlex.join(requirements)}`"


def _installed(requirement: str) -> tuple[str, str | None, bool]:
    """Return the name that a requirement asks for, its installed version if any, and whether that fits."""
    from importlib.metadata import PackageNotFoundError, version

    from packaging.requirements import Requirement

    wanted = Requirement(requirement)
    try:
        found = version(wanted.name)
    except PackageNotFoundError:
        return wanted.name, None, False
    return wanted.name, found, wanted.specifier.contains(found, prereleases=True)
