"""The description that a compiled library carries of itself, for reports and for the simulator.

It is stored as JSON, whose keys are the names of the fields here.
"""

import json
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from ptekit.backends.cuda.tuning.selection import TileChoice
from ptekit.backends.cuda.tuning.tiles import TilingProblem
from ptekit.exir_ext.pte.flatbuffer import Damaged

# The library's symbol for the JSON, which ends in a zero byte. It is also the JSON's only top-level key.
MANIFEST_SYMBOL = "ptekit_manifest"
_MAX_MANIFEST_BYTES = 1 << 25
_MANIFEST_PATTERN = re.escape(f'{{"{MANIFEST_SYMBOL}": '.encode()) + rb"[^\0]{0,%d}" % _MAX_MANIFEST_BYTES


@dataclass(frozen=True)
class KernelInfo:
    """One Triton kernel, as compiled for one target."""

    name: str
    # The text of a Python module, and the name of the function in it that Triton compiled.
    source: str
    function: str
    # Triton's type for each argument of a launch, in order.
    parameters: dict[str, str]
    # The values of the function's other arguments, which are compiled in.
    constants: dict[str, Any]
    warps: int
    shared_bytes: int
    # ptxas reports these two.
    registers: int
    spilled_bytes: int
    # The number of launches in one call of the library. It is 0 in files from older releases.
    launches: int = 0
    # The same for a call with a single token, if the library has a schedule for that.
    token_launches: int = 0
    # Triton assumed that each of these parameters, a pointer or an integer, is a multiple of its divisor.
    divisors: dict[str, int] = field(default_factory=dict)
    # This is None unless the kernel's tile came from a TileSelector.
    problem_id: int | None = None

    @property
    def symbol(self) -> str:
        """Returns the symbol of the kernel's fat binary, as AOTInductor's wrapper names it."""
        return f"__{self.name}_start"

    @property
    def shared_bytes_symbol(self) -> str:
        """Returns the symbol that holds `shared_bytes`, which lets several targets share one wrapper."""
        return f"__{self.name}_shared_bytes"


@dataclass(frozen=True)
class Manifest:
    """The contents of one library."""

    kernels: list[KernelInfo]
    # The names of the weights that the library asks the runtime for.
    weights: list[str]
    # The runtime's own kernels that the library calls.
    fallbacks: list[str]
    problems: list[TileChoice] = field(default_factory=list)
    # The bytes that all launches move at the example's sizes. A ptekit kernel's operands count whole.
    moved_bytes: int = 0
    # The same for a single token at the end of the context, if the library has a schedule for that.
    token_bytes: int = 0
    # No token can do with less than one read of the state, and of the weights that are not looked up in.
    least_token_bytes: int = 0

    def to_json(self) -> bytes:
        return json.dumps({MANIFEST_SYMBOL: asdict(self)}).encode() + b"\0"

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        fields = json.loads(text)[MANIFEST_SYMBOL]
        kernels = [KernelInfo(**kernel) for kernel in fields["kernels"]]
        problems = [
            TileChoice(**choice | {"problem": TilingProblem(**choice["problem"])})
            for choice in fields.get("problems", ())
        ]
        return cls(**fields | {"kernels": kernels, "problems": problems})

    @classmethod
    def of(cls, library: bytes | memoryview) -> "Manifest | None":
        """Reads a library's manifest without loading the library. Other exporters' libraries have none."""
        match = re.search(_MANIFEST_PATTERN, library)
        if match is None:
            return None
        try:
            return cls.from_json(match[0])
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise Damaged("a CUDA library's description of itself cannot be read") from None
