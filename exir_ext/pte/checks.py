"""The record of a file's input checks, by which tools tell their instructions from the model's own."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.records import as_record, read_record

KEY = "ptekit_checks_v1"
_MAX_TEXT_LENGTH = 300


@dataclass(frozen=True)
class PlacedCheck:
    """A check, and the instructions that carry it out in a method."""

    # What must hold for a call to pass, in words.
    requirement: str
    # The check's instructions are `range(start, stop)`, counted within the method.
    start: int
    stop: int
    # The CPU kernel that the check calls, or None if it needs only the runtime's built-in operators.
    kernel: str | None


def checks_record(checks: Mapping[str, Sequence[PlacedCheck]]) -> dict[str, bytes]:
    """Returns the named data that records each method's checks."""
    contents = {method: [astuple(check) for check in placed] for method, placed in checks.items() if placed}
    return as_record(KEY, contents)


def checks_in(file: PteFile, method: str) -> list[PlacedCheck]:
    """Returns the checks that a file records for a method."""

    def parse(data: Any) -> list[PlacedCheck]:
        entries = data.get(method, [])
        return [
            PlacedCheck(
                str(text)[:_MAX_TEXT_LENGTH], int(start), int(stop), kernel and str(kernel)[:_MAX_TEXT_LENGTH]
            )
            for text, start, stop, kernel in entries
        ]

    return read_record(file, KEY, "checks", parse) or []


def check_at(checks: Sequence[PlacedCheck], instruction: int | None) -> PlacedCheck | None:
    """Returns the check that an instruction belongs to, if there is one."""
    if instruction is None:
        return None
    return next((check for check in checks if check.start <= instruction < check.stop), None)
