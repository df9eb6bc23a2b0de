"""Reads a payload, from ptekit or from ExecuTorch's exporter, into a typed graph.

A payload has no formulas for dynamic sizes, so every size in the graph is its upper bound.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Graph, Layout, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.ir.storage import int8_packing
from ptekit.backends.vulkan.ir.values import ForeignTensor
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.movement import PREPACK
from ptekit.backends.vulkan.kernels.parameter import ParameterKind
from ptekit.backends.vulkan.payload import wire
from ptekit.backends.vulkan.payload.wire import (
    BytesField,
    CallField,
    GraphField,
    TensorField,
    ValueField,
    ValueType,
)
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.payload_facts import WeightPart
from ptekit.exir_ext.pte.flatbuffer import Damaged, Flatbuffer, Table

Bytes = bytes | memoryview

_DTYPES = {number: dtype for dtype, number in wire.DTYPES.items()}
_LAYOUTS = {numbers: layout for layout, numbers in wire.STORAGE.items()}
# A tensor beyond these limits, which are far above the runtime's, means that the payload is damaged.
_HIGHEST_RANK = 16
_MOST_ELEMENTS = 2**48
# The `struct` code and the default of each type of number, and the code of each type of list.
_NUMBERS = {ValueType.INT: ("q", 0), ValueType.DOUBLE: ("d", 0.0), ValueType.BOOL: ("?", False)}
_LISTS = {ValueType.INT_LIST: "q", ValueType.DOUBLE_LIST: "d", ValueType.BOOL_LIST: "?"}


def deserialize(payload: Bytes, named_data: Mapping[str, Bytes] | None) -> Graph:
    """Returns a payload's graph. If `named_data` is None, its constants have only their shapes."""
    root, inline = _open(payload)
    weights = None
    if named_data is not None:
        weights = [_weight(entry, inline, named_data) for entry in root.tables(GraphField.CONSTANTS)]
    entries = [
        (entry.text(CallField.NAME), entry.numbers(CallField.ARGS, "i"))
        for entry in root.tables(GraphField.CALLS)
    ]
    state = _state_ids(entries)
    values: list[Any] = []
    for entry in root.tables(GraphField.VALUES):
        value = _value(entry.number(ValueField.TYPE, "B"), entry.table(ValueField.VALUE), values, weights)
        if len(values) in state and type(value) is Tensor:
            value = State(**vars(value))
        values.append(value)

    for weight, (name, _) in zip((x for x in values if isinstance(x, Weight)), _labels(root), strict=False):
        weight.name = name
    return Graph(
        inputs=_pick(values, root.numbers(GraphField.INPUTS, "I")),
        calls=[_call(name, _pick(values, ids)) for name, ids in entries],
        outputs=_pick(values, root.numbers(GraphField.OUTPUTS, "I")),
    )


def call_identifiers(payload: Bytes) -> list[int]:
    """Returns the identifier by which the profiler reports each call.

    In ptekit's payloads it is the index.
    """
    return [entry.number(CallField.NODE_ID, "I") for entry in _open(payload)[0].tables(GraphField.CALLS)]


def is_ours(payload: Bytes) -> bool:
    """Says whether ptekit wrote the payload."""
    return _open(payload)[0].text(GraphField.VERSION) == wire.VERSION


def weight_keys(payload: Bytes) -> list[str]:
    """Returns the keys of the named data that the payload loads."""
    keys = (entry.text(BytesField.KEY) for entry in _open(payload)[0].tables(GraphField.CONSTANTS))
    return list(dict.fromkeys(filter(None, keys)))


def weight_parts(payload: Bytes) -> list[WeightPart]:
    root = _open(payload)[0]
    pairs = zip(root.tables(GraphField.CONSTANTS), _labels(root), strict=False)
    return [WeightPart(name, entry.text(BytesField.KEY), dtype) for entry, (name, dtype) in pairs if name]


def _labels(root: Table) -> list[tuple[str, str]]:
    """Returns each constant's name and dtype, or an empty list if the payload does not name its weights."""
    for entry in list(root.tables(GraphField.VALUES))[-1:]:
        fields = entry.table(ValueField.VALUE)
        text = fields.text(0) if fields and entry.number(ValueField.TYPE, "B") == ValueType.STRING else ""
        if text.startswith(wire.WEIGHT_NAMES):
            try:
                return [
                    (str(name), str(dtype))
                    for name, dtype in json.loads(text.removeprefix(wire.WEIGHT_NAMES))
                ]
            except (RecursionError, TypeError, ValueError):
                raise Damaged("the names of the Vulkan graph's weights cannot be read") from None
    return []


