"""What ptekit stores in a program beside its code: JSON in named data, which the runtime ignores."""

import json
from collections.abc import Callable
from typing import Any, TypeVar

from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.flatbuffer import Damaged

T = TypeVar("T")
# The module and the source line of each call.
ORIGINS = "ptekit_origins_v1"
_MOST_BYTES = 1 << 24


def as_record(key: str, contents: Any) -> dict[str, bytes]:
    return {key: json.dumps(contents, separators=(",", ":")).encode()} if contents else {}


def read_record(file: PteFile, key: str, what: str, parse: Callable[[Any], T]) -> T | None:
    """`parse` may take the JSON to be well formed."""
    if key not in file.named_data:
        return None
    try:
        return parse(json.loads(bytes(file.named_data[key][:_MOST_BYTES])))
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise Damaged(f"its record of {what} cannot be read") from None
