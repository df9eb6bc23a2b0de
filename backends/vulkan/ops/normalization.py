"""Layer norm, and the batch norms that no convolution absorbed."""

import torch

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import Constant, Operand
from ptekit.backends.vulkan.kernels.reduction import RMS_NORM
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, subtract
from ptekit.backends.vulkan.ops.movement import view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.transforms.batch_norm import BATCH_NORMS, scale_and_shift
from ptekit.exir_ext.verdict import Refusal, require


@lowers(aten.layer_norm.default, aten.native_layer_norm.default)
def layer_norm(
    graph: Builder,
    x: Operand,
    sizes: list[Size],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    *_: object,
) -> Operand:
    width = product(tuple(sizes))
    require(isinstance(width, int), "the sizes that it normalises must be fixed")
    rows = view(graph, x, (*x.shape[: -len(sizes)], width))

    def normalise(weight: Operand | None, bias: Operand | None) -> Operand:
        weight = view(graph, weight, (width,)) if weight else Constant(torch.ones(bound(width)))
        bias = view(graph, bias, (width,)) if bias else Constant(torch.zeros(bound(width)))
        return view(
            graph, graph.call("aten.native_layer_norm.default", rows, [width], weight, bias, eps), x.shape
        )

    if isinstance(weight, Constant | None) and isinstance(bias, Constant | None):
        return normalise(weight, bias)
    return _affine(graph, normalise(None, None), weight, bias)


@lowers(aten.rms_norm.default)
def rms_norm(
    graph: Builder, x: Operand, sizes: list[Size], weight: Operand | None, eps: float | None
) -> Operand:
    require(len(sizes) == 1 and isinstance(sizes[0], int), "it must normalise one axis, of fixed size")
    is_fused = isinstance(weight, Constant)
    scale = weight if is_fused else Constant(torch.ones(bound(sizes[0])))
    normalised = graph.call(RMS_NORM, x, scale, torch.finfo(torch.float32).eps if eps is None else eps)
    return _affine(graph, normalised, None if is_fused else weight, None)


@lowers(*BATCH_NORMS)
def batch_norm(
    graph: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    var: Operand | None,
    *_: object,
) -> Operand:
    args = arguments(graph.node)
    if mean is None or var is None or args.get("training"):
        raise Refusal("only running statistics are lowered, not those of the batch")
    per_channel: Shape = (x.shape[1], *[1] * (x.rank - 2))
    statistics = (weight, bias, mean, var)
    if all(isinstance(value, Constant | None) for value in statistics):
        data = [value.data if isinstance(value, Constant) else None for value in statistics]
        folded = scale_and_shift(data, args["eps"])
        return _affine(graph, x, *(view(graph, Constant(values.float()), per_channel) for values in folded))

    centred = subtract(graph, x, view(graph, mean, per_channel))
    scale = graph.call("aten.rsqrt.default", add(graph, var, args["eps"]))
    normalised = multiply(graph, centred, view(graph, scale, per_channel))
    return _affine(
        graph,
        normalised,
        weight and view(graph, weight, per_channel),
        bias and view(graph, bias, per_channel),
    )


def _affine(graph: Builder, x: Operand, scale: Operand | None, shift: Operand | None) -> Operand:
    scaled = x if scale is None else multiply(graph, x, scale)
    return scaled if shift is None else add(graph, scaled, shift)
