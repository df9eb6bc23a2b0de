"""What a backend offers for running its delegates: on ExecuTorch's runtime, or in Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

FOLDER = "<folder>"

# From the arguments that the runtime passes (inputs, then places for the results) to the results.
LoadedPayload = Callable[[Sequence[Any]], Sequence[Any]]
# (payload, named data, arguments) -> results.
PayloadRunner = Callable[[bytes, Mapping[str, Any], Sequence[Any]], Sequence[Any]]


@dataclass(frozen=True)
class LoadingRunner:
    """A PayloadRunner for delegates that keep state, or are slow to load. A simulation loads each once."""

    load: Callable[[bytes, Mapping[str, Any]], LoadedPayload]

    def __call__(
        self, payload: bytes, named_data: Mapping[str, Any], arguments: Sequence[Any]
    ) -> Sequence[Any]:
        return self.load(payload, named_data)(arguments)


@dataclass(frozen=True)
class Work:
    """Of one call of a model, as eager PyTorch does it."""

    # That its operators write.
    elements: int
    # In matrix products, convolutions and attention.
    multiplications: int


@dataclass(frozen=True)
class Runtime:
    """What a process that runs ExecuTorch needs in order to serve a backend."""

    description: str
    # The contents of shared libraries to load before any other.
    preload: tuple[bytes, ...] = ()
    # The paths of shared libraries to load after ExecuTorch's.
    libraries: tuple[str, ...] = ()
    environment: Mapping[str, str] = field(default_factory=dict)
    # `module:function`, which is called with each program's path before it is loaded.
    prepare: str | None = None
    # For a simulator, which is too slow for large calls: roughly how long one takes.
    seconds_for: Callable[[Work], float] | None = None
    # Contents by name. They are put into a folder, for which FOLDER stands in `environment`.
    files: Mapping[str, bytes] = field(default_factory=dict)
