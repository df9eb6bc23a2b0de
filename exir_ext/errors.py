"""The errors that ptekit raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class PtekitError(Exception):
    """Base of every error raised on purpose. Raised itself when a model cannot be lowered."""

    exit_status = 1


class UsageError(PtekitError):
    """A bad argument or an unreadable file."""

    exit_status = 2


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    choices = sorted(valid)
    close = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"unknown {kind} {name!r}.{hint} Valid: {', '.join(choices)}")


def first_line(error: BaseException) -> str:
    """A library's error, short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
