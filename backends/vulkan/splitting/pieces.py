"""Tensors that exist only in pieces: how to cut a tensor, and how to put it together again."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Joined, Operand, SymInt, Tensor, Weight
from ptekit.backends.vulkan.kernels.movement import CAT, GATHER, SLICE, VIEW
from ptekit.backends.vulkan.ops.arithmetic import minimum, multiply, subtract
from ptekit.backends.vulkan.ops.builder import Builder
from ptekit.backends.vulkan.ops.creation import as_tensor
from ptekit.backends.vulkan.ops.logic import compare, floats_to_mask, mask_to_floats
from ptekit.backends.vulkan.ops.movement import broadcast
from ptekit.backends.vulkan.options import VulkanOptions
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.graph.sizes import Dynamic, Shape, Size, product
from ptekit.exir_ext.verdict import require


def resized(shape: Shape, axis: int, size: Size) -> Shape:
    """Returns the shape with another size along one axis."""
    return (*shape[:axis], size, *shape[axis + 1 :])


def joined(parts: Sequence[Operand], axis: int, size: Size | None = None) -> Operand:
    """Returns the concatenation of the parts without copying them. `size` gives it a dynamic length."""
    flat: list[Operand] = []
    for part in parts:
        flat += part.parts if isinstance(part, Joined) and part.axis == axis else [part]
    shape = resized(flat[0].shape, axis, size or sum(part.bounds[axis] for part in flat))
    if len(flat) == 1 and shape == flat[0].shape:
        return flat[0]
    return Joined(shape, dtype=flat[0].dtype, parts=flat, axis=axis)


class Cutter(Builder):
    """A builder whose tensors may be `Joined`."""

    def __init__(self, target: Target) -> None:
        super().__init__(VulkanOptions(), target)
        # The results that `_once` has computed since the last write to state.
        self._cached: dict[Hashable, Any] = {}

    def emit(self, name: str, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
        """Makes one call on whole operands, whatever its size."""
        return super().call(name, *map(self.whole, args), dtype=dtype)

    def whole(self, x: Any) -> Any:
        """Returns an argument in which each `Joined` tensor has been concatenated."""
        if isinstance(x, list):
            return list(map(self.whole, x))
        if isinstance(x, Joined):
            return self._once(("whole", x), lambda: self._concatenate(x))
        return x

    def cut(self, x: Operand, axis: int, start: int, stop: int, fill: float | None = None) -> Operand:
        """Returns the piece of `x` from `start` to `stop` along an axis.

        On a dynamic axis the piece has a static size. Past the axis's end it holds `fill`, or else anything.
        """
        size = x.shape[axis]
        shape = resized(x.shape, axis, stop - start)
        if shape == x.shape:
            return x
        if isinstance(x, Weight):
            return self._once((x, axis, start, stop), lambda: self._cut_weight(x, axis, start, stop))
        if isinstance(size, Dynamic) and fill is not None:
            return self._filled(self.cut(x, axis, start, stop), _positions(x, axis, start, stop), size, fill)
        if not isinstance(x, Joined):
            if isinstance(size, Dynamic):
                return self._once((x, axis, start, stop), lambda: self._gather(x, axis, start, stop))
            return self.emit(SLICE, x, axis, start, stop, 1)
        if x.axis != axis:
            parts = [self.cut(part, axis, start, stop) for part in x.parts]
            return Joined(shape, dtype=x.dtype, parts=parts, axis=x.axis)
        overlaps = [
            self.cut(part, axis, max(start - first, 0), min(stop, end) - first)
            for part, (first, end) in zip(x.parts, pairwise(x.edges), strict=True)
            if first < stop and start < end
        ]
        return joined(overlaps, axis)

    def adopt(self, call: Call) -> None:
        super().adopt(call)
        if call.written_state():
            self._cached.clear()

    def gpu_dtype(self, dtype: torch.dtype) -> torch.dtype:
        return dtype if dtype == torch.float16 else super().gpu_dtype(dtype)

    def learn_sizes(self, value: Tensor | SymInt) -> None:
        if not isinstance(value, Joined):
            super().learn_sizes(value)

    def at_run_time(self, arg: Any) -> Any:
        """Computes a size from its terms if need be, since no real tensor may have a `Joined` one's size."""
        return super().at_run_time(self.materialize_size(arg))

    def _once(self, key: Hashable, compute: Callable[[], Any]) -> Any:
        if key not in self._cached:
            self._cached[key] = compute()
        return self._cached[key]

    def _as_tensor(self, size: Size) -> Operand:
        return self._once(size, lambda: as_tensor(self, size))

    def _filled(self, piece: Operand, positions: Weight, size: Dynamic, fill: float) -> Operand:
        """Returns the piece with `fill` at the positions that lie past the dynamic size."""
        inside = compare(self, "lt", positions, self._as_tensor(size))
        if piece.dtype.is_floating_point:
            return self.call("aten.where.self", inside, piece, constant_like(piece, fill))
        require(fill == 0, "integers are filled with zeros only")
        return multiply(self, piece, self.cast(mask_to_floats(self, inside), piece.dtype))

    def _cut_weight(self, x: Weight, axis: int, start: int, stop: int) -> Weight:
        # The whole weight may be costly to compute, so all its pieces are views of one result.
        read = self._once(("values", x), lambda: cache(x.read))
        load = (lambda: read().narrow(axis, start, stop - start)) if x.is_known else None
        return Weight((*x.shape[:axis], stop - start, *x.shape[axis + 1 :]), x.dtype, load, x.name)

    def _gather(self, x: Tensor, axis: int, start: int, stop: int) -> Operand:
        """Cuts a dynamic axis. A slice may not reach past the end, but a gather can repeat the last index."""
        if x.dtype == torch.bool:
            one, zero = (self.cast(constant_like(x, value), torch.float32) for value in (1, 0))
            numbers = self.emit("aten.where.self", x, one, zero)
            return floats_to_mask(self, self.cut(numbers, axis, start, stop))
        last = subtract(self, self._as_tensor(x.shape[axis]), 1)
        positions = minimum(self, _positions(x, axis, start, stop), last)
        indices = broadcast(self, positions, resized(x.shape, axis, stop - start))
        return self.call(GATHER, x, axis, indices, False)

    def _concatenate(self, x: Joined) -> Operand:
        parts = self.whole([*x.parts])
        axis = x.axis
        shape = resized(x.shape, axis, x.bounds[axis])
        if x.dtype == torch.bool:
            numbers = [self.whole(mask_to_floats(self, part)) for part in parts]
            return self.emit("aten.ne.Scalar", self.whole(joined(numbers, axis, x.shape[axis])), 0)
        if len(parts) == 1:
            result = parts[0]
        elif x.rank <= 4:
            result = self.emit(CAT, parts, axis)
        else:
            # The runtime's `cat` is wrong above rank 4.
            rows = [self.emit(VIEW, part, [product(shape[:axis]), -1]) for part in parts]
            result = self.emit(VIEW, self.emit(CAT, rows, 1), [*shape])
        if shape == x.shape:
            return result
        # The parts cover the upper bound of a dynamic axis, so the result is trimmed to its real size.
        return self.emit(SLICE, result, axis, 0, x.shape[axis], 1)


def constant_like(x: Operand, value: float) -> Weight:
    """Returns a constant with one element, of the rank and dtype of `x`."""
    return Weight.of(torch.full([1] * x.rank, value, dtype=x.dtype))


def _positions(x: Operand, axis: int, start: int, stop: int) -> Weight:
    """Returns the indices from `start` to `stop`, shaped to broadcast along an axis of `x`."""
    shape = [1] * x.rank
    shape[axis] = -1
    return Weight.of(torch.arange(start, stop, dtype=torch.int32).view(shape))
