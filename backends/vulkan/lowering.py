"""Runs the rules of `ops/`: on one node to judge it, or on a partition to build its typed graph."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import Node
from torch.fx.node import map_arg

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import Constant, Graph, SymInt, Tensor, drop_unused_calls
from ptekit.backends.vulkan.narrowing import needs_64_bits
from ptekit.backends.vulkan.ops import RULES
from ptekit.backends.vulkan.ops.indexing import INDEXING
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.exir_ext.errors import PtekitError
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.operators import arguments, aten_op, is_getitem, used_results
from ptekit.exir_ext.graph.provenance import debug_handles, describe
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, bound, size_of
from ptekit.exir_ext.verdict import Refusal, Verdict, require

_NO_RULE = "the Vulkan backend has no lowering for it"
_MOST_VERDICTS = 4096
_verdicts: dict[Any, Verdict] = {}


def verdict(node: Node, constants: Mapping[Node, torch.Tensor], options: VulkanOptions) -> Verdict:
    """Lowers a node into a graph that is thrown away, so what is accepted is what can be built."""
    if aten_op(node) not in RULES:
        return Verdict(False, _NO_RULE)
    if options.downcast_64_bit and needs_64_bits(node, constants):
        return Verdict(False, "it has int64 values that are known not to fit 32 bits")
    # A model repeats its layers, and ExecuTorch asks about each several times.
    if (likeness := _likeness(node, constants)) is None:
        return _try_lowering(node, constants, options)
    if (likeness, options) not in _verdicts:
        if len(_verdicts) >= _MOST_VERDICTS:
            _verdicts.clear()
        _verdicts[likeness, options] = _try_lowering(node, constants, options)
    return _verdicts[likeness, options]


def _likeness(node: Node, constants: Mapping[Node, torch.Tensor]) -> tuple[Any, ...] | None:
    """All that a rule can see of a call on tensors of fixed size. None for any other call."""
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    if not all(isinstance(value, torch.Tensor) and not value._has_symbolic_sizes_strides for value in values):
        return None
    tensors = tuple((value.shape, value.stride(), value.storage_offset(), value.dtype) for value in values)
    roles = {read: (position, read in constants) for position, read in enumerate(node.all_input_nodes)}
    return node.target, RULES[aten_op(node)], tensors, repr(map_arg((node.args, node.kwargs), roles.get))


def _try_lowering(node: Node, constants: Mapping[Node, torch.Tensor], options: VulkanOptions) -> Verdict:
    builder = Builder(options)

    def operand(read: Node) -> Any:
        value = read.meta["val"]
        if read in constants:
            return Constant(torch.empty(value.shape, dtype=value.dtype, device="meta"))
        return _add_input(builder, read)

    try:
        _lower_node(builder, node, operand)
    except Refusal as refusal:
        return Verdict(False, str(refusal))
    # An index that is in range fits 32 bits, and a constant is checked.
    computed = [
        read for read in node.all_input_nodes if read not in constants and aten_op(node) not in INDEXING
    ]
    if any(tensor.dtype == torch.int64 for read in computed for tensor in programs.tensors_of(read)):
        builder.approximate("int64 is narrowed to 32 bits (downcast_64_bit=False avoids it)")
    if options.force_fp16 and builder.dtype == torch.float32:
        builder.approximate("it may be computed in float16, as force_fp16 asks")
    return Verdict(True, "the Vulkan backend lowers it", tuple(builder.approximations))


def lower_program(program: ExportedProgram, options: VulkanOptions) -> Graph:
    if any(spec.kind != OutputKind.USER_OUTPUT for spec in program.graph_signature.output_specs):
        raise PtekitError(
            "a Vulkan delegate cannot hold state: use VulkanPartitioner, which keeps it outside"
        )
    builder = Builder(options)
    values: dict[Node, Any] = {
        node: Constant(weight.detach()) for node, weight in programs.constants(program).items()
    }
    for node in program.graph.nodes:
        try:
            if node.op == "output":
                results = programs.outputs(program.graph)
                require(all(isinstance(result, Node) for result in results), "an output is not a tensor")
                builder.graph.outputs = [_output(builder, values[result]) for result in results]
            elif node.op == "placeholder":
                values[node] = values.get(node) or _add_input(builder, node)
            elif is_getitem(node):
                values[node] = values[node.args[0]][node.args[1]] if node.users else None
            else:
                require(aten_op(node) in RULES, _NO_RULE)
                values[node] = _lower_node(builder, node, values.__getitem__)
        except Refusal as refusal:
            raise PtekitError(f"cannot lower {describe(node)} to Vulkan: {refusal}") from None
    # Rules look through views and permutes, which leaves some of those unread.
    drop_unused_calls(builder.graph)
    return builder.graph


def _add_input(builder: Builder, node: Node) -> Tensor | Dynamic:
    value = node.meta["val"]
    if isinstance(value, torch.Tensor):
        tensor = Tensor(_shape(value), dtype=builder.gpu_dtype(value.dtype))
        builder.add_input(tensor)
        return tensor
    size = _dynamic_size(value)
    builder.add_input(SymInt(size))
    return size


def _output(builder: Builder, value: Any) -> Any:
    if isinstance(value, Constant):
        return builder.cast(value, builder.gpu_dtype(value.dtype))
    return builder.at_run_time(value)


def _lower_node(builder: Builder, node: Node, operand: Callable[[Node], Any]) -> Any:
    expected = node.meta["val"]
    is_list = isinstance(expected, list | tuple)
    wanted = sorted(used_results(node) | {0}) if is_list else [0]
    builder.node, builder.debug_handles = node, debug_handles(node)
    if not is_list and not isinstance(expected, torch.Tensor):
        return RULES[aten_op(node)](builder, _dynamic_size(expected), *map_arg(node.args, operand))

    args = [_as_lists(arg) for arg in map_arg(tuple(arguments(node).values()), operand)]
    first = expected[0] if is_list else expected
    builder.result, builder.dtype = _shape(first), builder.gpu_dtype(first.dtype)
    lowered = RULES[aten_op(node)](builder, *args)
    results = lowered if isinstance(lowered, list) else [lowered]
    for index in wanted:
        require(index < len(results), f"its result number {index} is read, and only the first is lowered")
        require(
            builder.gpu_dtype(results[index].dtype) == builder.dtype, f"it is not lowered for {first.dtype}"
        )
        _adopt_shape(builder, results[index], _shape(expected[index] if is_list else expected))
    return results if is_list else results[0]


def _adopt_shape(builder: Builder, result: Tensor | Constant, shape: Shape) -> None:
    """Takes PyTorch's formulas for dynamic sizes, so that the next node's are recognised."""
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


def _dynamic_size(value: Any) -> Dynamic:
    size = size_of(value) if isinstance(value, torch.SymInt) else None
    if not isinstance(size, Dynamic):
        raise Refusal("it has a value that is neither a tensor nor a dynamic size")
    return size


def _as_lists(arg: Any) -> Any:
    return [_as_lists(item) for item in arg] if isinstance(arg, list | tuple) else arg
