"""What a program that was exported with a weights file says of that file."""

from collections.abc import Iterable, Sequence

from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.pte.records import as_record, read_record

# The key of a weights file's seal is this, and then the digest of the weights.
SEAL_PREFIX = "ptekit_weights_file:"
_KEY = "ptekit_weights_v1"


def weights_record(keys: Sequence[str]) -> dict[str, bytes]:
    """Returns the record of the weights file's keys, which not every delegate's payload can be read for."""
    return as_record(_KEY, keys)


def recorded_weight_keys(file: PteFile) -> list[str]:
    return read_record(file, _KEY, "weights", lambda keys: [*map(str, keys)]) or []


def has_seal(keys: Iterable[str]) -> bool:
    return any(key.startswith(SEAL_PREFIX) for key in keys)
