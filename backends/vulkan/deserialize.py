"""Reads a payload that ptekit wrote back into a typed graph. Every size is then its upper bound."""

from collections.abc import Mapping
from typing import Any

import torch
from flatbuffers.number_types import (
    BoolFlags,
    Float64Flags,
    Int8Flags,
    Int32Flags,
    Int64Flags,
    Uint8Flags,
    Uint32Flags,
)
from flatbuffers.table import Table

from ptekit.backends.vulkan import wire
from ptekit.backends.vulkan.graph import Call, Constant, Graph, SymInt, Tensor
from ptekit.backends.vulkan.wire import BytesField, CallField, GraphField, TensorField, ValueField, ValueType
from ptekit.exir_ext.errors import PtekitError

_DTYPES = {number: dtype for dtype, number in wire.DTYPES.items()}
_LAYOUTS = {numbers: layout for layout, numbers in wire.STORAGE.items()}


def deserialize(payload: bytes, named_data: Mapping[str, bytes]) -> Graph:
    if len(payload) < wire.HEADER.size or payload[4:8] != wire.HEADER_MAGIC:
        raise PtekitError("this is not a Vulkan delegate's payload")
    _, _, start, size, _, _ = wire.HEADER.unpack_from(payload)
    flatbuffer = payload[start : start + size]
    root = _Fields(flatbuffer, Table(flatbuffer, 0).Indirect(0))
    weights = [named_data[entry.text(BytesField.KEY)] for entry in root.tables(GraphField.CONSTANTS)]

    values: list[Any] = []
    for entry in root.tables(GraphField.VALUES):
        kind = entry.number(ValueField.TYPE, Uint8Flags)
        values.append(_value(kind, entry.table(ValueField.VALUE), values, weights))

    def call(entry: _Fields) -> Call:
        *args, result = (values[index] for index in entry.numbers(CallField.ARGS, Int32Flags))
        return Call(entry.text(CallField.NAME), args, result if isinstance(result, list) else [result])

    return Graph(
        inputs=[values[index] for index in root.numbers(GraphField.INPUTS, Uint32Flags)],
        calls=[call(entry) for entry in root.tables(GraphField.CALLS)],
        outputs=[values[index] for index in root.numbers(GraphField.OUTPUTS, Uint32Flags)],
    )


class _Fields:
    """A flatbuffer table, read by slot."""

    def __init__(self, buffer: bytes, position: int) -> None:
        self._table = Table(buffer, position)

    def number(self, slot: int, flags: Any, default: int = 0) -> Any:
        offset = self._offset(slot)
        return self._table.Get(flags, self._table.Pos + offset) if offset else default

    def numbers(self, slot: int, flags: Any) -> list[int]:
        return self._table.GetVectorAsNumpy(flags, self._offset(slot)).tolist()

    def text(self, slot: int) -> str:
        return self._table.String(self._table.Pos + self._offset(slot)).decode()

    def table(self, slot: int) -> "_Fields":
        return self._at(self._table.Pos + self._offset(slot))

    def tables(self, slot: int) -> list["_Fields"]:
        offset = self._offset(slot)
        return [
            self._at(self._table.Vector(offset) + 4 * index) for index in range(self._table.VectorLen(offset))
        ]

    def _at(self, reference: int) -> "_Fields":
        return _Fields(self._table.Bytes, self._table.Indirect(reference))

    def _offset(self, slot: int) -> int:
        return self._table.Offset(4 + 2 * slot)


def _value(kind: int, fields: _Fields, earlier: list[Any], weights: list[bytes]) -> Any:
    match kind:
        case ValueType.NULL:
            return None
        case ValueType.INT:
            return fields.number(0, Int64Flags)
        case ValueType.DOUBLE:
            return float(fields.number(0, Float64Flags))
        case ValueType.BOOL:
            return bool(fields.number(0, BoolFlags))
        case ValueType.STRING:
            return fields.text(0)
        case ValueType.INT_LIST:
            return fields.numbers(0, Int64Flags)
        case ValueType.VALUE_LIST:
            return [earlier[index] for index in fields.numbers(0, Int32Flags)]
        case ValueType.SYM_INT:
            return SymInt(fields.number(0, Int32Flags))
        case ValueType.TENSOR:
            return _tensor(fields, weights)
    raise PtekitError(f"the Vulkan graph has a value of type {kind}, which ptekit does not write")


def _tensor(fields: _Fields, weights: list[bytes]) -> Tensor | Constant:
    if (dtype := _DTYPES.get(fields.number(TensorField.DTYPE, Int8Flags))) is None:
        raise PtekitError("the Vulkan graph has a tensor of a dtype that ptekit does not write")
    shape = tuple(fields.numbers(TensorField.DIMS, Uint32Flags))
    if (constant := fields.number(TensorField.CONSTANT, Int32Flags)) >= 0:
        return Constant(torch.frombuffer(bytearray(weights[constant]), dtype=dtype).view(shape))
    storage, packing = (
        fields.number(slot, Uint8Flags, wire.UNSPECIFIED)
        for slot in (TensorField.STORAGE, TensorField.PACKING)
    )
    memory = fields.number(TensorField.MEMORY, Int32Flags)
    return Tensor(shape, _LAYOUTS.get((storage, packing)), memory if memory >= 0 else None, dtype)
