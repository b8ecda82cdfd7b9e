"""The release, and the version of the files that it writes."""

__version__ = "0.1.0"

FORMAT = 1

_LIBRARIES = ("torch", "transformers", "trl", "peft", "accelerate", "tokenizers")


def library_versions() -> dict[str, str]:
    """Read from the packages' metadata, so that none of them is imported."""
    from importlib.metadata import version

    return {"ablate": __version__} | {name: version(name) for name in _LIBRARIES}
