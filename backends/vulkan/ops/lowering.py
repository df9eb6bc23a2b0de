"""Runs the rules on a partition, to build its typed graph."""

from collections.abc import Callable
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.backends.vulkan.ir import Graph, State, SymInt, Tensor, Weight
from ptekit.backends.vulkan.ir.graph import drop_unused_calls
from ptekit.backends.vulkan.ops import RULES
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.dequantize import dequantize_on_gpu
from ptekit.backends.vulkan.ops.exact import EXACT_STEPS
from ptekit.backends.vulkan.ops.int8.rules import lower_in_int8
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.nans import NAN_KEEPING_STEPS
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.ops.state import add_state, reason_not_to_hold, store_all
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.encodings.layers import layer_using, weight_name
from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.fallbacks import NEEDS_FLOAT32
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, is_getitem, used_results
from ptekit.exir_ext.graph.provenance import debug_handles, describe, mark, marked
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, Size, bound, number_of, size_of
from ptekit.exir_ext.graph.state import updates
from ptekit.exir_ext.partition.lists import listed_module
from ptekit.exir_ext.transforms.conv_clamp import conv_with_clamp
from ptekit.exir_ext.transforms.sensitive_calls import sensitivity_of
from ptekit.exir_ext.verdict import Refusal, require

# On bools these operators compute with ones and zeros, so their results are cast back to bool.
_ARITHMETIC_ON_MASKS = (aten.add.Tensor, aten.mul.Tensor, aten.maximum.default, aten.minimum.default)
_FLOAT32_MARK = "ptekit_kept_in_float32"
_DIGITS_MARK = "ptekit_kept_for_digits"


def lower_program(program: ExportedProgram, options: VulkanOptions) -> Graph:
    if program.graph_signature.user_inputs_to_mutate:
        raise PtekitError(
            "a Vulkan delegate cannot write to an input: use VulkanPartitioner, which does so outside"
        )
    builder = Builder(options)
    ranges = program.range_constraints.items()
    builder.sizes_that_may_be_zero = {Dynamic(symbol, bound=0) for symbol, span in ranges if span.lower == 0}
    specs = programs.input_specs(program)
    buffer_updates = updates(program)
    states: dict[Node, State] = {}
    values: dict[Node, Any] = {
        node: Weight.of(weight.detach(), weight_name(node, specs))
        for node, weight in programs.weights(program).items()
    }
    for node in program.graph.nodes:
        try:
            if node.op == "output":
                results = programs.outputs(program.graph)
                require(all(isinstance(result, Node) for result in results), "an output is not a tensor")
                outputs = [_output(builder, values[result]) for result in results[len(buffer_updates) :]]
                new_contents = {
                    states[buffer]: _output(builder, values[value])
                    for buffer, value in buffer_updates.items()
                }
                builder.graph.outputs = store_all(builder, new_contents, outputs)
            elif node in buffer_updates:
                if reason := reason_not_to_hold(node, options):
                    raise Refusal(reason)
                states[node] = add_state(builder, node, values[node])
                values[node] = view(builder, states[node], values[node].shape)
            elif node.op == "placeholder":
                values[node] = values.get(node) or add_input(builder, node)
            elif is_getitem(node):
                values[node] = values[node.args[0]][node.args[1]] if node.users else None
            elif aten_op(node) is dequantize:
                values[node] = QuantizedWeight.of(node, values.__getitem__)
            else:
                require(aten_op(node) in RULES, RULES.no_rule)
                if reason := reason_for_float32(node, options):
                    builder.graph.float32_reasons |= dict.fromkeys(debug_handles(node), reason)
                    if reason == marked(node, _DIGITS_MARK):
                        builder.graph.kept_for_digits.update(debug_handles(node))
                values[node] = lower_node(builder, node, values.__getitem__)
        except Refusal as refusal:
            raise PtekitError(f"cannot lower {describe(node)} to Vulkan: {refusal}") from None
    # Rules look through views and permutes, which leaves some of those unused.
    drop_unused_calls(builder.graph)
    return builder.graph


def keep_in_float32(node: Node, reason: str, *, is_for_digits: bool = False) -> None:
    """Marks a node, so that `force_fp16` leaves its calls in float32, for its digits or its range."""
    mark(node, _FLOAT32_MARK, reason)
    if is_for_digits:
        mark(node, _DIGITS_MARK, reason)


def reason_for_float32(node: Node, options: VulkanOptions) -> str | None:
    if listed := listed_module(node, options.float32_modules):
        return f"float32_modules has {listed}"
    return marked(node, _FLOAT32_MARK) or marked(node, NEEDS_FLOAT32)


