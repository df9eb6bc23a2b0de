"""The two operators that represent quantization in a graph: `dequantize` and `round_to_grid`.

No CPU kernel has them, so `on_cpu.py` rewrites those that stay on the CPU.

A graph holds no int8 activation. `round_to_grid(x, scale, zero, low, high)` is a float32 tensor with the
values that one would stand for. A call is meant to run in int8 if each activation that it reads is such a
rounding, and its only user is another:

    round_to_grid -> convolution or linear layer, with a `dequantize` of int8 as its weight -> round_to_grid
    round_to_grid, round_to_grid -> add -> round_to_grid
    round_to_grid -> max_pool2d -> round_to_grid, with the same grid
    round_to_grid, round_to_grid, ... -> cat -> round_to_grid, if the backend's `Int8Costs` asks for it

One rounding serves all the users of a tensor, in int8 or not. A bias stays a float constant. ptekit's own
grids run from -128 to 127, and a ReLU or ReLU6 after a call is gone, since the grid saturates where it would
clamp. In a PT2E model a clamp may precede the rounding, until `fold_clamps_into_grids` narrows `low` and
`high` in its place. A backend that computes all of this in floats is right too, only slower.
"""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.chunks import chunks
from ptekit.exir_ext.encodings.packed import Packed, transposed_if
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten_op
from ptekit.exir_ext.offload.mapped_files import release_pages


def rounded_to_grid(x: torch.Tensor, scale: float, zero: int, low: int, high: int) -> torch.Tensor:
    """Fake-quantizes a tensor, as `quantize_per_tensor` followed by `dequantize_per_tensor` does."""
    return (x * (1 / scale)).round().clamp(low - zero, high - zero) * scale


def _dequantized(
    values: torch.Tensor,
    scales: torch.Tensor | None,
    zeros: torch.Tensor | None,
    shape: list[int],
    is_transposed: bool,
    dtype: torch.dtype,
) -> torch.Tensor:
    """Decodes a few rows at a time, and keeps no part of a weight that waits on disk in memory."""
    packed = Packed(values, scales, zeros, tuple(shape))
    weight = values.new_empty(shape, dtype=dtype)
    for rows in chunks(shape[0], math.prod(shape[1:])):
        weight[rows] = packed.rows(rows.start, rows.stop).decode()
    for part in packed.parts:
        if part is not None:
            release_pages(part)
    return transposed_if(is_transposed, weight).contiguous()


def _empty_weight(
    values: torch.Tensor, _scales: Any, _zeros: Any, shape: list[int], is_transposed: bool, dtype: torch.dtype
) -> torch.Tensor:
    """Gives the shape of a `dequantize`, which takes far less time than to trace its definition."""
    return values.new_empty([shape[1], shape[0], *shape[2:]] if is_transposed else shape, dtype=dtype)


_library = torch.library.Library("ptekit", "FRAGMENT")
_library.define(
    "dequantize(Tensor values, Tensor? scales, Tensor? zeros, int[] shape, bool is_transposed, "
    "ScalarType dtype) -> Tensor"
)
_library.impl("dequantize", _dequantized, "CompositeExplicitAutograd")
torch.library.register_fake("ptekit::dequantize", _empty_weight, lib=_library)
_library.define("round_to_grid(Tensor x, float scale, int zero, int low, int high) -> Tensor")
_library.impl("round_to_grid", rounded_to_grid, "CompositeExplicitAutograd")
dequantize = torch.ops.ptekit.dequantize.default
round_to_grid = torch.ops.ptekit.round_to_grid.default


def is_quantized_weight(node: Any) -> bool:
    """Says whether a node is a `dequantize` with one user. Such a node is placed wherever its user is."""
    return (
        isinstance(node, Node)
        and aten_op(node) is dequantize
        and [user.op for user in node.users] == ["call_function"]
    )


def packed_in(node: Any, constants: Mapping[Node, torch.Tensor]) -> Packed | None:
    """Returns the quantized weight that a node dequantizes, if it is a `dequantize` of constants."""
    if not isinstance(node, Node) or aten_op(node) is not dequantize:
        return None
    *parts, shape, is_transposed, _ = arguments(node).values()
    values, scales, zeros = map(constants.get, parts)
    return None if values is None else Packed(values, scales, zeros, tuple(shape), is_transposed)


def add_quantized_weight(editor: Editor, user: Node, packed: Packed, dtype: torch.dtype) -> Node:
    """Inserts a `dequantize` before `user`. Those made from one `Packed` share their constants."""
    parts = (
        part if part is None else editor.constant_for(part, f"{user.name}_{role}")
        for part, role in zip(packed.parts, ("values", "scales", "zeros"), strict=True)
    )
    return editor.call(user, dequantize, *parts, list(packed.shape), packed.is_transposed, dtype)
