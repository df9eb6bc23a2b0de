"""Writes a typed graph as the runtime's payload, straight into a flatbuffer."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
import torch
from flatbuffers.number_types import (
    BoolFlags,
    Float64Flags,
    Int8Flags,
    Int32Flags,
    Int64Flags,
    Uint8Flags,
    Uint32Flags,
    Uint64Flags,
)

from ptekit.backends.vulkan.ir import Call, Graph, SymInt, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import argument_key
from ptekit.backends.vulkan.ir.storage import int8_packing
from ptekit.backends.vulkan.payload import wire
from ptekit.backends.vulkan.payload.wire import (
    BytesField,
    CallField,
    GraphField,
    TensorField,
    ValueField,
    ValueType,
)
from ptekit.exir_ext.graph.sizes import bound
from ptekit.exir_ext.graph.text import dtype_name
from ptekit.exir_ext.named_data import NamedData

# A table's field: a number with its flatbuffers type, or the offset of something written earlier.
Field = tuple[Any, Any] | int


def serialize(graph: Graph) -> tuple[bytes, NamedData]:
    """Returns the payload and its weights."""
    writer = _Writer()
    flatbuffer = writer.graph(graph)
    start = _aligned(wire.HEADER.size)
    end = _aligned(start + len(flatbuffer))
    header = wire.HEADER.pack(wire.HEADER_MAGIC, wire.HEADER.size, start, len(flatbuffer), end, 0)
    return (header.ljust(start, b"\0") + flatbuffer).ljust(end, b"\0"), writer.weights


def _aligned(offset: int) -> int:
    return offset + -offset % wire.ALIGNMENT


class _Writer:
    def __init__(self) -> None:
        self.weights = NamedData(wire.ALIGNMENT)
        self._out = flatbuffers.Builder()
        self._ids: dict[Any, int] = {}
        self._values: list[int] = []
        self._constants: list[int] = []
        self._labels: list[tuple[str, str]] = []

    def graph(self, graph: Graph) -> bytes:
        inputs = [self._id(value) for value in graph.inputs]
        calls = [self._call(index, call) for index, call in enumerate(graph.calls)]
        outputs = [self._id(value) for value in graph.outputs]
        if any(name for name, _ in self._labels):
            self._id(wire.WEIGHT_NAMES + json.dumps(self._labels, separators=(",", ":")))
        root = self._table(
            {
                GraphField.VERSION: self._out.CreateString(wire.VERSION),
                GraphField.CALLS: self._tables(calls),
                GraphField.VALUES: self._tables(self._values),
                GraphField.INPUTS: self._numbers(inputs, "<u4"),
                GraphField.OUTPUTS: self._numbers(outputs, "<u4"),
                GraphField.CONSTANTS: self._tables(self._constants),
                GraphField.SHADERS: self._tables([]),
            }
        )
        self._out.Finish(root, wire.GRAPH_IDENTIFIER)
        return bytes(self._out.Output())

    def _call(self, index: int, call: Call) -> int:
        # The last argument is the result, a list of several, or nothing.
        result = call.results[0] if len(call.results) == 1 else (call.results or None)
        ids = [self._id(value) for value in (*call.args.values(), result)]
        return self._table(
            {
                CallField.NODE_ID: (Uint32Flags, index),
                CallField.NAME: self._out.CreateSharedString(call.name),
                CallField.ARGS: self._numbers(ids, "<i4"),
            }
        )

    def _id(self, value: Any) -> int:
        """Returns a value's id, and writes the value when it is first met.

        A list's items are written before the list, as the runtime needs.
        """
        key = argument_key(value)
        if key not in self._ids:
            kind, fields = self._describe(value)
            table = self._table(fields)
            self._ids[key] = len(self._values)
            self._values.append(
                self._table({ValueField.TYPE: (Uint8Flags, int(kind)), ValueField.VALUE: table})
            )
        return self._ids[key]

    def _describe(self, value: Any) -> tuple[ValueType, Mapping[Any, Field]]:
        match value:
            case Tensor() | Weight():
                return ValueType.TENSOR, self._tensor(value)
            case SymInt():
                return ValueType.SYM_INT, {0: (Int32Flags, bound(value.size))}
            case None:
                return ValueType.NULL, {}
            case bool():
                return ValueType.BOOL, {0: (BoolFlags, value)}
            case int():
                return ValueType.INT, {0: (Int64Flags, value)}
            case float():
                return ValueType.DOUBLE, {0: (Float64Flags, value)}
            case str():
                return ValueType.STRING, {0: self._out.CreateString(value)}
        if all(isinstance(item, int) for item in value):
            return ValueType.INT_LIST, {0: self._numbers(value, "<i8")}
        return ValueType.VALUE_LIST, {0: self._numbers([self._id(item) for item in value], "<i4")}

    def _tensor(self, tensor: Tensor | Weight) -> dict[TensorField, Field]:
        memory = tensor.memory if isinstance(tensor, Tensor) else None
        fields: dict[TensorField, Field] = {
            TensorField.DTYPE: (Int8Flags, wire.DTYPES[tensor.dtype]),
            TensorField.DIMS: self._numbers(tensor.bounds, "<u4"),
            TensorField.CONSTANT: (
                Int32Flags,
                self._constant(tensor) if isinstance(tensor, Weight) else wire.NO_ID,
            ),
            TensorField.MEMORY: (Int32Flags, wire.NO_ID if memory is None else memory),
        }
        if not isinstance(tensor, Tensor):
            return fields
        if tensor.dtype == torch.float16:
            # The caller's tensors are float32 even so, and the runtime converts them.
            fields[TensorField.STAGING] = (Int8Flags, wire.DTYPES[torch.float32])
        if tensor.dtype == torch.bool and not tensor.is_declared_bool:
            fields[TensorField.STAGING] = fields[TensorField.DTYPE]
            fields[TensorField.DTYPE] = (Int8Flags, wire.DTYPES[torch.uint8])
        if tensor.layout:
            storage, packing = wire.STORAGE[tensor.layout]
            fields |= {TensorField.STORAGE: (Uint8Flags, storage), TensorField.PACKING: (Uint8Flags, packing)}
        if tensor.dtype == torch.int8:
            fields[TensorField.PACKING] = (Uint8Flags, wire.INT8_PACKINGS[int8_packing(tensor)])
        if tensor.dtype == torch.uint8:
            fields[TensorField.STAGING] = fields[TensorField.DTYPE]
            fields[TensorField.DTYPE] = (Int8Flags, wire.DTYPES[torch.int8])
            fields[TensorField.PACKING] = (Uint8Flags, wire.BYTES_IN_WORDS)
            fields[TensorField.DIMS] = self._numbers([4 * tensor.bounds[0], *tensor.bounds[1:]], "<u4")
        return fields

    def _constant(self, constant: Weight) -> int:
        key = self.weights.add(constant.read())
        fields: dict[BytesField, Field] = {
            BytesField.OFFSET: (Uint64Flags, wire.NAMED_DATA),
            BytesField.LENGTH: (Uint64Flags, len(self.weights[key])),
            BytesField.KEY: self._out.CreateSharedString(key),
        }
        self._labels.append((constant.name, dtype_name(constant.dtype)))
        self._constants.append(self._table(fields))
        return len(self._constants) - 1

    def _table(self, fields: Mapping[Any, Field]) -> int:
        self._out.StartObject(max(fields, default=-1) + 1)
        for slot, field in fields.items():
            if isinstance(field, tuple):
                # Written even if it is the schema's default, so that no default has to be known here.
                self._out.Prepend(*field)
                self._out.Slot(slot)
            else:
                self._out.PrependUOffsetTRelativeSlot(slot, field, 0)
        return self._out.EndObject()

    def _numbers(self, numbers: Sequence[int], dtype: str) -> int:
        return self._out.CreateNumpyVector(np.array(numbers, dtype=dtype))

    def _tables(self, offsets: Sequence[int]) -> int:
        self._out.StartVector(4, len(offsets), 4)
        for offset in reversed(offsets):
            self._out.PrependUOffsetTRelative(offset)
        return self._out.EndVector()
