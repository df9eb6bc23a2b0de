"""Reads and writes ptekit's records in a program: JSON in named data, which the runtime ignores."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged

T = TypeVar("T")
# The key of the record that holds each call's module and source line.
ORIGINS = "ptekit_origins_v1"
# The key of the record that lists, for each dynamic method, the input shapes at which to try it.
TRIAL_SHAPES = "ptekit_trial_shapes_v1"
_MAX_RECORD_BYTES = 1 << 24


def as_record(key: str, contents: Any) -> dict[str, bytes]:
    """Returns the named data for a record, or no named data if `contents` is empty."""
    return {key: json.dumps(contents, separators=(",", ":")).encode()} if contents else {}


def read_record(file: PteFile, key: str, what: str, parse: Callable[[Any], T]) -> T | None:
    """Returns a parsed record, or None if the file has none under `key`.

    `parse` may assume that the JSON has the right structure. If `parse` fails, this raises a Damaged error
    that calls the record `what`.
    """
    if key not in file.named_data:
        return None
    try:
        return parse(json.loads(bytes(file.named_data[key][:_MAX_RECORD_BYTES])))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Damaged(f"its record of {what} cannot be read") from None
