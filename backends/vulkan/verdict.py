"""Decides on a node by lowering it into a scratch graph, so that whatever is accepted can be built."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Graph, State, Weight
from ptekit.backends.vulkan.ops import RULES
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.kv_cache import is_cache
from ptekit.backends.vulkan.ops.lowering import add_input, lower_node
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.passes.masks import keep_masks_in_textures
from ptekit.backends.vulkan.passes.split import require_splittable
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.decoder_operators import DEFINITIONS
from ptekit.exir_ext.encodings.operators import dequantize, is_quantized_weight
from ptekit.exir_ext.graph import programs
from ptekit.exir_ext.graph.call_keys import call_key
from ptekit.exir_ext.graph.operators import CASTS, aten_op
from ptekit.exir_ext.verdict import Verdict


class Verdicts:
    """The verdict function of one export, with a cache.

    A model repeats its layers, and ExecuTorch asks about each node several times.
    """

    def __init__(self) -> None:
        self._cache: dict[Any, Verdict] = {}

    def __call__(self, node: Node, constants: Mapping[Node, torch.Tensor], options: VulkanOptions) -> Verdict:
        if aten_op(node) not in RULES and aten_op(node) is not dequantize:
            return Verdict(False, RULES.no_rule)
        if reason := _unsupported_dtypes(node):
            return Verdict(False, reason)
        if aten_op(node) is dequantize:
            return Verdict(True, "the call that reads it decodes it")
        key = _cache_key(node, constants)
        if key is None:
            return _try_lowering(node, constants, options)
        if (key, options) not in self._cache:
            self._cache[key, options] = _try_lowering(node, constants, options)
        return self._cache[key, options]


def _unsupported_dtypes(node: Node) -> str | None:
    """Returns why the node's dtypes cannot be lowered, or None if they can.

    `compute_in_float32` leaves fp16 only in casts: those at the program's edges, and the model's own.
    """
    inputs = [] if aten_op(node) is dequantize else node.all_input_nodes
    dtypes = {tensor.dtype for value in (node, *inputs) for tensor in programs.tensors_of(value)}
    is_upcast = aten_op(node) in CASTS or all(x.is_floating_point() for x in programs.tensors_of(node))
    if torch.uint8 in dtypes and not is_upcast:
        return "tensors of torch.uint8 are lowered only as they become wider numbers"
    if torch.bfloat16 in dtypes:
        return "the runtime has no bfloat16 tensors"
    if torch.float16 not in dtypes:
        return None
    if aten_op(node) not in CASTS or dtypes != {torch.float16, torch.float32}:
        return "a call on float16 is lowered only if ptekit may first rewrite it for float32"
    if node.meta["val"].dtype == torch.float16 and any(aten_op(user) in CASTS for user in node.users):
        return "it rounds to float16 for a later cast, and the runtime may round otherwise"
    return None


def _cache_key(node: Node, constants: Mapping[Node, torch.Tensor]) -> tuple[Any, ...] | None:
    """Returns all that a rule can see of a call, or None if the rule also looks at the call's neighbours."""
    if aten_op(node) in DEFINITIONS or any(map(is_quantized_weight, node.all_input_nodes)):
        return None
    return call_key(node, constants)


def _require_fits(graph: Graph, results: Any, target: Target) -> None:
    """Raises a Refusal unless the graph can be split to fit the target.

    It assumes that operands and results stay inside the delegate. `reason_not_to_cross` checks the others.
    """
    graph.outputs = results if isinstance(results, list) else [results]
    keep_masks_in_textures(graph, target, may_cross=False)
    require_splittable(graph, target)


@RULES.verdict_by_trial
def _try_lowering(node: Node, constants: Mapping[Node, torch.Tensor], options: VulkanOptions) -> Verdict:
    builder = Builder(options)

    def operand(source: Node) -> Any:
        value = source.meta["val"]
        if is_quantized_weight(source):
            return QuantizedWeight.of(source, operand)
        if is_cache(source) and source not in constants:
            return State(tuple(value.shape), dtype=builder.gpu_dtype(value.dtype))
        return Weight(tuple(value.shape), value.dtype) if source in constants else add_input(builder, source)

    results = lower_node(builder, node, operand)
    _require_fits(builder.graph, results, options.target)
    if options.force_fp16 and any(tensor.dtype == torch.float32 for tensor in programs.tensors_of(node)):
        builder.approximate("it may be computed in float16, as force_fp16 asks")
    return Verdict(
        True,
        "the Vulkan backend lowers it",
        approximations=tuple(dict.fromkeys(builder.approximations)),
        notes=tuple(dict.fromkeys(builder.notes)),
    )
