"""The calls that ExecuTorch's partitioner would give to XNNPACK, and that its compiler then gets wrong."""

from collections.abc import Callable

from torch.fx import Node

from ptekit.exir_ext.graph.operators import arguments, aten, aten_op, family, first_input
from ptekit.exir_ext.graph.programs import tensors_of

_POOLS = ("avg_pool2d", "max_pool2d")
# The compiler runs these on channels-last images, and leaves the images after them in that order.
_CHANNELS_LAST = (*_POOLS, "convolution", "mean", "amax", "max", "prelu", "upsample_bilinear2d")
# The compiler makes a convolution of this.
_BATCH_NORM = "_native_batch_norm_legit_no_training"


def reason_to_refuse(node: Node, is_constant: Callable[[Node], bool]) -> str | None:
    """Returns why XNNPACK must not take a call, or None if its own partitioner may decide."""
    if aten_op(node) in (aten.addmm.default, aten.linear.default):
        return _fault_of_linear(node, is_constant)
    if family(node) in _POOLS and not _is_image(node):
        return "XNNPACK pools only images that have a batch axis"
    if family(node) in (*_CHANNELS_LAST, _BATCH_NORM) and is_constant(first_input(node)):
        return "XNNPACK cannot reorder the channels of a constant input"
    if aten_op(node) is aten._softmax.default and _may_be_channels_last(node):
        return "XNNPACK would normalize the channels of this image, and not its last axis"
    if aten_op(node) is aten.upsample_bilinear2d.vec and _has_inexact_scale(node):
        return "XNNPACK would sample by the ratio of the sizes, which is not its scale factor"
    if aten_op(node) is aten.avg_pool2d.default and _has_divisor_and_padding(node):
        return "XNNPACK would ignore its divisor at the padded edges"
    if aten_op(node) is aten.convolution.default and _pads_output_by_a_stride(node):
        return "XNNPACK takes only an output padding that is less than the stride"
    if family(node) == _BATCH_NORM and _is_grouped_and_transposed(first_input(node)):
        return "XNNPACK cannot fold it into a transposed convolution with groups"
    return None


def _has_divisor_and_padding(pool: Node) -> bool:
    args = arguments(pool)
    return args["divisor_override"] is not None and any(args["padding"])


def _pads_output_by_a_stride(convolution: Node) -> bool:
    args = arguments(convolution)
    # A single number stands for both axes.
    return args["transposed"] and any(
        args["output_padding"][axis] >= args["stride"][axis] for axis in (0, -1)
    )


def _is_grouped_and_transposed(node: Node) -> bool:
    if aten_op(node) is not aten.convolution.default:
        return False
    args = arguments(node)
    return args["transposed"] and args["groups"] > 1


def _has_inexact_scale(resize: Node) -> bool:
    x, _, align_corners, factors = arguments(resize).values()
    if align_corners or not factors:
        return False
    sizes = zip(x.meta["val"].shape[2:], factors, strict=True)
    return any(not isinstance(size, int) or size * factor % 1 for size, factor in sizes)


def _fault_of_linear(node: Node, is_constant: Callable[[Node], bool]) -> str | None:
    args = arguments(node)
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return "XNNPACK would ignore its alpha and beta"
    bias = args["self" if aten_op(node) is aten.addmm.default else "bias"]
    if bias is None or not is_constant(bias):
        return None
    outputs = node.meta["val"].shape[-1]
    is_one_row = bias.meta["val"].shape in ((outputs,), (1, outputs))
    return None if is_one_row else "XNNPACK takes a bias only with one element for each output"


def _may_be_channels_last(node: Node) -> bool:
    """Says whether a tensor comes from a channels-last call by way of tensors that all have four axes."""
    pending = [node]
    seen = {node}
    while pending:
        node = pending.pop()
        if not _is_image(node):
            continue
        if family(node) in (*_CHANNELS_LAST, _BATCH_NORM):
            return True
        pending += [operand for operand in node.all_input_nodes if operand not in seen]
        seen.update(node.all_input_nodes)
    return False


def _is_image(node: Node) -> bool:
    return any(x.dim() == 4 for x in tensors_of(node))
