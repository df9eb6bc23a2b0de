"""How to cut convolutions, pools and upsampling. A piece takes the margin that its windows read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.quantized import CONVOLUTION_INT8, CONVOLUTION_OF_INT8
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION, MAX_POOL
from ptekit.backends.vulkan.splitting.arithmetic import bias_only_once
from ptekit.backends.vulkan.splitting.cut import Cut, cuts, total
from ptekit.backends.vulkan.splitting.pieces import Cutter
from ptekit.exir_ext.graph.sizes import Shape, bound


def _sliding(shape: Shape, x: Operand, axis: int, span: int, stride: int, padding: int, fill: float) -> Cut:
    """A piece keeps the call's padding, and drops the outputs that read padding where the image goes on."""
    length = x.bounds[axis]

    def first_output(start: int) -> int:
        return min(max(start + -padding // stride, 0), (length - 1) // stride)

    def reach(start: int, stop: int) -> tuple[int, int]:
        first = first_output(start) * stride
        return first, min(max((stop - 1) * stride - padding + span, first + 1), length)

    return Cut(
        shape[axis],
        {"x": axis},
        axis,
        reach=reach,
        surplus=lambda start, _: start - first_output(start),
        fill=fill if padding else None,
    )


def _spreading(shape: Shape, x: Operand, axis: int, span: int, **args: Any) -> Cut:
    """Of a transposed convolution. A piece is computed with no padding, and trimmed."""
    stride, padding, extra = (args[name][axis - 2] for name in ("stride", "padding", "output_padding"))

    def reach(start: int, stop: int) -> tuple[int, int]:
        last = min((stop - 1 + padding) // stride, x.bounds[axis] - 1)
        return min(max(start + padding - max(span - stride, 0), 0) // stride, last), last + 1

    def changed(name: str, value: int) -> list[int]:
        return [value if at == axis - 2 else old for at, old in enumerate(args[name])]

    settings = {
        "padding": changed("padding", 0),
        "output_padding": changed("output_padding", max(extra, stride - 1)),
    }
    return Cut(
        shape[axis],
        {"x": axis},
        axis,
        reach=reach,
        surplus=lambda start, stop: start + padding - reach(start, stop)[0] * stride,
        fill=0,
        settings=lambda *_: settings,
    )


@cuts(CONVOLUTION, CLAMPED_CONVOLUTION)
def convolution(
    shape: Shape, x: Operand, weight: Weight, transposed: bool, groups: int, **args: Any
) -> Iterator[Cut]:
    for axis in (2, 3):
        span = args["dilation"][axis - 2] * (weight.shape[axis] - 1) + 1
        if transposed:
            yield _spreading(shape, x, axis, span, **args)
        else:
            yield _sliding(shape, x, axis, span, args["stride"][axis - 2], args["padding"][axis - 2], 0)
    if groups > 1:
        yield _by_groups(shape, x, groups, {"weight": 0, "bias": 0})
        return
    yield Cut(shape[1], {"weight": int(transposed), "bias": 0}, 1, step=4)
    unclamped = {"low": -math.inf, "high": math.inf} if "low" in args else {}

    def clamped_total(graph: Cutter, terms: Sequence[Operand], _: Sequence[int]) -> Operand:
        result = total(graph, terms)
        return graph.call("aten.clamp.default", result, args["low"], args["high"]) if unclamped else result

    yield Cut(
        x.shape[1],
        {"x": 1, "weight": int(not transposed)},
        None,
        step=4,
        settings=lambda start, stop: {**bias_only_once(start, stop), **unclamped},
        combine=clamped_total,
    )


@cuts(CONVOLUTION_INT8, CONVOLUTION_OF_INT8)
def convolution_on_integers(shape: Shape, x: Operand, groups: int, **args: Any) -> Iterator[Cut]:
    for at, (size, gap) in enumerate(zip(args["window"], args["dilation"], strict=True)):
        yield _sliding(shape, x, 2 + at, gap * (size - 1) + 1, args["stride"][at], args["padding"][at], 0)
    per_output: dict[str, int] = {name: 0 for name in ("weight", "sums", "scales", "bias") if name in args}
    yield _by_groups(shape, x, groups, per_output) if groups > 1 else Cut(shape[1], per_output, 1, step=4)


def _by_groups(shape: Shape, x: Operand, groups: int, per_output: dict[str, int]) -> Cut:
    outputs, inputs = bound(shape[1]) // groups, x.bounds[1] // groups
    return Cut(
        shape[1],
        {"x": 1, **per_output},
        1,
        step=math.lcm(outputs, 4),
        ratios={"x": Fraction(inputs, outputs)},
        settings=lambda start, stop: {"groups": (stop - start) // outputs},
    )


@cuts("aten.upsample_bilinear2d.vec")
def by_planes(shape: Shape, **_: object) -> Iterator[Cut]:
    return (
        Cut(size, {"x": axis}, axis, step=4 if axis == len(shape) - 3 else 1)
        for axis, size in enumerate(shape[:-2])
    )


@cuts(MAX_POOL, "aten.avg_pool2d.default")
def pool(shape: Shape, x: Operand, ceil_mode: bool, **args: Any) -> Iterator[Cut]:
    yield from by_planes(shape)
    for at, axis in enumerate((x.rank - 2, x.rank - 1)):
        window, stride, padding = (args[name][at] for name in ("window", "stride", "padding"))
        span = args.get("dilation", [1, 1])[at] * (window - 1) + 1
        # Filling a dynamic axis must change neither what an average counts, nor how many windows there are.
        if is_max := "dilation" in args:
            can_fill = not ceil_mode or padding + stride <= span
        else:
            can_fill = not ceil_mode and (args["counts_padding"] or not padding)
        if can_fill or isinstance(x.shape[axis], int):
            cut = _sliding(shape, x, axis, span, stride, padding, -math.inf if is_max else 0)
            yield replace(cut, fill=-math.inf) if is_max and ceil_mode else cut
