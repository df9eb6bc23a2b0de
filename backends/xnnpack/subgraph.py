"""Edits the graph of XNNPACK's own nodes and values that ExecuTorch serializes as a delegate's payload."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from executorch.backends.xnnpack import xnnpack_preprocess
from executorch.backends.xnnpack.operators.node_visitor import get_tensor_value
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema
from executorch.backends.xnnpack.serialization import xnnpack_graph_serialize as serializer
from executorch.backends.xnnpack.utils.xnnpack_constants import UINT64_MAX, XNN_INVALID_VALUE_ID
from executorch.exir.backend.backend_details import PreprocessResult

NO_VALUE = XNN_INVALID_VALUE_ID
FLOAT32 = schema.XNNDatatype.xnn_datatype_fp32


@dataclass(frozen=True)
class Constant:
    """A weight or a bias as XNNPACK stores it."""

    datatype: schema.XNNDatatype
    dims: Sequence[int]
    data: torch.Tensor
    # Integers have a scale for each index of `channel_axis`, or for each group of so many elements of a row.
    scales: torch.Tensor | None = None
    channel_axis: int = 0
    group: int | None = None


class Subgraph:
    """A graph under construction, with its constants' bytes. Values are referred to by their ids."""

    def __init__(self, external_count: int) -> None:
        self.graph = schema.XNNGraph(
            version="0",
            xnodes=[],
            xvalues=[],
            num_externs=external_count,
            input_ids=[],
            output_ids=[],
            constant_data=[schema.ConstantDataOffset(0, 0)],
        )
        self._blobs: dict[str, bytes] = {}

    def add_named_data(self, key: str, data: bytes, *_: Any, **__: Any) -> None:
        """Keeps a constant's bytes. ExecuTorch's node visitors call this, as they would on its own store."""
        self._blobs[key] = data

    def dims(self, value: int) -> list[int]:
        return get_tensor_value(self.graph.xvalues[value]).dims

    def floats(self, value: int) -> torch.Tensor:
        """Returns the elements of a float32 constant."""
        entry = self.graph.constant_data[get_tensor_value(self.graph.xvalues[value]).constant_buffer_idx]
        return torch.frombuffer(bytearray(self._blobs[entry.named_key]), dtype=torch.float32).view(
            self.dims(value)
        )

    def add_activation(self, dims: Sequence[int], datatype: Any = FLOAT32, quantization: Any = None) -> int:
        return self._add_value(dims, datatype, quantization, buffer=0)

    def add_constant(self, constant: Constant, use: object = None) -> int:
        """Adds a constant. `use` must tell apart the kernels and the grids that it may be packed for.

        The runtime may cache a packed weight under the key of its bytes alone.
        """
        quantization = None
        if constant.scales is not None:
            scales = self._add_buffer(constant.scales, use=None)
            use = use, self.graph.constant_data[scales].named_key
            shared = {"scale": [], "scale_buffer_idx": scales, "num_scales": constant.scales.numel()}
            if constant.group:
                quantization = schema.PerChannelGroupQuant(channel_dim=0, group_size=constant.group, **shared)
            else:
                quantization = schema.PerChannelQuant(channel_dim=constant.channel_axis, **shared)
        buffer = self._add_buffer(constant.data, (use, list(constant.dims)))
        return self._add_value(constant.dims, constant.datatype, quantization, buffer)

    def add_node(self, operation: Any, debug_handle: int, bounds: Any = None) -> None:
        self.graph.xnodes.append(schema.XNode(operation, debug_handle, bounds))

    def serialize(self) -> PreprocessResult:
        """Returns the payload and its named data, without whatever no output depends on."""
        graph = self.graph
        live = {*graph.input_ids, *graph.output_ids}
        nodes = []
        for node in reversed(graph.xnodes):
            ids = {name: value for name, value in vars(node.xnode_union).items() if name.endswith("_id")}
            if any(value in live for name, value in ids.items() if name.startswith("output")):
                live.update(ids.values())
                nodes.append(node)
        graph.xnodes = nodes[::-1]
        graph.xvalues = [value for number, value in enumerate(graph.xvalues) if number in live]

        buffers = {get_tensor_value(value).constant_buffer_idx for value in graph.xvalues}
        quantizations = (getattr(value.xvalue_union, "quant_params", None) for value in graph.xvalues)
        buffers |= {getattr(quantization, "scale_buffer_idx", 0) for quantization in quantizations}
        store = xnnpack_preprocess.NamedDataStore()
        for number, entry in enumerate(graph.constant_data):
            if number and number in buffers:
                data = self._blobs[entry.named_key]
                store.add_named_data(entry.named_key, data, serializer.CONSTANT_TENSOR_ALIGNMENT)
            else:
                graph.constant_data[number] = schema.ConstantDataOffset(0, 0)
        return PreprocessResult(
            processed_bytes=serializer.serialize_xnnpack_binary(graph, bytearray()),
            debug_handle_map={},
            data_store_output=store.get_named_data_store_output(),
        )

    def _add_buffer(self, tensor: torch.Tensor, use: object) -> int:
        data = tensor.detach().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        digest = hashlib.sha256(data)
        digest.update(repr(use).encode())
        key = digest.hexdigest()
        self._blobs[key] = data
        self.graph.constant_data.append(schema.ConstantDataOffset(UINT64_MAX, len(data), key))
        return len(self.graph.constant_data) - 1

    def _add_value(self, dims: Sequence[int], datatype: Any, quantization: Any, buffer: int) -> int:
        value = len(self.graph.xvalues)
        tensor = schema.XNNTensorValue(
            datatype=datatype,
            num_dims=len(dims),
            dims=list(dims),
            constant_buffer_idx=buffer,
            external_id=NO_VALUE,
            flags=0,
            id_out=value,
        )
        if quantization:
            tensor = schema.XNNQuantizedTensorValue(tensor, quantization)
        self.graph.xvalues.append(schema.XValue(tensor))
        return value
