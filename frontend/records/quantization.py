"""What a file records of its quantization, from which `verify` can repeat it."""

import json
from dataclasses import asdict, dataclass
from typing import Any

KEY = "ptekit_quantization_v1"


@dataclass(frozen=True)
class QuantizationRecord:
    # The backend whose transforms ran before the weights were rounded.
    backend: str
    # The allow and block lists, which decide what is folded into a weight.
    lists: dict[str, Any]
    # The fields of the `Recipe`.
    recipe: dict[str, Any]
    is_calibrated: bool
    # The SHA-256 of the quantized weights, in hexadecimal.
    digest: str

    def as_named_data(self) -> dict[str, bytes]:
        return {KEY: json.dumps(asdict(self)).encode()}
