"""Layer norm, RMS norm, and the batch norms that were not folded into a convolution."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.movement import PERMUTE
from ptekit.backends.vulkan.kernels.reduction import RMS_NORM
from ptekit.backends.vulkan.ops.arithmetic import add, multiply, subtract
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.movement import permute, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.backends.vulkan.ops.statistics import batch_norm_from_input
from ptekit.exir_ext.graph.operators import arguments, aten
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product
from ptekit.exir_ext.transforms.batch_norm import BATCH_NORMS, scale_and_shift
from ptekit.exir_ext.verdict import Condition

_FIXED_SIZES = Condition("the sizes that it normalises must be fixed")
_ONE_FIXED_AXIS = Condition("it must normalise one axis, of fixed size")
_RUNNING_STATISTICS = Condition("it updates its running statistics")


@lowers(aten.layer_norm.default, aten.native_layer_norm.default, given=[_FIXED_SIZES])
def layer_norm(
    builder: Builder,
    x: Operand,
    sizes: list[Size],
    weight: Operand | None,
    bias: Operand | None,
    eps: float,
    *_: object,
) -> Operand:
    width = product(tuple(sizes))
    _FIXED_SIZES.require(isinstance(width, int))
    rows = view(builder, x, (*x.shape[: -len(sizes)], width))

    def normalise(weight: Operand | None, bias: Operand | None) -> Operand:
        weight = view(builder, weight, (width,)) if weight else Weight.of(torch.ones(bound(width)))
        bias = view(builder, bias, (width,)) if bias else Weight.of(torch.zeros(bound(width)))
        normalised = builder.call("aten.native_layer_norm.default", rows, [width], weight, bias, eps)
        return view(builder, normalised, x.shape)

    if isinstance(weight, Weight | None) and isinstance(bias, Weight | None):
        return normalise(weight, bias)
    return _affine(builder, normalise(None, None), weight, bias)


@lowers(aten.rms_norm.default, given=[_ONE_FIXED_AXIS])
def rms_norm(
    builder: Builder, x: Operand, sizes: list[Size], weight: Operand | None, eps: float | None
) -> Operand:
    _ONE_FIXED_AXIS.require(len(sizes) == 1 and isinstance(sizes[0], int))
    is_fused = isinstance(weight, Weight)
    permuted = builder.producer_args(x, PERMUTE)
    # A permute is moved after the norm. Between a split into heads and attention, it cancels with another.
    if is_fused and permuted and permuted["axes"][-1] == x.rank - 1:
        return permute(builder, rms_norm(builder, permuted["x"], sizes, weight, eps), permuted["axes"])
    scale = weight if is_fused else Weight.of(torch.ones(bound(sizes[0])))
    normalised = builder.call(RMS_NORM, x, scale, torch.finfo(torch.float32).eps if eps is None else eps)
    return _affine(builder, normalised, None if is_fused else weight, None)


@lowers(*BATCH_NORMS, given=[_RUNNING_STATISTICS])
def batch_norm(
    builder: Builder,
    x: Operand,
    weight: Operand | None,
    bias: Operand | None,
    mean: Operand | None,
    var: Operand | None,
    *_: object,
    node: Node,
) -> Operand:
    args = arguments(node)
    if mean is None or var is None:
        return batch_norm_from_input(builder, x, weight, bias, args["eps"])
    _RUNNING_STATISTICS.require(not args.get("training"))
    per_channel: Shape = (x.shape[1], *[1] * (x.rank - 2))
    statistics = (weight, bias, mean, var)
    if all(isinstance(value, Weight | None) for value in statistics):
        folded = _scale_and_shift(statistics, args["eps"])
        return _affine(builder, x, *(view(builder, values, per_channel) for values in folded))

    centred = subtract(builder, x, view(builder, mean, per_channel))
    scale = builder.call("aten.rsqrt.default", add(builder, var, args["eps"]))
    normalised = multiply(builder, centred, view(builder, scale, per_channel))
    return _affine(
        builder,
        normalised,
        weight and view(builder, weight, per_channel),
        bias and view(builder, bias, per_channel),
    )


def _scale_and_shift(statistics: Sequence[Any], eps: float) -> list[Weight]:
    """Folds a batch norm's weight, bias, mean and variance, each a constant or None, into two constants."""
    present = [value for value in statistics if value is not None]

    def compute(index: int, *tensors: torch.Tensor) -> torch.Tensor:
        values = dict(zip(present, tensors, strict=True))
        return scale_and_shift([values.get(value) for value in statistics], eps)[index].float()

    return [Weight.derive(partial(compute, index), *present) for index in range(2)]


def _affine(builder: Builder, x: Operand, scale: Operand | None, shift: Operand | None) -> Operand:
    scaled = x if scale is None else multiply(builder, x, scale)
    return scaled if shift is None else add(builder, scaled, shift)
