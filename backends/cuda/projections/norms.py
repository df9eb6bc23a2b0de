"""Recognizes the norm that yields a linear layer's row, in the forms in which models write it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Node

from ptekit.backends.cuda.computation import Computation, dtype_of
from ptekit.backends.cuda.operators.sizes import Size
from ptekit.exir_ext.graph.operators import CASTS, arguments, aten, aten_op, family, first_input

# On a single row, a call of these that keeps the number of elements keeps their order too.
_RESHAPES = frozenset({"view", "reshape", "slice", "select", "squeeze", "unsqueeze", "contiguous", "alias"})


@dataclass(frozen=True)
class Norm:
    """An RMS norm, or a layer norm if it `centers`, that is computed in float32."""

    source: Node
    eps: float
    centers: bool = False
    gain: Node | None = None
    shift: Node | None = None
    # This is added to the gain.
    gain_offset: float = 0.0
    # Whether the normalized row is rounded to the source's dtype before it is multiplied by the gain.
    rounds_before_gain: bool = False


def has_one_row(shape: Sequence[Size]) -> bool:
    fixed_sizes = [size for size in shape if isinstance(size, int)]
    return len(fixed_sizes) == len(shape) > 0 and math.prod(fixed_sizes[:-1]) == 1


def norm_before(row: Node, computation: Computation) -> Norm | None:
    """Returns the norm whose result is `row`, if the norm's source is a single row of the same dtype."""
    matcher = _Matcher(computation, row)
    norm = matcher.norm()
    if norm and dtype_of(norm.source) == dtype_of(row) and matcher.is_row(norm.source):
        return norm
    return None


class _Matcher:
    def __init__(self, computation: Computation, row: Node) -> None:
        self._computation = computation
        self._calls = set(computation.calls)
        self._row = row
        self._width = computation.shape_of(row)[-1]

    def norm(self) -> Norm | None:
        result = self._row
        while result in self._calls and family(result) in _RESHAPES and self.is_row(first_input(result)):
            if dtype_of(first_input(result)) != dtype_of(result):
                return None
            result = first_input(result)
        result = self._before_cast(result, dtype_of(self._row))
        return self._operator(result) or self._written_out(result) or self._with_gain(result)

    def is_row(self, node: Node) -> bool:
        shape = self._computation.shape_of(node)
        return has_one_row(shape) and bool(shape[-1] == self._width)

    def _operator(self, result: Node) -> Norm | None:
        """Matches PyTorch's own two norms."""
        if not self._is(result, aten.layer_norm.default, aten.rms_norm.default):
            return None
        args = arguments(result)
        if args["eps"] is None or not self._is_precise(result):
            return None
        return Norm(
            source=self._before_cast(args["input"], torch.float32),
            eps=float(args["eps"]),
            centers=aten_op(result) is aten.layer_norm.default,
            gain=args["weight"],
            shift=args.get("bias"),
        )

    def _with_gain(self, result: Node) -> Norm | None:
        """Matches a written-out norm times a row, which may be stored less one."""
        if not self._is(result, aten.mul.Tensor) or not self._is_precise(result):
            return None
        for scaled, gain in (result.args, result.args[::-1]):
            if not (isinstance(scaled, Node) and isinstance(gain, Node) and self.is_row(gain)):
                continue
            if norm := self._written_out(self._before_cast(scaled, dtype_of(self._row))):
                offset = 0.0
                if self._is(gain, aten.add.Tensor) and dtype_of(gain) == torch.float32:
                    stored, addend, alpha = arguments(gain).values()
                    if isinstance(addend, int | float):
                        gain = stored
                        offset = float(addend * alpha)
                return replace(
                    norm,
                    gain=self._before_cast(gain, torch.float32),
                    gain_offset=offset,
                    rounds_before_gain=dtype_of(scaled) != torch.float32,
                )
        return None

    def _written_out(self, result: Node) -> Norm | None:
        """Matches `x * rsqrt(mean(x², -1, keepdim=True) + eps)` in float32."""
        if not self._is(result, aten.mul.Tensor) or dtype_of(result) != torch.float32:
            return None
        for x, factor in (result.args, result.args[::-1]):
            if not isinstance(x, Node) or dtype_of(x) != torch.float32:
                continue
            eps = self._eps_of_inverse_rms(factor, x)
            if eps is not None:
                return Norm(self._before_cast(x, torch.float32), eps)
        return None

    def _eps_of_inverse_rms(self, root: Any, x: Node) -> float | None:
        is_inverse_root = self._is(root, aten.rsqrt.default) or (
            self._is(root, aten.pow.Tensor_Scalar) and root.args[1] == -0.5
        )
        if not is_inverse_root or not self._is(first_input(root), aten.add.Tensor):
            return None
        mean, eps, alpha = arguments(first_input(root)).values()
        if not self._is(mean, aten.mean.dim) or not isinstance(eps, float) or alpha != 1:
            return None
        square, axes, keepdim, dtype = arguments(mean).values()
        is_square = self._is(square, aten.pow.Tensor_Scalar) and square.args == (x, 2)
        is_last_axis = list(axes or ()) in ([-1], [x.meta["val"].dim() - 1])
        return eps if is_square and is_last_axis and keepdim and dtype is None else None

    def _is_precise(self, node: Node) -> bool:
        """Says whether a node has float32, or the dtype to which the kernel rounds the row anyway."""
        return dtype_of(node) in (torch.float32, dtype_of(self._row))

    def _before_cast(self, node: Node, dtype: torch.dtype | None) -> Node:
        """Steps back over a cast to `dtype` from float32 or from the row's dtype."""
        is_cast = self._is(node, *CASTS, aten.type_as.default)
        if is_cast and dtype_of(node) == dtype and self._is_precise(first_input(node)):
            return first_input(node)
        return node

    def _is(self, node: Any, *operators: Any) -> bool:
        return isinstance(node, Node) and node in self._calls and aten_op(node) in operators
