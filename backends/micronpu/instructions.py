"""The payload: a header, and then instructions. `runtime/accelerator.h` declares the same structures."""

from collections.abc import Sequence
from ctypes import LittleEndianStructure, c_char, c_float, c_int32, sizeof
from enum import IntEnum

from ptekit.exir_ext.backend import PtekitError

SCRATCH_BYTES = 512 * 1024
# Every tensor starts at a multiple of this in the scratch memory.
ALIGNMENT = 16
# An ADD rescales each operand to so many bits below one step of its result, and rounds only their sum.
ADD_FRACTION_BITS = 12
_MAGIC = b"mNP1"


class Opcode(IntEnum):
    # The host quantizes one of the delegate's arguments into the scratch memory, or dequantizes into one.
    LOAD = 0
    STORE = 1
    # These reduce a window of the input, rescale that by a row of their table, and saturate.
    CONVOLVE = 2
    SUM_POOL = 3
    MAX_POOL = 4
    RESCALE = 5
    ADD = 6


class Operand(LittleEndianStructure):
    """An int8 tensor in the scratch memory, in NCHW order. Only LOAD and STORE read `factor`."""

    _fields_ = (
        ("offset", c_int32),
        ("shape", c_int32 * 4),
        ("zero", c_int32),
        ("low", c_int32),
        ("high", c_int32),
        ("factor", c_float),
    )


class Window(LittleEndianStructure):
    """A window's height and width, and so on. Padding comes before an axis, and the result's size ends it."""

    _fields_ = tuple((name, c_int32 * 2) for name in ("size", "stride", "padding", "dilation"))


class Instruction(LittleEndianStructure):
    """One step. The keys name an int8 weight, and a table of int32 rows of bias, multiplier and shift."""

    _fields_ = (
        ("opcode", c_int32),
        ("argument", c_int32),
        ("groups", c_int32),
        ("inputs", Operand * 2),
        ("result", Operand),
        ("window", Window),
        ("weight_key", c_char * 64),
        ("table_key", c_char * 64),
    )


class Header(LittleEndianStructure):
    _fields_ = (("magic", c_char * 4), ("scratch_bytes", c_int32), ("count", c_int32))


def write_payload(instructions: Sequence[Instruction], scratch_bytes: int) -> bytes:
    return b"".join(map(bytes, (Header(_MAGIC, scratch_bytes, len(instructions)), *instructions)))


def read_payload(payload: bytes | memoryview) -> tuple[Header, list[Instruction]]:
    starts = range(sizeof(Header), len(payload), sizeof(Instruction))
    header = Header.from_buffer_copy(bytes(payload[: starts.start]).ljust(starts.start))
    if header.magic != _MAGIC or len(payload) != starts.start + header.count * starts.step:
        raise PtekitError("this is no whole payload of the micronpu backend")
    return header, [Instruction.from_buffer_copy(payload, start) for start in starts]
