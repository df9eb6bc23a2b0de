"""Reading elements by index."""

import torch

from ptekit.backends.vulkan.builder import Builder
from ptekit.backends.vulkan.graph import Constant, Operand
from ptekit.backends.vulkan.kernels.pointwise import broadcast_shape
from ptekit.backends.vulkan.ops.arithmetic import add, binary, multiply
from ptekit.backends.vulkan.ops.creation import as_tensor
from ptekit.backends.vulkan.ops.movement import broadcast, view
from ptekit.backends.vulkan.ops.rule import lowers
from ptekit.exir_ext.graph.operators import aten
from ptekit.exir_ext.graph.sizes import bound, product
from ptekit.exir_ext.verdict import require

INDEXING = (aten.embedding.default, aten.index_select.default)


@lowers(aten.embedding.default)
def embedding(graph: Builder, table: Operand, indices: Operand, *_: object) -> Operand:
    if isinstance(table, Constant) and table.dtype == torch.float32:
        return graph.call("aten.embedding.default", table, indices, -1, False, False)
    return view(graph, index_select(graph, table, 0, indices), graph.result)


@lowers(aten.gather.default)
def gather(graph: Builder, x: Operand, axis: int, indices: Operand, *_: object) -> Operand:
    require(x.rank > 0, "its input has no axis")
    return graph.call("aten.gather.default", x, axis % x.rank, indices, False)


@lowers(aten.index_select.default)
def index_select(graph: Builder, x: Operand, axis: int, indices: Operand) -> Operand:
    """By `gather`, since the runtime's own `index_select` never resizes its result."""
    require(x.rank > 0, "its input has no axis")
    axis, count = axis % x.rank, product(indices.shape)
    along = view(graph, indices, (count, *[1] * (x.rank - axis - 1)))
    return gather(graph, x, axis, broadcast(graph, along, (*x.shape[:axis], count, *x.shape[axis + 1 :])))


@lowers(aten.flip.default)
def flip(graph: Builder, x: Operand, axes: list[int]) -> Operand:
    for axis in axes if x.rank else ():
        require(isinstance(x.shape[axis], int), "the axes that it flips must have fixed sizes")
        x = index_select(
            graph, x, axis, Constant(torch.arange(bound(x.shape[axis]), dtype=torch.int32).flip(0))
        )
    return x


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(graph: Builder, x: Operand, given: list[Operand | None]) -> Operand:
    """Index tensors on neighbouring axes become one index into those axes, flattened."""
    axes = [axis for axis, indices in enumerate(given) if indices is not None]
    tensors = [indices for indices in given if indices is not None]
    require(axes == list(range(axes[0], axes[-1] + 1)), "its indexed axes must be neighbours")
    require(all(indices.dtype in (torch.int32, torch.int64) for indices in tensors), "a mask is no index")
    before, indexed, after = x.shape[: axes[0]], x.shape[axes[0] : axes[-1] + 1], x.shape[axes[-1] + 1 :]

    flat: Operand | None = None
    for indices, size in zip(tensors, indexed, strict=True):
        length = view(graph, as_tensor(graph, size), ())
        if isinstance(indices, Constant) and isinstance(size, int):
            wrapped: Operand = Constant(indices.data % size)
        else:
            wrapped = add(
                graph, indices, multiply(graph, binary(graph, "aten.lt.Tensor", indices, 0), length)
            )
        flat = wrapped if flat is None else add(graph, multiply(graph, flat, length), wrapped)
    rows = view(graph, x, (*before, product(indexed), *after))
    picked = index_select(graph, rows, axes[0], flat or tensors[0])
    return view(graph, picked, (*before, *broadcast_shape(*tensors), *after))
