"""The cuts of the kernels that only move elements."""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from functools import partial

from ptekit.backends.vulkan.ir import Joined, Operand
from ptekit.backends.vulkan.kernels.movement import CAT, EMBEDDING, EXPAND, GATHER, PAD, PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.splitting.cut import Cut, cuts
from ptekit.backends.vulkan.splitting.pieces import resized
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product


def _sizes_of_piece(shape: Shape, axis: int, start: int, stop: int) -> dict[str, list[Size]]:
    return {"sizes": [*resized(shape, axis, stop - start)]}


def _along_other_axes(shape: Shape, parameter: str, axis: int) -> Iterator[Cut]:
    return (Cut(size, {parameter: other}, other) for other, size in enumerate(shape) if other != axis)


@cuts(VIEW)
def view(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    """Cuts an axis of the operand together with an axis of the result that has the same outer size."""
    for (old_axis, old_size), (new_axis, new_size) in itertools.product(enumerate(x.shape), enumerate(shape)):
        ratio = Fraction(bound(old_size), bound(new_size))
        is_proportional = old_size * ratio.denominator == new_size * ratio.numerator
        if 1 in (old_size, new_size) or not is_proportional:
            continue
        if product(x.shape[:old_axis]) == product(shape[:new_axis]):
            yield Cut(
                new_size,
                {"x": old_axis},
                new_axis,
                step=ratio.denominator,
                ratios={"x": ratio},
                settings=partial(_sizes_of_piece, shape, new_axis),
            )


@cuts(PERMUTE)
def permute(shape: Shape, axes: list[int], **_: object) -> Iterator[Cut]:
    return (Cut(shape[new_axis], {"x": old_axis}, new_axis) for new_axis, old_axis in enumerate(axes))


@cuts(SLICE)
def slice_axis(shape: Shape, x: Operand, axis: int, start: Size, step: int, **_: object) -> Iterator[Cut]:
    yield from _along_other_axes(shape, "x", axis)
    if isinstance(start, int) and (start >= 0 or isinstance(x.shape[axis], int)):
        origin = start % x.bounds[axis]
        yield Cut(
            shape[axis],
            {"x": axis},
            axis,
            reach=lambda first, stop: (origin + first * step, origin + (stop - 1) * step + 1),
            settings=lambda *_: {"start": 0, "end": None},
        )


@cuts(CAT)
def cat(shape: Shape, axis: int, **_: object) -> Iterator[Cut]:
    return _along_other_axes(shape, "parts", axis)


@cuts(EXPAND)
def expand(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    for axis, size in enumerate(shape):
        operands = {} if x.shape[axis] == 1 else {"x": axis}
        yield Cut(size, operands, axis, settings=partial(_sizes_of_piece, shape, axis))


@cuts(PAD)
def pad(shape: Shape, x: Operand, amounts: list[int], **_: object) -> Iterator[Cut]:
    for axis, size in enumerate(shape):
        # The amounts come in pairs, starting with the last axis.
        first = 2 * (x.rank - 1 - axis)
        if not any(amounts[first : first + 2]):
            yield Cut(size, {"x": axis}, axis)


@cuts(GATHER)
def gather(shape: Shape, x: Operand, axis: int, **_: object) -> Iterator[Cut]:
    # The fill keeps the indices past the end of a dynamic axis in range.
    for cut_axis, size in enumerate(shape):
        if cut_axis == axis:
            yield Cut(size, {"indices": axis}, axis, fill=0)
        # Cutting a dynamic axis of a whole tensor would itself be a gather from that tensor.
        elif isinstance(x, Joined) or isinstance(x.shape[cut_axis], int):
            yield Cut(size, {"x": cut_axis, "indices": cut_axis}, cut_axis, fill=0)


@cuts(EMBEDDING)
def embedding(shape: Shape, **_: object) -> Iterator[Cut]:
    return (Cut(size, {"indices": axis}, axis, fill=0) for axis, size in enumerate(shape[:-1]))
