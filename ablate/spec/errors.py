"""Errors that a user can act on."""

import difflib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class UserError(Exception):
    """Bad input. The message is one line that names the key or file, and the fix.

    The command prints it and exits with status 2. Raise it in a task of your own for the same effect.

    Example:
        raise UserError("task.highest must be 2 or more")
    """


class ComponentError(Exception):
    """A reward component raised, or returned what cannot be a score."""


class ServiceError(Exception):
    """A server that the job depends on is down, too slow, or answers wrongly."""


class SecretInConfig(ValueError):
    """A config value that is refused without being shown."""


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Put `place`, such as a file and its line, before the message of a `UserError` from the block."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{place}: {error}") from None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return the end of a message about an unknown `name`: the closest known one, or all of them."""
    options = list(known)
    close = difflib.get_close_matches(name, options, n=1)
    if close:
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(options)}" if options else "there are none"


def one_line(error: BaseException) -> str:
    """Return an exception as a cause that fits on a status line."""
    text = " ".join(str(error).split())
    if isinstance(error, UserError | ComponentError | ServiceError):
        return text
    return f"{type(error).__name__}: {text[:400]}" if text else type(error).__name__
