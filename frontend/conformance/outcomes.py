"""How a case can end."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from ptekit.exir_ext.errors import first_line


class Status(StrEnum):
    RIGHT = "right"
    # The backend takes none of the case, or a clear error says why it cannot be exported or called.
    REFUSED = "refused"
    WRONG = "wrong"
    # The case says nothing about the backend. It may need a library that is not installed, for example.
    SKIPPED = "skipped"


class Fault(StrEnum):
    """The way in which a case is wrong."""

    MISMATCH = "mismatch"
    CONTRACT = "broken contract"
    EXPORT = "export error"
    RUN = "run error"
    CRASH = "crash"
    HANG = "hang"
    INTERNAL = "internal error"


@dataclass(frozen=True)
class Outcome:
    status: Status
    detail: str = ""
    # Only a wrong case has a fault.
    fault: Fault | None = None

    def __str__(self) -> str:
        return f"{self.fault}: {self.detail}" if self.fault else self.detail

    @property
    def first_line(self) -> str:
        return str(self).partition("\n")[0]


class NotRight(AssertionError):
    """Ends a case early, with its outcome."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__(f"{outcome.status}: {outcome}")
        self.outcome = outcome


def wrong(fault: Fault, detail: str) -> NotRight:
    return NotRight(Outcome(Status.WRONG, detail, fault))


def refused(reason: str) -> NotRight:
    return NotRight(Outcome(Status.REFUSED, reason))


def skipped(reason: str) -> NotRight:
    return NotRight(Outcome(Status.SKIPPED, reason))


def outcome_of(check: Callable[[], str | None]) -> Outcome:
    """Runs a check, which raises unless its case is right, and may return a remark."""
    try:
        return Outcome(Status.RIGHT, check() or "")
    except NotRight as ending:
        return ending.outcome
    except (Exception, SystemExit) as error:
        return Outcome(Status.WRONG, f"{first_line(error)}{where_raised(error)}", Fault.INTERNAL)


def causes(error: BaseException) -> list[BaseException]:
    """Returns an error, and then the chain of errors that it was raised from."""
    return [error, *causes(error.__cause__)] if error.__cause__ else [error]


def where_raised(error: BaseException) -> str:
    """Returns the line that raised an error's first cause, to follow a message."""
    frames = traceback.extract_tb(causes(error)[-1].__traceback__)
    if not frames:
        return ""
    frame = frames[-1]
    return f" (at {Path(frame.filename).name}:{frame.lineno}, in {frame.name})"
