"""Linear layers and convolutions between int8 tensors."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ptekit.backends.vulkan.ir import Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import int8, window
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.convolution import (
    ADRENO_FAULTY_OUTPUTS,
    Filter,
    as_2d,
    merge_groups,
    undilated,
)
from ptekit.backends.vulkan.ops.int8_tensors import (
    Grid,
    call_whole,
    quantize,
)
from ptekit.backends.vulkan.ops.quantized_weight import QuantizedWeight
from ptekit.backends.vulkan.target import Quirk
from ptekit.exir_ext.encodings.layers import TRANSPOSED_CONVOLUTIONS
from ptekit.exir_ext.encodings.packed import transposed_if
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.graph.sizes import bound, product
from ptekit.exir_ext.transforms.conv_clamp import convolution_arguments
from ptekit.exir_ext.verdict import Refusal, require


def linear(
    builder: Builder, x: Operand, weight: Any, bias: Operand | None, *, inputs: Sequence[Grid], grid: Grid
) -> Tensor:
    integers, scales = _integers_and_scales(weight, is_transposed=False)
    is_one_matrix = x.rank == 2 or (x.rank == 3 and x.shape[0] == 1)
    shape = x.shape if is_one_matrix else (product(x.shape[:-1]), x.shape[-1])
    is_one_row = bound(shape[-2]) == 1
    has_adreno_fault = Quirk.UNSTEADY_PRODUCTS in builder.target.quirks
    require(is_one_row or not has_adreno_fault, "an Adreno 8xx may get its square work groups wrong")
    rows = quantize(builder, x, inputs[0], shape)
    args = _layer_args(rows, inputs[0], integers, scales, bias, grid)
    name = int8.LINEAR_OF_ONE_ROW if is_one_row else int8.LINEAR
    return call_whole(builder, name, *args.values(), _activation(grid))


def convolution(
    builder: Builder,
    x: Operand,
    weight: Any,
    bias: Any,
    *_: object,
    node: Node,
    inputs: Sequence[Grid],
    grid: Grid,
) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = _settings(node)
    numbers = (*stride, *padding, *dilation, *output_padding, groups)
    require(all(isinstance(number, int) for number in numbers), "its settings are not fixed numbers")
    integers, scales = _integers_and_scales(weight, transposed)
    require(integers.rank <= 4, "no int8 kernel has three spatial axes")
    require(x.rank < integers.rank or x.shape[0] == 1, "the int8 kernels take one image at a time")
    conv = Filter(
        integers, bias, stride, padding, dilation, transposed, output_padding, groups, scales=scales
    )
    shape = (1, *x.shape[-3:])
    if integers.rank == 3:
        conv = as_2d(conv)
        shape = (1, x.shape[-2], 1, x.shape[-1])
    return convolve(builder, quantize(builder, x, inputs[0], shape), conv, inputs[0], grid)


def _settings(node: Node) -> list[Any]:
    """Returns the settings of the `aten.convolution` call that a convolution is, or is decomposed into."""
    stride, padding, dilation, transposed, output_padding, groups = convolution_arguments(node)[3:]
    args = arguments(node)
    if isinstance(args["padding"], str):
        taps = args["weight"].meta["val"].shape[2:]
        reaches = [gap * (count - 1) for gap, count in zip(dilation, taps, strict=True)]
        totals = reaches if args["padding"] == "same" else [0] * len(reaches)
        require(all(total % 2 == 0 for total in totals), "its padding is not the same on both sides")
        padding = [total // 2 for total in totals]
    transposed = transposed or aten_op(node) in TRANSPOSED_CONVOLUTIONS
    return [stride, padding, dilation, transposed, output_padding, groups]


def convolve(builder: Builder, x: Tensor, conv: Filter, x_grid: Grid, grid: Grid) -> Tensor:
    """Calls the fastest kernel that computes a 2D convolution, and that fits the target."""
    if conv.transposed:
        require(conv.groups == 1, "no int8 kernel has groups in a transposed convolution")
        return call_convolution(builder, int8.TRANSPOSED_CONVOLUTION, x, undilated(conv), x_grid, grid)
    if conv.groups > 1 and window.is_depthwise(conv.weight, conv.groups):
        return call_convolution(builder, int8.DEPTHWISE_CONVOLUTION, x, conv, x_grid, grid)
    conv = _with_groups_of_whole_words(conv)
    outputs, _, *taps = conv.weight.shape
    # The direct shader is the only one without square work groups.
    if not (Quirk.UNSTEADY_PRODUCTS in builder.target.quirks and outputs in ADRENO_FAULTY_OUTPUTS):
        is_pointwise = taps == conv.stride == [1, 1] and not any(conv.padding) and conv.groups == 1
        name = int8.POINTWISE_CONVOLUTION if is_pointwise else int8.CONVOLUTION
        # The direct shader needs no scratch memory, so it may fit where this one does not.
        with suppress(Refusal):
            return call_convolution(builder, name, x, conv, x_grid, grid)
    return call_convolution(builder, int8.DIRECT_CONVOLUTION, x, conv, x_grid, grid)


def _with_groups_of_whole_words(conv: Filter) -> Filter:
    """Merges as few groups as give each a multiple of four inputs and outputs, or else all of them."""
    outputs, inputs, *_ = conv.weight.shape
    count = 4 // math.gcd(4, inputs, outputs // conv.groups)
    return merge_groups(conv, count if conv.groups % count == 0 else conv.groups)


def call_convolution(
    builder: Builder, name: str, x: Tensor, conv: Filter, x_grid: Grid, grid: Grid
) -> Tensor:
    def as_rows(weight: torch.Tensor) -> torch.Tensor:
        return _padded_to_words(transposed_if(conv.transposed, weight).movedim(1, 3).flatten(1))

    assert conv.scales is not None
    args = _layer_args(x, x_grid, Weight.derive(as_rows, conv.weight), conv.scales, conv.bias, grid)
    if name == int8.DEPTHWISE_CONVOLUTION:
        args["weight"] = Weight.derive(
            lambda weight: _padded_to_words(weight[:, 0].movedim(0, 2)), conv.weight
        )
    settings = [[*conv.weight.shape[2:]], conv.stride, conv.padding]
    if conv.transposed:
        settings.append(conv.output_padding)
    return call_whole(builder, name, *args.values(), *settings, conv.dilation, conv.groups, _activation(grid))


def _integers_and_scales(weight: Any, is_transposed: bool) -> tuple[Weight, Weight]:
    """Returns a weight's integers in its own shape, and the scale of each output."""
    require(isinstance(weight, QuantizedWeight) and weight.bits == 8, "its weight is not int8")
    is_per_output = weight.groups == 1 and weight.is_transposed == is_transposed
    require(is_per_output and not weight.zeros, "its weight is not symmetric, with one scale for each output")
    return weight.unscaled(), weight.scales.reshape((-1,))


def _layer_args(
    x: Tensor, x_grid: Grid, rows: Weight, scales: Weight, bias: Operand | None, grid: Grid
) -> dict[str, Any]:
    """Returns the arguments that all int8 layers start with, in order."""
    bias = bias or Weight.derive(torch.zeros_like, scales)
    if not isinstance(bias, Weight) or bias.shape != scales.shape:
        raise Refusal("its bias is not one constant for each output")
    return {
        "x": x,
        "x_scale": x_grid.scale,
        "x_zero": x_grid.zero,
        "weight": rows,
        "sums": Weight.derive(lambda values: _padded_to_words(values.sum(1, dtype=torch.int32)), rows),
        "scales": Weight.derive(_padded_to_words, scales),
        "scale": grid.scale,
        "zero": grid.zero,
        "bias": Weight.derive(_padded_to_words, bias),
    }


def _activation(grid: Grid) -> str:
    return "relu" if grid.needs_relu else "none"


def _padded_to_words(values: torch.Tensor) -> torch.Tensor:
    return F.pad(values, (0, -values.shape[-1] % 4))
