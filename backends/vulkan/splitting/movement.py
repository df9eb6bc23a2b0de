"""How to cut what only moves elements."""

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from itertools import product as pairs_of

from ptekit.backends.vulkan.ir import Joined, Operand
from ptekit.backends.vulkan.kernels.movement import CAT, EMBEDDING, EXPAND, GATHER, PAD, PERMUTE, SLICE, VIEW
from ptekit.backends.vulkan.splitting.cut import Cut, cuts
from ptekit.backends.vulkan.splitting.pieces import resized
from ptekit.exir_ext.graph.sizes import Shape, Size, bound, product


def _with_sizes(sizes: Shape, axis: int, start: int, stop: int) -> dict[str, list[Size]]:
    return {"sizes": [*resized(sizes, axis, stop - start)]}


def _others(shape: Shape, name: str, axis: int) -> Iterator[Cut]:
    return (Cut(size, {name: other}, other) for other, size in enumerate(shape) if other != axis)


@cuts(VIEW)
def view(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    """An axis of each shape can be cut if as many elements come before both."""
    for (old, before), (new, after) in pairs_of(enumerate(x.shape), enumerate(shape)):
        ratio = Fraction(bound(before), bound(after))
        is_proportional = before * ratio.denominator == after * ratio.numerator
        if 1 not in (before, after) and is_proportional and product(x.shape[:old]) == product(shape[:new]):
            settings = partial(_with_sizes, shape, new)
            yield Cut(after, {"x": old}, new, ratio.denominator, {"x": ratio}, settings=settings)


@cuts(PERMUTE)
def permute(shape: Shape, axes: list[int], **_: object) -> Iterator[Cut]:
    return (Cut(shape[new], {"x": old}, new) for new, old in enumerate(axes))


@cuts(SLICE)
def slice_axis(shape: Shape, x: Operand, axis: int, start: Size, step: int, **_: object) -> Iterator[Cut]:
    yield from _others(shape, "x", axis)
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
    return _others(shape, "parts", axis)


@cuts(EXPAND)
def expand(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    for axis, size in enumerate(shape):
        operands = {} if x.shape[axis] == 1 else {"x": axis}
        yield Cut(size, operands, axis, settings=partial(_with_sizes, shape, axis))


@cuts(PAD)
def pad(shape: Shape, x: Operand, amounts: list[int], **_: object) -> Iterator[Cut]:
    for axis, size in enumerate(shape):
        if not any(amounts[2 * (x.rank - 1 - axis) :][:2]):
            yield Cut(size, {"x": axis}, axis)


@cuts(GATHER)
def gather(shape: Shape, x: Operand, axis: int, **_: object) -> Iterator[Cut]:
    for other, size in enumerate(shape):
        # An index past a dynamic end must still be in range.
        if other == axis:
            yield Cut(size, {"indices": axis}, axis, fill=0)
        # Cutting a dynamic axis of one tensor is itself a gather from it.
        elif isinstance(x, Joined) or isinstance(x.shape[other], int):
            yield Cut(size, {"x": other, "indices": other}, other, fill=0)


@cuts(EMBEDDING)
def embedding(shape: Shape, **_: object) -> Iterator[Cut]:
    return (Cut(size, {"indices": axis}, axis, fill=0) for axis, size in enumerate(shape[:-1]))
