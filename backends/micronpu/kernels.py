"""The lowering rules. Each takes the shapes of a call's activations, and chooses an instruction for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.micronpu.instructions import ALIGNMENT, Opcode
from ptekit.exir_ext.graph import arguments, aten_op
from ptekit.exir_ext.int8 import CLAMPS, activations_of, clamp_bounds, round_to_grid
from ptekit.exir_ext.rules import Condition, RuleTable, require

aten = torch.ops.aten
Shape = tuple[int, ...]
Pair = tuple[int, int]

RULES = RuleTable(no_rule="the micronpu backend has no kernel for it")
_ONLY_FLOAT32 = "the micronpu backend takes only quantized float32 tensors"

_PLAIN_2D = Condition("it is transposed, or not in two dimensions")
_FEW_TERMS = Condition("its sums could overflow the 32-bit accumulator")
_ONE_ACTIVATION = Condition("its second operand is not a layer's weight")
_ONE_DIVISOR = Condition("its windows do not all have the same divisor")
_LAST_TWO_AXES = Condition("it is not over the last two axes")
_PLAIN_ADD = Condition("it broadcasts or scales an operand")
_FIXED_BOUNDS = Condition("its bounds are not fixed numbers")
# With so many terms, a sum stays below 2**30, which leaves room for a bias.
_MOST_PRODUCTS = 2**15
_MOST_POOLED = 2**22


@dataclass(frozen=True)
class Kernel:
    """An instruction, before it has quantization parameters and addresses. Its shapes are NCHW."""

    opcode: Opcode
    input_shape: Shape
    result_shape: Shape
    size: Pair = (1, 1)
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1
    # The result is divided by this, and then clamped to these bounds.
    divisor: int = 1
    bounds: tuple[float, float] = (-math.inf, math.inf)


def kernel_for(node: Node, scratch_bytes: int) -> Kernel:
    """Returns the kernel that computes a call, or raises a Refusal."""
    require(aten_op(node) in RULES, RULES.no_rule)
    inputs = activations_of(node)
    require(inputs, _ONLY_FLOAT32)
    kernel = RULES.lower(node, *map(_shape, inputs), result=_shape(node), **arguments(node))
    # A RESCALE usually leaves its input as it is, and then needs no second tensor.
    tensors = {node} if kernel.opcode is Opcode.RESCALE else {node, *inputs}
    needed = sum(math.ceil(math.prod(_shape(tensor)) / ALIGNMENT) * ALIGNMENT for tensor in tensors)
    require(
        needed <= scratch_bytes, f"it needs {needed:,} bytes, and the scratch memory has {scratch_bytes:,}"
    )
    return kernel


def elementwise(opcode: Opcode, shape: Shape, **settings: Any) -> Kernel:
    row = (1, 1, 1, math.prod(shape))
    return Kernel(opcode, row, row, **settings)


@RULES.lowers(
    aten.conv2d.default,
    aten.conv2d.padding,
    aten.convolution.default,
    given=[_ONE_ACTIVATION, _PLAIN_2D, _FEW_TERMS],
)
def convolution(
    x: Shape,
    *others: Shape,
    result: Shape,
    weight: Node,
    stride: list[int],
    padding: list[int] | str,
    dilation: list[int],
    groups: int,
    transposed: bool = False,
) -> Kernel:
    _ONE_ACTIVATION.require(not others)
    _, channels, *size = _shape(weight)
    _PLAIN_2D.require(len(size) == 2 and not transposed)
    _FEW_TERMS.require(channels * math.prod(size) <= _MOST_PRODUCTS)
    if isinstance(padding, str):
        reaches = [step * (length - 1) for step, length in zip(_pair(dilation), size, strict=True)]
        padding = [reach // 2 for reach in reaches] if padding == "same" else [0]
    return _windowed(Opcode.CONVOLVE, x, result, size, stride, padding, dilation, groups=groups)


@RULES.lowers(
    aten.linear.default,
    aten.addmm.default,
    aten.mm.default,
    aten.matmul.default,
    given=[_ONE_ACTIVATION, _FEW_TERMS],
)
def linear(x: Shape, *others: Shape, result: Shape) -> Kernel:
    """Convolves images of one pixel, with an image for each row."""
    _ONE_ACTIVATION.require(not others)
    _FEW_TERMS.require(x[-1] <= _MOST_PRODUCTS)
    rows = math.prod(x[:-1])
    return Kernel(Opcode.CONVOLVE, (rows, x[-1], 1, 1), (rows, math.prod(result) // rows, 1, 1))


@RULES.lowers(aten.max_pool2d.default, given=[_FEW_TERMS])
def max_pool(
    x: Shape,
    *,
    result: Shape,
    kernel_size: list[int],
    stride: list[int],
    padding: list[int],
    dilation: list[int],
) -> Kernel:
    return _windowed(Opcode.MAX_POOL, x, result, kernel_size, stride or kernel_size, padding, dilation)


@RULES.lowers(aten.avg_pool2d.default, given=[_ONE_DIVISOR, _FEW_TERMS])
def average_pool(x: Shape, *, result: Shape, node: Node) -> Kernel:
    _, size, stride, padding, ceil_mode, counts_padding, divisor = arguments(node).values()
    _ONE_DIVISOR.require(not ceil_mode and (counts_padding or not any(padding)) and (divisor or 1) > 0)
    divisor = divisor or math.prod(_pair(size))
    return _windowed(Opcode.SUM_POOL, x, result, size, stride or size, padding, divisor=divisor)


@RULES.lowers(
    aten.adaptive_avg_pool2d.default, aten._adaptive_avg_pool2d.default, given=[_ONE_DIVISOR, _FEW_TERMS]
)
def adaptive_average_pool(x: Shape, *, result: Shape) -> Kernel:
    _ONE_DIVISOR.require(x[-2] % result[-2] == x[-1] % result[-1] == 0)
    size = (x[-2] // result[-2], x[-1] // result[-1])
    return _windowed(Opcode.SUM_POOL, x, result, size, stride=size, divisor=math.prod(size))


@RULES.lowers(aten.mean.dim, given=[_LAST_TWO_AXES, _FEW_TERMS])
def mean(x: Shape, *, dim: list[int] | None) -> Kernel:
    _LAST_TWO_AXES.require(len(x) >= 2 and {axis % len(x) - len(x) for axis in dim or ()} == {-2, -1})
    return adaptive_average_pool(x, result=(*x[:-2], 1, 1))


@RULES.lowers(aten.add.Tensor, given=[_PLAIN_ADD])
def add(*operands: Shape, result: Shape, alpha: float) -> Kernel:
    _PLAIN_ADD.require(operands == (result, result) and alpha == 1)
    return elementwise(Opcode.ADD, result)


@RULES.lowers(*CLAMPS, given=[_FIXED_BOUNDS])
def clamp(x: Shape, *, node: Node) -> Kernel:
    """Saturates. Most clamps never get here, since quantization folds them into the grid after them."""
    _FIXED_BOUNDS.require(clamp_bounds(node))
    return elementwise(Opcode.RESCALE, x, bounds=clamp_bounds(node))


@RULES.lowers(round_to_grid, aten.view.default, aten.reshape.default, aten.flatten.using_ints)
@RULES.lowers(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.unsqueeze.default)
def same_elements(x: Shape) -> Kernel:
    return elementwise(Opcode.RESCALE, x)


def _windowed(
    opcode: Opcode,
    x: Shape,
    result: Shape,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    **settings: Any,
) -> Kernel:
    _FEW_TERMS.require(math.prod(_pair(size)) <= _MOST_POOLED)
    return Kernel(
        opcode,
        input_shape=_as_images(x),
        result_shape=_as_images(result),
        size=_pair(size),
        stride=_pair(stride),
        padding=_pair(padding),
        dilation=_pair(dilation),
        **settings,
    )


def _as_images(shape: Shape) -> Shape:
    *batch, channels, height, width = (1, *shape)
    return math.prod(batch), channels, height, width


def _pair(values: Sequence[int]) -> Pair:
    """Returns a number for the height and one for the width, where a single number may stand for both."""
    return values[0], values[-1]


def _shape(node: Node) -> Shape:
    value = node.meta["val"]
    require(value.dtype == torch.float32, _ONLY_FLOAT32)
    is_static = all(isinstance(size, int) and size > 0 for size in value.shape)
    require(is_static, "the micronpu backend takes no dynamic or empty axis")
    return tuple(value.shape)
