"""The cuts of pointwise calls, reductions, norms, matmuls and attention."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matmul import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, LINEAR_INT8
from ptekit.backends.vulkan.kernels.reduction import LAYER_NORM, RMS_NORM
from ptekit.backends.vulkan.ops.arithmetic import add, divide, maximum, minimum, multiply
from ptekit.backends.vulkan.ops.creation import as_tensor
from ptekit.backends.vulkan.ops.reduction import MAX, MEAN, SUM
from ptekit.backends.vulkan.splitting.cut import TEXEL, Cut, cuts
from ptekit.backends.vulkan.splitting.pieces import Cutter
from ptekit.exir_ext.graph.sizes import Shape, Size

# A function that combines the reductions of pieces. It takes the size of the reduced axis, and then what
# `Cut.combine` takes.
_Combine = Callable[[Size, Cutter, Sequence[Operand], Sequence[int]], Operand]


def _along(axis: int, shape: Shape, **args: Any) -> Cut:
    """Returns the cut along an axis of the result, which cuts the operands that are not broadcast there."""
    operands = {}
    for name, x in args.items():
        if isinstance(x, Operand):
            operand_axis = axis + x.rank - len(shape)
            if operand_axis >= 0 and x.shape[operand_axis] != 1:
                operands[name] = operand_axis
    return Cut(shape[axis], operands, axis)


@cuts(*(name for name, kernel in KERNELS.items() if kernel.is_pointwise))
def pointwise(shape: Shape, **args: Any) -> Iterator[Cut]:
    return (_along(axis, shape, **args) for axis in range(len(shape)))


@cuts(LAYER_NORM, RMS_NORM, "aten.argmax.default", "aten.argmin.default")
def row_wise(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    return (_along(axis, shape, x=x) for axis in range(len(shape) - 1))


def _reduction(
    shape: Shape, x: Operand, axes: list[int], *, fill: float, combine: _Combine, **_: object
) -> Iterator[Cut]:
    for axis, size in enumerate(x.shape):
        if axis in axes:
            yield Cut(size, {"x": axis}, axis=None, fill=fill, combine=partial(combine, size))
        else:
            yield _along(axis, shape, x=x)


def _pairwise_with(operation: Callable[..., Operand]) -> _Combine:
    return lambda _size, graph, pieces, _edges: reduce(partial(operation, graph), pieces)


def _weighted_mean(size: Size, graph: Cutter, means: Sequence[Operand], edges: Sequence[int]) -> Operand:
    lengths = (stop - start for start, stop in pairwise(edges))
    sums = [multiply(graph, mean, length) for mean, length in zip(means, lengths, strict=True)]
    return divide(graph, reduce(partial(add, graph), sums), as_tensor(graph, size))


cuts(SUM)(partial(_reduction, fill=0, combine=_pairwise_with(add)))
cuts(MEAN)(partial(_reduction, fill=0, combine=_weighted_mean))
cuts(MAX)(partial(_reduction, fill=-math.inf, combine=_pairwise_with(maximum)))
cuts("aten.amin.default")(partial(_reduction, fill=math.inf, combine=_pairwise_with(minimum)))


@cuts(LINEAR)
def linear(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    last = x.rank - 1
    yield from row_wise(shape, x)
    yield Cut(shape[last], {"weight": 0, "bias": 0}, axis=last, step=TEXEL)
    yield Cut(x.shape[last], {"x": last, "weight": 1}, axis=None, step=TEXEL, settings=bias_only_once)


@cuts(LINEAR_INT4, LINEAR_INT8)
def quantized_linear(shape: Shape, x: Operand, scales: Operand, **_: object) -> Iterator[Cut]:
    yield from row_wise(shape, x)
    yield Cut(shape[-1], {"weight": 0, "scales": scales.rank - 1, "bias": 0}, axis=x.rank - 1, step=TEXEL)


def bias_only_once(start: int, _stop: int) -> dict[str, None]:
    """Drops the bias from all pieces but the first, for a cut whose pieces are summed."""
    return {"bias": None} if start > 0 else {}


@cuts("aten.mm.default", "aten.bmm.default")
def matmul(shape: Shape, left: Operand, **_: object) -> Iterator[Cut]:
    rows = len(shape) - 2
    columns = len(shape) - 1
    for batch in range(rows):
        yield Cut(shape[batch], {"left": batch, "right": batch}, axis=batch)
    yield Cut(shape[rows], {"left": rows}, axis=rows)
    yield Cut(shape[columns], {"right": columns}, axis=columns, step=TEXEL)
    yield Cut(left.shape[columns], {"left": columns, "right": rows}, axis=None, step=TEXEL, fill=0)


@cuts(ATTENTION)
def attention(shape: Shape, query: Operand, bias: Operand | None, **args: Any) -> Iterator[Cut]:
    batch, heads, queries = range(3)
    for axis in (batch, heads):
        yield _along(axis, shape, query=query, bias=bias, **args)
    yield _along(queries, shape, query=query, bias=bias)
