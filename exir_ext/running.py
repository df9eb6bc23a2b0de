"""What a backend offers for running its delegates: on ExecuTorch's runtime, or in Python."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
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
class RuntimeRequest:
    """To the process that runs ExecuTorch."""

    program: Path
    data: Path | None = None
    # Each a method's name, and its inputs.
    calls: Sequence[tuple[str, Sequence[Any]]] = ()
    # Whether the program stays loaded. If it is already, it is then used as it is, unless it `reloads`.
    stays: bool = False
    reloads: bool = False
    # Whether the programs that have stayed do so still.
    keeps_others: bool = False
    # Whether it records events, if it is loaded now, and where to write those so far.
    traces: bool = False
    etdump: Path | None = None
    returns_outputs: bool = True


@dataclass(frozen=True)
class Outcome:
    """Of one call."""

    outputs: list[Any]
    seconds: float
    # Spent on the program and the method, before a first call.
    load_seconds: float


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
    # `module:function`, which waits for the device, if a call can return before that has finished.
    wait: str | None = None


@dataclass(frozen=True)
class NativeParts:
    """What a C++ program needs beside ExecuTorch's core, in order to serve a backend."""

    # To load in this order.
    libraries: Sequence[Path] = ()
    # To compile into one more library, with the headers that lie beside them.
    sources: Sequence[Path] = ()