def _dtype_on_gpu(builder: Builder, dtype: torch.dtype, node: Node | None) -> torch.dtype:
    """Returns the dtype of a result of `node` on the GPU, or that of an input if `node` is None.

    The runtime converts fp16 as it enters and leaves the delegate, so a cast at the boundary costs nothing.
    """
    is_cast = node is None or aten_op(node) in CASTS
    return torch.float32 if dtype == torch.float16 and is_cast else builder.gpu_dtype(dtype)


def add_input(builder: Builder, node: Node) -> Tensor | Size:
    """Adds a node's value to the graph's inputs, as a tensor or a dynamic size."""
    value = node.meta["val"]
    if isinstance(value, torch.Tensor):
        shape = _shape(value)
        dtype = value.dtype if value.dtype == torch.uint8 else _dtype_on_gpu(builder, value.dtype, None)
        tensor = Tensor(shape, dtype=dtype)
        builder.add_input(tensor)
        return tensor
    size = _number(value)
    builder.add_input(SymInt(size))
    return size


def _output(builder: Builder, value: Any) -> Any:
    if isinstance(value, QuantizedWeight):
        return dequantize_on_gpu(builder, value)
    if isinstance(value, Weight):
        return builder.cast(value, builder.gpu_dtype(value.dtype))
    if isinstance(value, int):
        # A formula such as `8 * n // n` is a constant, but only what a call computes can be an output.
        constant = value
        value = Dynamic(sympy.Integer(constant), constant)
        builder.compute_size("add", constant, 0, value)
    return builder.at_run_time(value)


def lower_node(builder: Builder, node: Node, operand: Callable[[Node], Any]) -> Any:
    """Runs a node's rule, and checks its results against PyTorch's. `operand` gives each input's value."""
    expected = node.meta["val"]
    is_list = isinstance(expected, list | tuple)
    wanted = sorted(used_results(node) | {0}) if is_list else [0]
    op = aten_op(node)
    builder.debug_handles = debug_handles(node)
    _choose_overrides(builder, node)
    if not is_list and not isinstance(expected, torch.Tensor):
        size = _number(expected)
        if isinstance(size, int):
            return size
        return RULES.lower(node, builder, *map_arg(node.args, operand), size=size)

    def argument(source: Node) -> Any:
        """Returns an input's value. Only the rule of its own layer gets a weight still quantized."""
        value = operand(source)
        if not isinstance(value, QuantizedWeight):
            return value
        is_weight = layer_using(source, node) or (op is conv_with_clamp and source is node.args[1])
        return value if is_weight else dequantize_on_gpu(builder, value)

    args = [_as_lists(arg) for arg in map_arg(tuple(arguments(node).values()), argument)]
    first = expected[0] if is_list else expected
    shape = _shape(first)
    dtype = _dtype_on_gpu(builder, first.dtype, node)
    lowered = lower_in_int8(builder, node, args, shape)
    if lowered is None:
        lowered = RULES.lower(node, builder, *args, shape=shape, dtype=dtype)
    results = lowered if isinstance(lowered, list) else [lowered]
    if dtype == torch.bool and op in _ARITHMETIC_ON_MASKS:
        results = [builder.cast(results[0], dtype)]
    for index in wanted:
        require(index < len(results), f"its result number {index} is read, and only the first is lowered")
        example = expected[index] if is_list else expected
        has_dtype = builder.gpu_dtype(results[index].dtype) == _dtype_on_gpu(builder, example.dtype, node)
        require(has_dtype, f"it is not lowered for {example.dtype}")
        _adopt_shape(builder, results[index], _shape(example))
    return results if is_list else results[0]


def _choose_overrides(builder: Builder, node: Node) -> None:
    builder.sensitivity = sensitivity_of(node)
    builder.overrides = [NAN_KEEPING_STEPS] if builder.sensitivity.keeps_nans else []
    if builder.sensitivity.exactness:
        builder.overrides.append(EXACT_STEPS)
        builder.graph.exact.update(builder.debug_handles)
        builder.keep_in_float32("the model rounds or compares its result")


def _adopt_shape(builder: Builder, result: Tensor | Weight, shape: Shape) -> None:
    """Gives a result PyTorch's formulas for its dynamic sizes, so that later nodes' sizes match them."""
    require(
        result.bounds == tuple(map(bound, shape)),
        f"the runtime would give it the shape {list(result.bounds)}",
    )
    if isinstance(result, Tensor):
        result.shape = shape
        builder.learn_sizes(result)


def _shape(tensor: torch.Tensor) -> Shape:
    shape = tuple(map(size_of, tensor.shape))
    require(0 not in shape, "a tensor is empty")
    return shape


def _number(value: Any) -> Size:
    require(isinstance(value, torch.SymInt), "it has a value that is neither a tensor nor a dynamic size")
    return number_of(value)


def _as_lists(arg: Any) -> Any:
    return [_as_lists(item) for item in arg] if isinstance(arg, list | tuple) else arg
