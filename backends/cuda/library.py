"""A compiled library, and what it records about itself for reports and for the simulator."""

import io
import json
import linecache
from dataclasses import asdict, dataclass
from types import ModuleType
from typing import Any

from elftools.elf.elffile import ELFFile

# The symbol of a library's own description: JSON that ends in a zero byte.
MANIFEST = "ptekit_manifest"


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

    @property
    def symbol(self) -> str:
        """Of its image, as AOTInductor's wrapper names it."""
        return f"__{self.name}_start"


@dataclass(frozen=True)
class Manifest:
    kernels: list[Kernel]
    # The weights that the library asks for, by name.
    weights: list[str]
    # The runtime's own kernels that it calls.
    fallbacks: list[str]

    def to_json(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\0"

    @classmethod
    def from_json(cls, text: bytes) -> "Manifest":
        fields = json.loads(text.rstrip(b"\0"))
        return cls(**fields | {"kernels": [Kernel(**kernel) for kernel in fields["kernels"]]})

    @classmethod
    def of(cls, library: bytes) -> "Manifest | None":
        """Reads it without loading the library. Other exporters' libraries have none."""
        section = ELFFile(io.BytesIO(library)).get_section_by_name(f"{MANIFEST}_section")
        if section is None:
            return None
        return cls.from_json(library[section["sh_offset"] :][: section["sh_size"]])


def load_source(name: str, source: str) -> ModuleType:
    """Runs a kernel's module. Triton reads source back by file name, and puts that name in assertions."""
    module = ModuleType(name)
    module.__file__ = file = f"<ptekit>/{name}.py"
    linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)
    exec(compile(source, file, "exec"), vars(module))
    return module
