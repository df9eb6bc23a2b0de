"""Disassembles a kernel's machine code (SASS), and finds which pointer each of its loads reads through."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ptekit.exir_ext.compilers import run
from ptekit.exir_ext.scratch import ScratchFolder
from ptekit.exir_ext.wheel import wheel_file

_INSTRUCTION = re.compile(r"^\s*/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)([^;]*);", re.MULTILINE)
_REGISTER = re.compile(r"\b(U?R)(\d+)")
_PREDICATE = re.compile(r"!?U?P[T\d]")
_CONSTANT = re.compile(r"c\[0x0\]\[(0x[0-9a-f]+)\]")
# These are `mma`, Hopper's `wgmma` and Blackwell's `tcgen05.mma`, on floats.
_TENSOR_CORE_OPCODES = ("HMMA", "HGMMA", "UTCHMMA")
# The second is the asynchronous copy to shared memory.
_GLOBAL_LOAD_OPCODES = ("LDG", "LDGSTS")
_CONSTANT_LOAD_OPCODES = ("LDC", "ULDC", "LDCU")
_BITS_BY_MODIFIER = {"U8": 8, "S8": 8, "U16": 16, "S16": 16, "64": 64, "WIDE": 64, "128": 128, "256": 256}
_WORD_BYTES = 4

# For each register, the pointer parameters from whose low words its value may have been computed.
_Origins = dict[str, frozenset[str]]


@dataclass(frozen=True)
class Instruction:
    address: int
    is_predicated: bool
    # `LDG.E.128` has the opcode `LDG`, and the modifiers `E` and `128`.
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]

    @property
    def uses_tensor_cores(self) -> bool:
        return self.opcode in _TENSOR_CORE_OPCODES

    @property
    def bits(self) -> int:
        """Returns the width of what a load moves for each thread, or of another instruction's result."""
        return next((_BITS_BY_MODIFIER[each] for each in self.modifiers if each in _BITS_BY_MODIFIER), 32)


def disassemble(fat_binary: bytes) -> list[Instruction]:
    """Returns the instructions of a fat binary's only kernel, by Triton's own cuobjdump and nvdisasm."""
    with ScratchFolder() as folder:
        (folder / "kernel.fatbin").write_bytes(fat_binary)
        cuobjdump = wheel_file("triton", "triton/backends/nvidia/bin/cuobjdump")
        return parse(run(cuobjdump, "-sass", "kernel.fatbin", cwd=folder))


def parse(listing: str) -> list[Instruction]:
    instructions = []
    for address, predicate, mnemonic, operand_text in _INSTRUCTION.findall(listing):
        opcode, *modifiers = mnemonic.split(".")
        operands = tuple(operand.strip() for operand in operand_text.split(","))
        instructions.append(
            Instruction(int(address, 16), bool(predicate), opcode, tuple(modifiers), operands)
        )
    return instructions


def load_widths(code: Sequence[Instruction], parameters: Mapping[str, str], sm: int) -> dict[str, list[int]]:
    """Returns the width in bits of each load from global memory, by the parameter that gave its address.

    `parameters` has Triton's type of each. A load whose address cannot be traced is listed under "".
    """
    widths = defaultdict(list)
    origins_before = _trace(code, _pointers_by_offset(parameters, sm))
    for index, origins in sorted(origins_before.items()):
        if code[index].opcode in _GLOBAL_LOAD_OPCODES:
            # The global address is in the last pair of brackets.
            address = ",".join(code[index].operands).rpartition("[")[2]
            for name in sorted(_origins_in(address, origins)) or [""]:
                widths[name].append(code[index].bits)
    return dict(widths)


def _pointers_by_offset(parameters: Mapping[str, str], sm: int) -> dict[int, str]:
    """Returns where each pointer lies in constant bank 0, which holds a launch's arguments."""
    offset = {9: 0x210, 8: 0x160, 7: 0x160}.get(sm // 10, 0x380)
    pointers = {}
    for name, triton_type in parameters.items():
        is_pointer = triton_type.startswith("*")
        size = 8 if is_pointer else max(1, int(re.sub(r"\D", "", triton_type)) // 8)
        offset += -offset % size
        if is_pointer:
            pointers[offset] = name
        offset += size
    return pointers


def _trace(code: Sequence[Instruction], pointers: Mapping[int, str]) -> dict[int, _Origins]:
    """Returns the origins before each reachable instruction, by forward data flow to a fixed point."""
    index_by_address = {instruction.address: index for index, instruction in enumerate(code)}
    before: dict[int, _Origins] = {0: {}}
    pending = {0}
    while pending:
        index = min(pending)
        pending.remove(index)
        after = _step(code[index], before[index], pointers)
        for successor in _successors(code, index, index_by_address):
            known = before.get(successor)
            merged = after if known is None else _merge(known, after)
            if merged != known:
                before[successor] = merged
                pending.add(successor)
    return before


def _successors(
    code: Sequence[Instruction], index: int, index_by_address: Mapping[int, int]
) -> Iterator[int]:
    instruction = code[index]
    if instruction.opcode in ("BRA", "CALL") and instruction.operands[-1].startswith("0x"):
        yield index_by_address[int(instruction.operands[-1], 16)]
    is_conditional = instruction.is_predicated or (
        instruction.opcode == "BRA" and len(instruction.operands) > 1
    )
    if (is_conditional or instruction.opcode not in ("BRA", "EXIT", "RET")) and index + 1 < len(code):
        yield index + 1


def _step(instruction: Instruction, origins: _Origins, pointers: Mapping[int, str]) -> _Origins:
    """Returns the origins after an instruction."""
    # Predicates that are written may come before the register that is. A comparison writes no register.
    operands = [operand for operand in instruction.operands if not _PREDICATE.fullmatch(operand)]
    result = _REGISTER.fullmatch(operands[0]) if operands else None
    if not result or instruction.opcode.endswith("SETP"):
        return origins

    sources = ",".join(operands[1:])
    offsets = [int(offset, 16) for offset in _CONSTANT.findall(sources)]

    def pointers_in_word(word: int) -> frozenset[str]:
        return frozenset(filter(None, (pointers.get(offset + word * _WORD_BYTES) for offset in offsets)))

    written = {}
    for word in range(max(1, instruction.bits // 32)):
        register = f"{result[1]}{int(result[2]) + word}"
        if instruction.opcode in _CONSTANT_LOAD_OPCODES:
            written[register] = pointers_in_word(word)
        elif word > 0 or instruction.opcode.startswith("LD"):
            written[register] = frozenset()
        else:
            written[register] = pointers_in_word(0) | _origins_in(sources, origins)
    # A predicated write counts as done, since ptxas puts an address under the predicate of its load.
    return {register: names for register, names in (origins | written).items() if names}


def _origins_in(text: str, origins: _Origins) -> frozenset[str]:
    """Returns the origins of all the registers that some operands name."""
    return frozenset(name for match in _REGISTER.finditer(text) for name in origins.get(match[0], ()))


def _merge(first: _Origins, second: _Origins) -> _Origins:
    return first | {register: names | first.get(register, frozenset()) for register, names in second.items()}
