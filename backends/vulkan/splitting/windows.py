"""The cuts of convolutions, pools and upsampling. A piece includes the margin that its windows read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from ptekit.backends.vulkan.ir import Operand, Weight
from ptekit.backends.vulkan.kernels.quantized import CONVOLUTION_INT8, CONVOLUTION_OF_INT8
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION, MAX_POOL
from ptekit.backends.vulkan.splitting.arithmetic import bias_only_once
from ptekit.backends.vulkan.splitting.cut import TEXEL, Cut, add_all, cuts
from ptekit.backends.vulkan.splitting.pieces import Cutter
from ptekit.exir_ext.graph.sizes import Shape, bound

_CHANNELS = 1
_HEIGHT_AND_WIDTH = (2, 3)


def _span(window: int, dilation: int) -> int:
    """Returns the length that a dilated window covers."""
    return dilation * (window - 1) + 1


def _sliding(
    shape: Shape, x: Operand, axis: int, *, span: int, stride: int, padding: int, fill: float = 0
) -> Cut:
    """Returns the cut along an axis over which a window slides.

    A piece keeps the call's padding, and drops the outputs that read padding where the image continues.
    """
    length = x.bounds[axis]
    outputs_on_padding = -(-padding // stride)

    def first_output(start: int) -> int:
        return min(max(start - outputs_on_padding, 0), (length - 1) // stride)

    def reach(start: int, stop: int) -> tuple[int, int]:
        first = first_output(start) * stride
        end_of_last_window = (stop - 1) * stride - padding + span
        return first, min(max(end_of_last_window, first + 1), length)

    return Cut(
        shape[axis],
        {"x": axis},
        axis,
        reach=reach,
        surplus=lambda start, _: start - first_output(start),
        fill=fill if padding else None,
    )


def _transposed(shape: Shape, x: Operand, axis: int, span: int, **args: Any) -> Cut:
    """Returns the cut of a transposed convolution. A piece is computed without padding, and then trimmed."""
    index = _HEIGHT_AND_WIDTH.index(axis)
    stride = args["stride"][index]
    padding = args["padding"][index]

    def reach(start: int, stop: int) -> tuple[int, int]:
        overlap = max(span - stride, 0)
        first = max(start + padding - overlap, 0) // stride
        last = min((stop - 1 + padding) // stride, x.bounds[axis] - 1)
        return min(first, last), last + 1

    def surplus(start: int, stop: int) -> int:
        first, _ = reach(start, stop)
        return start + padding - first * stride

    settings = {"padding": list(args["padding"]), "output_padding": list(args["output_padding"])}
    settings["padding"][index] = 0
    settings["output_padding"][index] = max(args["output_padding"][index], stride - 1)
    return Cut(
        shape[axis], {"x": axis}, axis, reach=reach, surplus=surplus, fill=0, settings=lambda *_: settings
    )


@cuts(CONVOLUTION, CLAMPED_CONVOLUTION)
def convolution(
    shape: Shape, x: Operand, weight: Weight, transposed: bool, groups: int, **args: Any
) -> Iterator[Cut]:
    for index, axis in enumerate(_HEIGHT_AND_WIDTH):
        span = _span(weight.shape[axis], args["dilation"][index])
        if transposed:
            yield _transposed(shape, x, axis, span, **args)
        else:
            yield _sliding(
                shape, x, axis, span=span, stride=args["stride"][index], padding=args["padding"][index]
            )
    if groups > 1:
        yield _by_groups(shape, x, groups, {"weight": 0, "bias": 0})
        return
    output_axis, input_axis = (1, 0) if transposed else (0, 1)
    yield Cut(shape[_CHANNELS], {"weight": output_axis, "bias": 0}, axis=_CHANNELS, step=TEXEL)
    yield _by_input_channels(x, input_axis, **args)


def _by_input_channels(x: Operand, weight_axis: int, **args: Any) -> Cut:
    """Returns the cut whose pieces are summed. A fused clamp is applied to the sum instead of the pieces."""
    is_clamped = "low" in args
    no_clamp = {"low": -math.inf, "high": math.inf} if is_clamped else {}

    def clamped_sum(graph: Cutter, pieces: Sequence[Operand], _edges: Sequence[int]) -> Operand:
        total = add_all(graph, pieces)
        return graph.call("aten.clamp.default", total, args["low"], args["high"]) if is_clamped else total

    return Cut(
        x.shape[_CHANNELS],
        {"x": _CHANNELS, "weight": weight_axis},
        axis=None,
        step=TEXEL,
        settings=lambda start, stop: {**bias_only_once(start, stop), **no_clamp},
        combine=clamped_sum,
    )


@cuts(CONVOLUTION_INT8, CONVOLUTION_OF_INT8)
def quantized_convolution(shape: Shape, x: Operand, groups: int, **args: Any) -> Iterator[Cut]:
    for index, axis in enumerate(_HEIGHT_AND_WIDTH):
        span = _span(args["window"][index], args["dilation"][index])
        yield _sliding(
            shape, x, axis, span=span, stride=args["stride"][index], padding=args["padding"][index]
        )
    per_output: dict[str, int] = {name: 0 for name in ("weight", "sums", "scales", "bias") if name in args}
    if groups > 1:
        yield _by_groups(shape, x, groups, per_output)
    else:
        yield Cut(shape[_CHANNELS], per_output, axis=_CHANNELS, step=TEXEL)


def _by_groups(shape: Shape, x: Operand, groups: int, per_output: dict[str, int]) -> Cut:
    """Returns the cut between groups. `per_output` has the axis of the outputs in each weight."""
    outputs_per_group = bound(shape[_CHANNELS]) // groups
    inputs_per_group = x.bounds[_CHANNELS] // groups
    return Cut(
        shape[_CHANNELS],
        {"x": _CHANNELS, **per_output},
        axis=_CHANNELS,
        step=math.lcm(outputs_per_group, TEXEL),
        ratios={"x": Fraction(inputs_per_group, outputs_per_group)},
        settings=lambda start, stop: {"groups": (stop - start) // outputs_per_group},
    )


@cuts("aten.upsample_bilinear2d.vec")
def by_planes(shape: Shape, **_: object) -> Iterator[Cut]:
    """Cuts along the batch or the channels, and leaves each plane of pixels whole."""
    channels = len(shape) - 3
    for axis, size in enumerate(shape[:-2]):
        yield Cut(size, {"x": axis}, axis, step=TEXEL if axis == channels else 1)


@cuts(MAX_POOL, "aten.avg_pool2d.default")
def pool(shape: Shape, x: Operand, ceil_mode: bool, **args: Any) -> Iterator[Cut]:
    yield from by_planes(shape)
    # Only a max pool has a dilation.
    is_max = "dilation" in args
    for index, axis in enumerate((x.rank - 2, x.rank - 1)):
        window, stride, padding = (args[name][index] for name in ("window", "stride", "padding"))
        span = _span(window, args["dilation"][index]) if is_max else window
        # Filling a dynamic axis must change neither what an average counts, nor how many windows there are.
        if is_max:
            can_fill = not ceil_mode or padding + stride <= span
        else:
            can_fill = not ceil_mode and (args["counts_padding"] or not padding)
        if can_fill or isinstance(x.shape[axis], int):
            fill = -math.inf if is_max else 0
            cut = _sliding(shape, x, axis, span=span, stride=stride, padding=padding, fill=fill)
            # With `ceil_mode`, the last window may reach past the end even without padding.
            yield replace(cut, fill=fill) if is_max and ceil_mode else cut