def _open(payload: Bytes) -> tuple[Table, Flatbuffer]:
    """Returns the graph's root table, and the inline weights that follow the graph."""
    whole = Flatbuffer(payload)
    magic, _, start, size, data_start, data_size = wire.HEADER.unpack(whole.bytes(0, wire.HEADER.size))
    if magic != wire.HEADER_MAGIC:
        raise Damaged("this is not a Vulkan delegate's payload")
    return Flatbuffer(whole.bytes(start, size)).root(), Flatbuffer(whole.bytes(data_start, data_size))


def _call(name: str, values: list[Any]) -> Call:
    *args, last = values or [None]
    outputs = last if isinstance(last, list) else [last]
    results = [output for output in outputs if isinstance(output, Tensor | SymInt)]
    kernel = KERNELS.get(name)
    if kernel and len(args) == len(kernel.parameters):
        return kernel.call(kernel.bind(*args), results)
    return Call(name, {f"argument {position}": arg for position, arg in enumerate(args)}, results)


def _state_ids(calls: list[tuple[str, list[int]]]) -> set[int]:
    """Returns the ids of the values that are state, for which the format has no mark.

    State is either updated in place, or uploaded and then written again.
    """
    uploaded: set[int] = set()
    written: set[int] = set()
    updated_in_place: set[int] = set()
    for name, ids in calls:
        if name == PREPACK:
            uploaded.update(ids[-1:])
        else:
            written.update(ids[-1:])
        parameters = KERNELS[name].parameters.values() if name in KERNELS else ()
        for value_id, parameter in zip(ids, parameters, strict=False):
            if parameter.kind is ParameterKind.STATE:
                updated_in_place.add(value_id)
    return (uploaded & written) | updated_in_place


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


def _tensor(fields: Table, weights: list[Bytes] | None) -> Tensor | Weight:
    dtype = _DTYPES.get(fields.number(TensorField.DTYPE, "b"))
    shape = tuple(fields.numbers(TensorField.DIMS, "I"))
    is_possible = len(shape) <= _HIGHEST_RANK and math.prod(max(size, 1) for size in shape) < _MOST_ELEMENTS
    if dtype is None or not is_possible:
        raise Damaged("the Vulkan graph has a tensor of an impossible dtype or shape")
    constant = fields.number(TensorField.CONSTANT, "i")
    if constant >= 0:
        return _constant(shape, dtype, None if weights is None else _pick(weights, [constant])[0])

    storage = fields.number(TensorField.STORAGE, "B", wire.UNSPECIFIED)
    packing = fields.number(TensorField.PACKING, "B", wire.UNSPECIFIED)
    allocation = fields.number(TensorField.MEMORY, "i")
    memory = allocation if allocation >= 0 else None
    staged_as = _DTYPES.get(fields.number(TensorField.STAGING, "b", wire.NO_DTYPE))
    if packing == wire.BYTES_IN_WORDS and staged_as == torch.uint8:
        # The first axis is declared four times as long as it is.
        true_shape = (*(size // 4 for size in shape[:1]), *shape[1:])
        return Tensor(true_shape, Layout.BUFFER, memory, torch.uint8)
    is_declared_bool = dtype == torch.bool
    if dtype == torch.uint8 and staged_as == torch.bool:
        dtype = torch.bool
    if dtype == torch.int8:
        packed = Tensor(shape, Layout.BUFFER, memory, dtype)
        if packing == wire.INT8_PACKINGS[int8_packing(packed)]:
            return packed
    elif layout := _LAYOUTS.get((storage, packing)):
        return Tensor(shape, layout, memory, dtype, is_declared_bool)

    packing_name = wire.PACKINGS.get(packing, f"layout-{packing}")
    storage_name = wire.STORAGES.get(storage, f"storage {storage}")
    is_texture = storage in wire.STORAGES and storage_name != "buffer"
    return ForeignTensor(
        shape,
        memory=memory,
        dtype=dtype,
        is_declared_bool=is_declared_bool,
        storage=f"{packing_name} {storage_name}",
        packed_axis=_packed_axis(packing, shape) if is_texture else None,
        is_2d=storage_name == "2D texture",
    )


def _packed_axis(packing: int, shape: tuple[int, ...]) -> int:
    """Returns the axis along which a texture is packed, as a negative index."""
    if packing < 3:
        # The layouts 0, 1 and 2 pack the width, the height and the channels.
        return -1 - packing
    # By default, the runtime packs the channels if there are several, and otherwise the width.
    has_channels = len(shape) >= 3 and shape[-3] > 1
    return -3 if has_channels else -1


def _constant(shape: tuple[int, ...], dtype: torch.dtype, data: Bytes | None) -> Weight:
    size = math.prod(shape) * dtype.itemsize
    if data is None:
        return Weight(shape, dtype)
    if not size:
        return Weight.of(torch.empty(shape, dtype=dtype))
    if len(data) < size:
        raise Damaged("a weight of the Vulkan graph is shorter than its shape")
    return Weight(shape, dtype, lambda: torch.frombuffer(bytearray(data[:size]), dtype=dtype).view(shape))
