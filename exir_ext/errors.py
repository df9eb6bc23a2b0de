"""The errors that ptekit raises on purpose."""

from collections.abc import Iterable
from difflib import get_close_matches


class PtekitError(Exception):
    """The base of every error that ptekit raises on purpose.

    This class itself is raised if a model cannot be lowered.
    """

    exit_status = 1


class UsageError(PtekitError):
    """An error in what the user gave, such as a bad argument or an unreadable file."""

    exit_status = 2


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> UsageError:
    """Returns an error that lists the valid names, and suggests the closest one."""
    choices = sorted(valid)
    close = get_close_matches(str(name), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"unknown {kind} {name!r}.{hint} Valid: {', '.join(choices)}")


def first_line(error: BaseException) -> str:
    """Returns an error's type and the first line of its message, which is short enough to quote."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__
