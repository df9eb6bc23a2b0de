"""What a file records of its checks, by which tools tell them from the model's own calls."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from typing import Any

from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.records import as_record, read_record

KEY = "ptekit_checks_v1"
_LONGEST = 300


@dataclass(frozen=True)
class PlacedCheck:
    requirement: str
    # The number of its first instruction among the method's, and that of the one after its last.
    start: int
    stop: int
    kernel: str | None


def checks_record(checks: Mapping[str, Sequence[PlacedCheck]]) -> dict[str, bytes]:
    contents = {method: [astuple(each) for each in own] for method, own in checks.items() if own}
    return as_record(KEY, contents)


def checks_in(file: PteFile, method: str) -> list[PlacedCheck]:
    def parse(data: Any) -> list[PlacedCheck]:
        found = data.get(method, [])
        return [
            PlacedCheck(str(text)[:_LONGEST], int(start), int(stop), kernel and str(kernel)[:_LONGEST])
            for text, start, stop, kernel in found
        ]

    return read_record(file, KEY, "checks", parse) or []


def check_at(checks: Sequence[PlacedCheck], instruction: int | None) -> PlacedCheck | None:
    if instruction is None:
        return None
    return next((check for check in checks if check.start <= instruction < check.stop), None)
