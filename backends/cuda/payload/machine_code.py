"""Checks, without running it, that a file's machine code uses the instructions that its speed depends on.

16-bit matmuls, convolutions and attention must use the tensor cores. A GEMV must load its weights 128 bits
at a time.
"""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from ptekit.backends.cuda.payload import sass
from ptekit.backends.cuda.payload.format import Payload
from ptekit.backends.cuda.payload.manifest import KernelInfo, Manifest
from ptekit.backends.cuda.tuning.signatures import ProblemKind, Signature
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile

WIDE_LOAD_BITS = 128
# Turing has tensor cores too, but Triton does not use them.
_FIRST_SM_WITH_TENSOR_CORES = 80
# A GEMV kernel's parameters for its weights have names that start with this.
_WEIGHT_PREFIX = "W"


@dataclass(frozen=True)
class KernelCode:
    """What the machine code of one tiled kernel does, on one target."""

    sm: int
    name: str
    signature: Signature
    # The opcodes of its tensor-core instructions.
    tensor_core_opcodes: list[str]
    # The width in bits of each instruction that loads a GEMV's weights. Other kernels have none.
    weight_load_bits: list[int]

    @property
    def fault(self) -> str | None:
        """Says what the kernel lacks, if anything."""
        if self.signature.kind is ProblemKind.GEMV:
            if not self.weight_load_bits:
                return "no load of its weights was found"
            if (narrowest := min(self.weight_load_bits)) < WIDE_LOAD_BITS:
                return f"it loads weights {narrowest} bits at a time"
        elif self._should_use_tensor_cores and not self.tensor_core_opcodes:
            return "it does not use the tensor cores"
        return None

    @property
    def _should_use_tensor_cores(self) -> bool:
        is_16_bit = self.signature.dtype in (torch.float16, torch.bfloat16)
        return is_16_bit and self.sm >= _FIRST_SM_WITH_TENSOR_CORES


def examine(program: Path) -> Iterator[KernelCode]:
    """Yields the facts of each tiled kernel in a `.pte`, for each target. Its libraries are never loaded."""
    file = PteFile.open(program)
    delegates = (delegate for plan in file.program.execution_plan for delegate in plan.delegates)
    payloads = [Payload.parse(file.payload(each)) for each in delegates if each.id == "CudaBackend"]
    variants = [variant for payload in payloads for variant in payload.variants if not variant.is_fallback]
    for key, sm in {variant.key: variant.sm for variant in variants}.items():
        library = bytes(file.named_data[key])
        manifest = Manifest.of(library)
        keys = {choice.problem_id: choice.problem.key for choice in manifest.problems} if manifest else {}
        if manifest is None or None in keys:
            raise UsageError(f"{program} is from another exporter or an older ptekit: export it again")
        for kernel in manifest.kernels:
            if kernel.problem_id in keys:
                signature = Signature.parse(keys[kernel.problem_id])
                yield _examine_kernel(kernel, signature, _symbol_contents(library, kernel.symbol), sm)


def _examine_kernel(kernel: KernelInfo, signature: Signature, fat_binary: bytes, sm: int) -> KernelCode:
    code = sass.disassemble(fat_binary)
    weight_load_bits = []
    if signature.kind is ProblemKind.GEMV:
        for name, widths in sass.load_widths(code, kernel.parameters, sm).items():
            # A load that cannot be traced might be a weight's.
            if not name or name.startswith(_WEIGHT_PREFIX):
                weight_load_bits += widths
    opcodes = sorted({instruction.opcode for instruction in code if instruction.uses_tensor_cores})
    return KernelCode(sm, kernel.name, signature, opcodes, weight_load_bits)


def _symbol_contents(library: bytes, name: str) -> bytes:
    from elftools.elf.elffile import ELFFile

    elf = ELFFile(io.BytesIO(library))
    (symbol,) = elf.get_section_by_name(".dynsym").get_symbol_by_name(name)  # type: ignore[union-attr]
    offset = next(elf.address_offsets(symbol["st_value"]))
    return library[offset : offset + symbol["st_size"]]
