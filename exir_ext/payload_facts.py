"""What a backend can tell of a delegate from its bytes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# The approximations whose effect on a model `ptekit.verify` can measure.
FLOAT16, TF32, TANH_GELU = "float16", "TF32", "the tanh form of GELU"


@dataclass(frozen=True)
class PayloadCall:
    name: str
    result: str
    # The earlier calls whose results it reads.
    reads: Sequence[int] = ()
    # Of the activations that are alive while it runs.
    live_bytes: int = 0


@dataclass(frozen=True)
class PayloadFacts:
    summary: str
    # Anything more, as JSON would hold it.
    details: Mapping[str, Any] = field(default_factory=dict)
    calls: Sequence[PayloadCall] = ()
    # What it allocates for activations.
    working_bytes: int = 0
    # The named data that it loads, from the program or from beside it.
    data_keys: Sequence[str] = ()
    # Where it breaks the runtime's contract.
    problems: Sequence[str] = ()
    # Where it goes beyond what is known to work.
    cautions: Sequence[str] = ()
    # Each with the error that it can cause, over the largest output. That of those above is not used.
    approximations: Mapping[str, float] = field(default_factory=dict)
