"""Reads a payload, ptekit's or stock's, into a typed graph. Every size is then its upper bound."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.backends.vulkan import wire
from ptekit.backends.vulkan.graph import MAX_RANK, Call, Constant, Graph, SymInt, Tensor
from ptekit.backends.vulkan.wire import BytesField, CallField, GraphField, TensorField, ValueField, ValueType
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer, Table

Bytes = bytes | memoryview

_DTYPES = {number: dtype for dtype, number in wire.DTYPES.items()}
_LAYOUTS = {numbers: layout for layout, numbers in wire.STORAGE.items()}
# Each with its default.
_NUMBERS = {ValueType.INT: ("q", 0), ValueType.DOUBLE: ("d", 0.0), ValueType.BOOL: ("?", False)}
_LISTS = {ValueType.INT_LIST: "q", ValueType.DOUBLE_LIST: "d", ValueType.BOOL_LIST: "?"}


@dataclass(eq=False)
class ForeignTensor(Tensor):
    """Has a layout that ptekit never chooses."""

    storage: str = ""


def deserialize(payload: Bytes, named_data: Mapping[str, Bytes] | None) -> Graph:
    """With no `named_data`, no weight is read, and constants have only their shapes."""
    root, inline = _open(payload)
    weights = (
        None
        if named_data is None
        else [_weight(entry, inline, named_data) for entry in root.tables(GraphField.CONSTANTS)]
    )
    values: list[Any] = []
    for entry in root.tables(GraphField.VALUES):
        values.append(
            _value(entry.number(ValueField.TYPE, "B"), entry.table(ValueField.VALUE), values, weights)
        )

    def call(entry: Table) -> Call:
        *args, last = _pick(values, entry.numbers(CallField.ARGS, "i")) or [None]
        results = last if isinstance(last, list) else [last]
        return Call(
            entry.text(CallField.NAME), args, [each for each in results if isinstance(each, Tensor | SymInt)]
        )

    return Graph(
        inputs=_pick(values, root.numbers(GraphField.INPUTS, "I")),
        calls=[call(entry) for entry in root.tables(GraphField.CALLS)],
        outputs=_pick(values, root.numbers(GraphField.OUTPUTS, "I")),
    )


def is_ours(payload: Bytes) -> bool:
    return _open(payload)[0].text(GraphField.VERSION) == wire.VERSION


def weight_keys(payload: Bytes) -> list[str]:
    keys = (entry.text(BytesField.KEY) for entry in _open(payload)[0].tables(GraphField.CONSTANTS))
    return list(dict.fromkeys(filter(None, keys)))


def _open(payload: Bytes) -> tuple[Table, Flatbuffer]:
    """The graph, and the weights that follow it."""
    whole = Flatbuffer(payload)
    magic, _, start, size, data_start, data_size = wire.HEADER.unpack(whole.bytes(0, wire.HEADER.size))
    if magic != wire.HEADER_MAGIC:
        raise Damaged("this is not a Vulkan delegate's payload")
    return Flatbuffer(whole.bytes(start, size)).root(), Flatbuffer(whole.bytes(data_start, data_size))


def _weight(entry: Table, inline: Flatbuffer, named_data: Mapping[str, Bytes]) -> Bytes:
    if not (key := entry.text(BytesField.KEY)):
        return inline.bytes(entry.number(BytesField.OFFSET, "Q"), entry.number(BytesField.LENGTH, "Q"))
    if key not in named_data:
        raise UsageError(f"the weight {key} is in neither the program nor its data file")
    return named_data[key]


def _pick(values: list[Any], indices: list[int]) -> list[Any]:
    if not all(0 <= index < len(values) for index in indices):
        raise Damaged("the Vulkan graph refers to a value that it lacks")
    return [values[index] for index in indices]


def _value(kind: int, fields: Table | None, earlier: list[Any], weights: list[Bytes] | None) -> Any:
    if fields is None or not ValueType.NULL <= kind <= max(ValueType):
        raise Damaged("the Vulkan graph has a value of no known type")
    match kind := ValueType(kind):
        case ValueType.NULL:
            return None
        case ValueType.STRING:
            return fields.text(0)
        case ValueType.VALUE_LIST:
            items = _pick(earlier, fields.numbers(0, "i"))
            if any(isinstance(item, list) for item in items):
                raise Damaged("the Vulkan graph has a list of lists")
            return items
        case ValueType.SYM_INT:
            return SymInt(fields.number(0, "i"))
        case ValueType.TENSOR:
            return _tensor(fields, weights)
    return fields.number(0, *_NUMBERS[kind]) if kind in _NUMBERS else fields.numbers(0, _LISTS[kind])


def _tensor(fields: Table, weights: list[Bytes] | None) -> Tensor | Constant:
    dtype, shape = (
        _DTYPES.get(fields.number(TensorField.DTYPE, "b")),
        tuple(fields.numbers(TensorField.DIMS, "I")),
    )
    if dtype is None or len(shape) > 2 * MAX_RANK or math.prod(max(size, 1) for size in shape) >= 2**48:
        raise Damaged("the Vulkan graph has a tensor of an impossible dtype or shape")
    if (constant := fields.number(TensorField.CONSTANT, "i")) >= 0:
        return Constant(_constant(shape, dtype, None if weights is None else _pick(weights, [constant])[0]))

    storage, packing = (
        fields.number(slot, "B", wire.UNSPECIFIED) for slot in (TensorField.STORAGE, TensorField.PACKING)
    )
    number = fields.number(TensorField.MEMORY, "i")
    memory = number if number >= 0 else None
    if layout := _LAYOUTS.get((storage, packing)):
        return Tensor(shape, layout, memory, dtype)
    words = wire.PACKINGS.get(packing, f"layout-{packing}"), wire.STORAGES.get(storage, f"storage {storage}")
    return ForeignTensor(shape, None, memory, dtype, " ".join(words))


def _constant(shape: tuple[int, ...], dtype: torch.dtype, data: Bytes | None) -> torch.Tensor:
    size = math.prod(shape) * dtype.itemsize
    if data is None or not size:
        return torch.empty(shape, dtype=dtype, device="meta" if data is None else "cpu")
    if len(data) < size:
        raise Damaged("a weight of the Vulkan graph is shorter than its shape")
    return torch.frombuffer(bytearray(data[:size]), dtype=dtype).view(shape)
