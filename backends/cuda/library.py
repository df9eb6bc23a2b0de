"""A compiled library, and what it records about itself for reports and for the simulator."""

import json
import linecache
import re
from dataclasses import asdict, dataclass, field
from types import ModuleType
from typing import Any

from ptekit.backends.cuda.tiles import Problem
from ptekit.exir_ext.pte.flatbuffer import Damaged

# The symbol of a library's own description: JSON that ends in a zero byte.
MANIFEST = "ptekit_manifest"
_OPENING = f'{{"{MANIFEST}": '.encode()
_LARGEST_MANIFEST = 1 << 25


@dataclass(frozen=True)
class Kernel:
    name: str
    # A Python module, and the function in it that Triton compiled.
    source: str
    function: str
    # Triton's type for each argument of a launch, in order, and the values of the other arguments.
    parameters: dict[str, str]
    constants: dict[str, Any]
    warps: int
    shared_bytes: int
    # From ptxas.
    registers: int
    spilled_bytes: int
    # In one call of the library. Older files do not say.
    launches: int = 0

    @property
    def symbol(self) -> str:
        """Of its image, as AOTInductor's wrapper names it."""
        return f"__{self.name}_start"

    @property
    def shared_bytes_symbol(self) -> str:
        """The host code reads the number from there, so that it is the same for several targets."""
        return f"__{self.name}_shared_bytes"


@dataclass(frozen=True)
class Tiled:
    """A problem of the library."""

    problem: Problem
    # As a tuning table names it, and the tile that it comes to.
    form: str
    tile: str
    launches: int


@dataclass(frozen=True)
class Manifest:
    kernels: list[Kernel]
    # The weights that the library asks for, by name.
    weights: list[str]
    # The runtime's own kernels that it calls.
    fallbacks: list[str]
    problems: list[Tiled] = field(default_factory=list)
    # By all launches, at the example's sizes. Our own kernels count each operand whole.
    moved_bytes: int = 0

    def to_json(self) -> bytes:
        return json.dumps({MANIFEST: asdict(self)}).encode() + b"\0"

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        fields = json.loads(text)[MANIFEST]
        problems = [
            Tiled(**each | {"problem": Problem(**each["problem"])}) for each in fields.get("problems", ())
        ]
        return cls(
            **fields | {"kernels": [Kernel(**each) for each in fields["kernels"]], "problems": problems}
        )

    @classmethod
    def of(cls, library: bytes | memoryview) -> "Manifest | None":
        """Reads it without loading the library. Other exporters' libraries have none."""
        found = re.search(re.escape(_OPENING) + rb"[^\0]{0,%d}" % _LARGEST_MANIFEST, library)
        try:
            return found and cls.from_json(found[0])
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
            raise Damaged("a CUDA library's description of itself cannot be read") from None


def load_source(name: str, source: str) -> ModuleType:
    """Runs a kernel's module. Triton reads source back by file name, and puts that name in assertions."""
    module = ModuleType(name)
    module.__file__ = file = f"<ptekit>/{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), vars(module))
    return module
