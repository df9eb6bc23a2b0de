"""How to cut what computes: functions of elements, reductions, norms, products and attention."""

import math
from collections.abc import Iterator, Sequence
from functools import partial, reduce
from itertools import pairwise
from typing import Any

from ptekit.backends.vulkan.ir import Operand
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import ATTENTION, LINEAR
from ptekit.backends.vulkan.kernels.quantized import LINEAR_INT4, LINEAR_INT8
from ptekit.backends.vulkan.kernels.reduction import RMS_NORM
from ptekit.backends.vulkan.ops.arithmetic import add, divide, maximum, minimum, multiply
from ptekit.backends.vulkan.ops.creation import as_tensor
from ptekit.backends.vulkan.ops.reduction import MAX, MEAN, SUM
from ptekit.backends.vulkan.splitting.cut import Cut, cuts
from ptekit.backends.vulkan.splitting.pieces import Cutter
from ptekit.exir_ext.graph.sizes import Shape, Size


def _along(axis: int, shape: Shape, **operands: Any) -> Cut:
    """With each of these operands that does not broadcast along the axis."""
    places = {name: (x, x.rank - len(shape) + axis) for name, x in operands.items() if isinstance(x, Operand)}
    return Cut(
        shape[axis], {name: at for name, (x, at) in places.items() if at >= 0 and x.shape[at] != 1}, axis
    )


@cuts(*(name for name, kernel in KERNELS.items() if kernel.is_pointwise))
def pointwise(shape: Shape, **args: Any) -> Iterator[Cut]:
    return (_along(axis, shape, **args) for axis in range(len(shape)))


@cuts("aten.native_layer_norm.default", RMS_NORM, "aten.argmax.default", "aten.argmin.default")
def by_rows(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    return (_along(axis, shape, x=x) for axis in range(len(shape) - 1))


def _reduction(
    shape: Shape, x: Operand, axes: list[int], *, fill: float, combine: Any, **_: object
) -> Iterator[Cut]:
    for axis, size in enumerate(x.shape):
        if axis in axes:
            yield Cut(size, {"x": axis}, None, fill=fill, combine=partial(combine, size))
        else:
            yield _along(axis, shape, x=x)


def _in_turn(operation: Any, _: Size, graph: Cutter, terms: Sequence[Operand], *__: object) -> Operand:
    return reduce(partial(operation, graph), terms)


def _weighted(size: Size, graph: Cutter, means: Sequence[Operand], edges: Sequence[int]) -> Operand:
    sums = [
        multiply(graph, mean, stop - start)
        for mean, (start, stop) in zip(means, pairwise(edges), strict=True)
    ]
    return divide(graph, reduce(partial(add, graph), sums), as_tensor(graph, size))


cuts(SUM)(partial(_reduction, fill=0, combine=partial(_in_turn, add)))
cuts(MEAN)(partial(_reduction, fill=0, combine=_weighted))
cuts(MAX)(partial(_reduction, fill=-math.inf, combine=partial(_in_turn, maximum)))
cuts("aten.amin.default")(partial(_reduction, fill=math.inf, combine=partial(_in_turn, minimum)))


@cuts(LINEAR)
def linear(shape: Shape, x: Operand, **_: object) -> Iterator[Cut]:
    last = x.rank - 1
    yield from by_rows(shape, x)
    yield Cut(shape[last], {"weight": 0, "bias": 0}, last, step=4)
    yield Cut(x.shape[last], {"x": last, "weight": 1}, None, step=4, settings=bias_only_once)


@cuts(LINEAR_INT4, LINEAR_INT8)
def linear_on_integers(shape: Shape, x: Operand, scales: Operand, **_: object) -> Iterator[Cut]:
    yield from by_rows(shape, x)
    yield Cut(shape[-1], {"weight": 0, "scales": scales.rank - 1, "bias": 0}, x.rank - 1, step=4)


def bias_only_once(start: int, _: int) -> dict[str, None]:
    return {"bias": None} if start else {}


@cuts("aten.mm.default", "aten.bmm.default")
def product(shape: Shape, left: Operand, **_: object) -> Iterator[Cut]:
    rows, columns = len(shape) - 2, len(shape) - 1
    yield from (Cut(shape[axis], {"left": axis, "right": axis}, axis) for axis in range(rows))
    yield Cut(shape[rows], {"left": rows}, rows)
    yield Cut(shape[columns], {"right": columns}, columns, step=4)
    yield Cut(left.shape[columns], {"left": columns, "right": rows}, None, step=4, fill=0)


@cuts(ATTENTION)
def attention(shape: Shape, query: Operand, bias: Operand | None, **args: Any) -> Iterator[Cut]:
    yield from (_along(axis, shape, query=query, bias=bias, **args) for axis in (0, 1))
    yield _along(2, shape, query=query, bias=bias)
