"""Every number in `wire.py`, against the schema that ExecuTorch's wheel ships."""

import re
from enum import IntEnum
from importlib.resources import files

import pytest
import torch

from ptekit.backends.vulkan.ir import Layout
from ptekit.backends.vulkan.payload import wire

SCHEMA = re.sub(
    r"//.*", "", files("executorch.exir").joinpath("../backends/vulkan/serialization/schema.fbs").read_text()
)
# Our table, theirs, and their name for each of our fields in turn.
TABLES = [
    (wire.GraphField, "VkGraph", "version chain values input_ids output_ids constants shaders"),
    (wire.CallField, "OperatorCall", "node_id name args"),
    (wire.ValueField, "VkValue", "value_type value"),
    (
        wire.TensorField,
        "VkTensor",
        "datatype dims constant_id mem_obj_id storage_type memory_layout staging_datatype",
    ),
    (wire.BytesField, "VkBytes", "offset length named_key"),
]


def body(name):
    return re.search(rf"(?:table|enum|union) {name}\b[^{{]*{{(.*?)}}", SCHEMA, re.DOTALL)[1]


def slots(table):
    """A field of a union's type takes two: its kind, and then its value."""
    assert "id:" not in re.sub(r"\w+_id:", "", body(table)), "the schema now numbers its slots itself"
    fields = re.findall(r"(\w+)\s*:\s*\[?(\w+)", body(table))
    return [slot for name, kind in fields for slot in [f"{name}_type"] * (f"union {kind}" in SCHEMA) + [name]]


def numbers(enum):
    return {name: int(number) for name, number in re.findall(r"(\w+)\s*=\s*(\d+)", body(enum))}


@pytest.mark.parametrize(("ours", "theirs", "names"), TABLES)
def test_slots(ours, theirs, names):
    assert [slots(theirs)[field] for field in ours] == names.split()


def test_no_table_is_left_out():
    enums = {value for value in vars(wire).values() if isinstance(value, type) and IntEnum in value.__bases__}
    assert enums == {wire.ValueType, *(ours for ours, *_ in TABLES)}


def test_kinds_of_value():
    members = re.findall(r"\w+", body("GraphTypes"))
    assert {kind.name.replace("_", ""): kind for kind in wire.ValueType} == {
        name.removeprefix("Vk").upper(): number for number, name in enumerate(members, start=1)
    }
    # The serializer writes any plain value into slot 0.
    assert all(len(slots(name)) <= 1 for name in members if name != "VkTensor")


def test_dtypes():
    theirs = numbers("VkDataType")
    del theirs["UNSET"]
    assert {getattr(torch, name.lower()): number for name, number in theirs.items()} == wire.DTYPES


def test_storage_and_packing():
    storage, packing = numbers("VkStorageType"), numbers("VkMemoryLayout")
    width, height, channels = (packing[f"TENSOR_{axis}_PACKED"] for axis in ("WIDTH", "HEIGHT", "CHANNELS"))
    assert {
        Layout.BUFFER: (storage["BUFFER"], width),
        Layout.WIDTH: (storage["TEXTURE_3D"], width),
        Layout.CHANNELS: (storage["TEXTURE_3D"], channels),
    } == wire.STORAGE
    assert wire.UNSPECIFIED == storage["DEFAULT_STORAGE"] == packing["DEFAULT_LAYOUT"]
    kinds = ("BUFFER", "TEXTURE_3D", "TEXTURE_2D")
    assert [wire.STORAGES[storage[name]] for name in kinds] == ["buffer", "texture", "2D texture"]
    assert [wire.PACKINGS[number] for number in (width, height, channels)] == [
        "width-packed",
        "height-packed",
        "channels-packed",
    ]


def test_the_file_identifier():
    assert f'file_identifier "{wire.GRAPH_IDENTIFIER.decode()}"' in SCHEMA
