"""Turns the float nodes that ExecuTorch's visitors define into the quantized nodes that were assigned."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from executorch.backends.xnnpack.serialization import xnnpack_graph_schema as schema

from ptekit.backends.xnnpack import weights
from ptekit.backends.xnnpack.kernels import Assignment, Kernel, channel_scales
from ptekit.backends.xnnpack.subgraph import NO_VALUE, Constant, Subgraph
from ptekit.exir_ext.encodings.grid import Grid
from ptekit.exir_ext.encodings.packed import Packed
from ptekit.exir_ext.int8.layers import accumulator_scales

_LAYERS = (schema.XNNFullyConnected, schema.XNNConv2d, schema.XNNDepthwiseConv2d, schema.XNNConvTranspose2d)
# These nodes only move or select elements, so their results stay on their input's grid.
_SELECTIONS = (schema.XNNStaticTranspose, schema.XNNStaticReshape, schema.XNNMaxPooling2d)


@dataclass(frozen=True)
class _Int8Value:
    value: int
    grid: Grid


class QuantizedNodes:
    """Adds nodes to a subgraph, in order, each in the precision that was assigned to its call.

    Every float value is still defined. One that lies on a grid also has an int8 value, which later int8 nodes
    read in its place. So between two of those, the conversion to floats is dead code.
    """

    def __init__(self, subgraph: Subgraph) -> None:
        self._subgraph = subgraph
        # The weights of linear layers, by the float value that stands in for each, and has no data.
        self.linear_weights: dict[int, Packed] = {}
        # These two are keyed by the float value.
        self._int8: dict[int, _Int8Value] = {}
        self._dynamic_int8: dict[tuple[int, int], int] = {}

    def add(self, node: schema.XNode, assignment: Assignment | None) -> None:
        operation = node.xnode_union
        if assignment and isinstance(operation, _LAYERS):
            self._add_layer(node, assignment)
        elif assignment and assignment.kernel is Kernel.STATIC_INT8 and isinstance(operation, schema.XNNAdd):
            left, right, result = assignment.grids
            left_input = self._as_int8(operation.input1_id, left, node.debug_handle)
            right_input = self._as_int8(operation.input2_id, right, node.debug_handle)
            self._add_in_int8(node, result, input1_id=left_input, input2_id=right_input)
        elif isinstance(operation, _SELECTIONS) and (source := self._int8.get(operation.input_id)):
            self._add_in_int8(node, source.grid, input_id=source.value)
        else:
            self._subgraph.add_node(operation, node.debug_handle, node.output_min_max)

    def add_rounding(self, x: int, result: int, grid: Grid, handle: int) -> None:
        """Adds a `round_to_grid`. It only renames a value that is on that grid already."""
        rounded = self._int8.get(x)
        if not (rounded and rounded.grid == grid):
            if bounds := _clamp_for(grid):
                clamped = self._subgraph.add_activation(self._subgraph.dims(x))
                self._subgraph.add_node(schema.XNNClamp(x, clamped, flags=0), handle, bounds)
                x = clamped
            rounded = self._quantize(x, grid, handle)
        self._define_floats(result, rounded, handle)

    def _add_layer(self, node: schema.XNode, assignment: Assignment) -> None:
        layer = node.xnode_union
        packed = self.linear_weights.get(layer.filter_id)
        if assignment.kernel is Kernel.STATIC_INT8:
            self._add_static_layer(node, assignment, packed)
        elif packed and assignment.kernel is not Kernel.FP16_WEIGHT:
            self._add_integer_linear(node, assignment.kernel, weights.integer_weight(packed))
        else:
            weight = packed.decode() if packed else self._subgraph.floats(layer.filter_id)
            x = layer.input1_id
            if assignment.kernel is Kernel.DYNAMIC_INT8:
                x = self._as_dynamic_int8(x, node.debug_handle, axes=3)
                stored = weights.int8_weight(weight, torch.tensor(assignment.scales), channel_axis=0)
            else:
                stored = weights.fp16_weight(weight)
            layer = replace(layer, input1_id=x, filter_id=self._subgraph.add_constant(stored, assignment))
            self._subgraph.add_node(layer, node.debug_handle, node.output_min_max)

    def _add_static_layer(self, node: schema.XNode, assignment: Assignment, packed: Packed | None) -> None:
        subgraph = self._subgraph
        layer = node.xnode_union
        source, result = assignment.grids
        scales = channel_scales(packed) if packed else torch.tensor(assignment.scales)
        assert scales is not None
        bias = None if layer.bias_id == NO_VALUE else subgraph.floats(layer.bias_id)
        weight = weights.int8_weight(
            packed.decode() if packed else subgraph.floats(layer.filter_id),
            accumulator_scales(scales, bias, source, result),
            channel_axis=3 if isinstance(layer, schema.XNNDepthwiseConv2d) else 0,
        )
        operands = {"filter_id": subgraph.add_constant(weight, assignment.grids)}
        if bias is not None:
            operands["bias_id"] = subgraph.add_constant(weights.bias_for(bias, weight, source))
        x = self._as_int8(layer.input1_id, source, node.debug_handle)
        self._add_in_int8(node, result, input1_id=x, **operands)

    def _add_integer_linear(self, node: schema.XNode, kernel: Kernel, weight: weights.IntegerWeight) -> None:
        """Adds a linear layer. Its offsets take a second, small one, on the sums of the input's groups."""
        subgraph = self._subgraph
        layer = node.xnode_union
        handle = node.debug_handle

        def linear(source: int, constant: Constant, bias: int = NO_VALUE) -> int:
            result = subgraph.add_activation([*subgraph.dims(source)[:-1], constant.dims[0]])
            stored = subgraph.add_constant(constant, kernel)
            subgraph.add_node(schema.XNNFullyConnected(source, stored, bias, result, flags=0), handle)
            return result

        def add(left: int, right: int) -> int:
            result = subgraph.add_activation(subgraph.dims(left))
            subgraph.add_node(schema.XNNAdd(left, right, result, flags=0), handle)
            return result

        if kernel is Kernel.DYNAMIC_INT8:
            x = self._as_dynamic_int8(layer.input1_id, handle, axes=1)
            total = linear(x, weight.integers, layer.bias_id)
        else:
            x = layer.input1_id
            total = linear(x, weight.integers)
            # This kernel would multiply a bias by the weight's scales.
            if layer.bias_id != NO_VALUE:
                total = add(total, layer.bias_id)
        if weight.offsets:
            sums = linear(x, weights.summing_weight(weight.integers.dims[1], weight.offsets.dims[1]))
            add(total, linear(sums, weight.offsets))
        last = subgraph.graph.xnodes[-1]
        last.xnode_union.output_id = layer.output_id
        last.output_min_max = node.output_min_max

    def _add_in_int8(self, node: schema.XNode, grid: Grid, **operands: int) -> None:
        """Adds a node with int8 operands in place of its own, and with its result on this grid."""
        floats = node.xnode_union.output_id
        result = _Int8Value(self._int8_like(floats, grid), grid)
        operation = replace(node.xnode_union, output_id=result.value, **operands)
        self._subgraph.add_node(operation, node.debug_handle, _clamp_for(grid))
        self._define_floats(floats, result, node.debug_handle)

    def _as_int8(self, floats: int, grid: Grid, handle: int) -> int:
        """Returns the integers of a value that is on this grid, perhaps from before the partition."""
        if floats not in self._int8:
            self._int8[floats] = self._quantize(floats, grid, handle)
        return self._int8[floats].value

    def _as_dynamic_int8(self, floats: int, handle: int, axes: int) -> int:
        """Returns a value as int8, with a grid for each slice that spans so many of the last axes."""
        if (floats, axes) not in self._dynamic_int8:
            datatype = schema.XNNDatatype.xnn_datatype_qdint8
            dims = self._subgraph.dims(floats)
            result = self._subgraph.add_activation(dims, datatype, schema.PerTokenDynamicQuant(axes))
            self._subgraph.add_node(schema.XNNConvert(floats, result, flags=0), handle)
            self._dynamic_int8[floats, axes] = result
        return self._dynamic_int8[floats, axes]

    def _quantize(self, floats: int, grid: Grid, handle: int) -> _Int8Value:
        result = self._int8_like(floats, grid)
        self._subgraph.add_node(schema.XNNConvert(floats, result, flags=0), handle)
        return _Int8Value(result, grid)

    def _define_floats(self, floats: int, source: _Int8Value, handle: int) -> None:
        self._int8[floats] = source
        self._subgraph.add_node(schema.XNNConvert(source.value, floats, flags=0), handle)

    def _int8_like(self, floats: int, grid: Grid) -> int:
        datatype = schema.XNNDatatype.xnn_datatype_qint8
        quantization = schema.PerTensorQuant(grid.scale, grid.zero)
        return self._subgraph.add_activation(self._subgraph.dims(floats), datatype, quantization)


def _clamp_for(grid: Grid) -> Any:
    """Returns the bounds of a grid that is narrower than an int8, and None for one that is not."""
    return None if grid == Grid(grid.scale, grid.zero) else schema.OutputMinMax(*grid.bounds)
