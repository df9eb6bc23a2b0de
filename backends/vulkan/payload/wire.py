"""The constants of the payload format: its header, and the flatbuffer schema `vkgraph`."""

import struct
from enum import IntEnum

import torch

from ptekit.backends.vulkan.ir import Layout
from ptekit.backends.vulkan.ir.storage import Int8Packing

# Four zero bytes, the magic, the header's length, then offset and size of the graph and of inline data.
HEADER = struct.Struct("<4x4sHIIIQ")
HEADER_MAGIC = b"VH00"
GRAPH_IDENTIFIER = b"VK00"
ALIGNMENT = 16
# The runtime ignores the version. This one tells `ptekit inspect` that `kernels/` covers every call.
VERSION = "0+ptekit"

# The prefix of a graph's last value, which no call reads. JSON follows, with each constant's name and dtype.
WEIGHT_NAMES = "ptekit weights: "

DTYPES = {
    torch.bool: 0,
    torch.uint8: 1,
    torch.int8: 2,
    torch.int32: 3,
    torch.float16: 4,
    torch.float32: 5,
    torch.float64: 6,
    torch.int64: 7,
}
NO_DTYPE = 127
NO_ID = -1
# This offset says that the constant is named data in the .pte.
NAMED_DATA = 2**64 - 1
# Each layout's (VkStorageType, VkMemoryLayout). A field that is left out reads as UNSPECIFIED.
STORAGE = {Layout.BUFFER: (0, 0), Layout.WIDTH: (1, 0), Layout.CHANNELS: (1, 2)}
# The VkMemoryLayout of a buffer whose words hold four bytes along the last axis. The runtime would stage one
# byte for each word, so such an input is declared four times as long as it is, and its first run resizes it.
BYTES_IN_WORDS = 5
# The VkMemoryLayout of each packing of an int8 tensor.
INT8_PACKINGS = {Int8Packing.IMAGE: 3, Int8Packing.MATRIX: 4, Int8Packing.ROW: BYTES_IN_WORDS}
UNSPECIFIED = 255
STORAGES = {0: "buffer", 1: "texture", 2: "2D texture", UNSPECIFIED: "default storage"}
PACKINGS = {0: "width-packed", 1: "height-packed", 2: "channels-packed", UNSPECIFIED: "default-packed"}


class ValueType(IntEnum):
    """The members of the union GraphTypes."""

    NULL = 1
    INT = 2
    DOUBLE = 3
    BOOL = 4
    TENSOR = 5
    INT_LIST = 6
    DOUBLE_LIST = 7
    BOOL_LIST = 8
    VALUE_LIST = 9
    STRING = 10
    SYM_INT = 11


# The slots of each table's fields.
class GraphField(IntEnum):
    VERSION = 0
    CALLS = 1
    VALUES = 2
    INPUTS = 3
    OUTPUTS = 4
    CONSTANTS = 5
    SHADERS = 6


class CallField(IntEnum):
    NODE_ID = 0
    NAME = 1
    ARGS = 2


class ValueField(IntEnum):
    TYPE = 0
    VALUE = 1


class TensorField(IntEnum):
    DTYPE = 0
    DIMS = 1
    CONSTANT = 2
    MEMORY = 3
    STORAGE = 4
    PACKING = 5
    STAGING = 6


class BytesField(IntEnum):
    OFFSET = 0
    LENGTH = 1
    KEY = 2
