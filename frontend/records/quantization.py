"""What a file records of its quantization, from which `verify` can repeat it."""

import json
from dataclasses import asdict, dataclass, field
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
    # The SHA-256 of the quantized weights, in hexadecimal. With several backends, each has one.
    digest: str
    # The methods that were quantized for another backend than `backend`, each with that one.
    other_backends: dict[str, str] = field(default_factory=dict)

    def as_named_data(self) -> dict[str, bytes]:
        fields = asdict(self)
        if not self.other_backends:
            # Earlier releases can then read the record.
            del fields["other_backends"]
        return {KEY: json.dumps(fields).encode()}
