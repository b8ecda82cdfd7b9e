"""The release, and the version of the files that it writes."""

from pathlib import Path
from typing import Any

from ablate.spec.errors import UserError

__version__ = "0.2.0"

FORMAT = 1

_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "tokenizers")


def require_known_format(path: Path, content: Any) -> None:
    found = content.get("format", FORMAT) if isinstance(content, dict) else FORMAT
    if found not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {found}, and this release reads up to {FORMAT}; upgrade ablate")


def library_versions() -> dict[str, str]:
    """Return the versions of ablate and the training libraries, without importing them."""
    from importlib.metadata import version

    return {"ablate": __version__} | {name: version(name) for name in _LIBRARIES}
