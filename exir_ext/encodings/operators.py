"""The two operators by which a graph holds quantization. No CPU kernel has them: see `on_cpu.py`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Node

from ptekit.exir_ext.encodings.packed import Packed, decode
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten_op


def rounded_to_grid(x: torch.Tensor, scale: float, zero: int, low: int, high: int) -> torch.Tensor:
    """What `quantize_per_tensor` and then `dequantize_per_tensor` give."""
    return (x * (1 / scale)).round().clamp(low - zero, high - zero) * scale


_library = torch.library.Library("ptekit", "FRAGMENT")
_library.define(
    "dequantize(Tensor values, Tensor? scales, Tensor? zeros, int[] shape, bool is_transposed, "
    "ScalarType dtype) -> Tensor"
)
_library.impl("dequantize", lambda *args: decode(*args).contiguous(), "CompositeExplicitAutograd")
_library.define("round_to_grid(Tensor x, float scale, int zero, int low, int high) -> Tensor")
_library.impl("round_to_grid", rounded_to_grid, "CompositeExplicitAutograd")
dequantize, round_to_grid = torch.ops.ptekit.dequantize.default, torch.ops.ptekit.round_to_grid.default


def is_small_weight(node: Any) -> bool:
    """Whether it is a `dequantize` with one reader. It then goes wherever that reader goes."""
    return (
        isinstance(node, Node)
        and aten_op(node) is dequantize
        and [user.op for user in node.users] == ["call_function"]
    )


def packed_in(node: Any, constants: Mapping[Node, torch.Tensor]) -> Packed | None:
    if not isinstance(node, Node) or aten_op(node) is not dequantize:
        return None
    *parts, shape, is_transposed, _ = arguments(node).values()
    values, scales, zeros = map(constants.get, parts)
    return None if values is None else Packed(values, scales, zeros, tuple(shape), is_transposed)


def add_small_weight(editor: Editor, reader: Node, packed: Packed, dtype: torch.dtype) -> Node:
    """A new `dequantize` before `reader`. Those of one `Packed` share their constants."""
    parts = (
        part if part is None else editor.constant_for(part, f"{reader.name}_{role}")
        for part, role in zip(packed.parts, ("values", "scales", "zeros"), strict=True)
    )
    return editor.call(reader, dequantize, *parts, list(packed.shape), packed.is_transposed, dtype)
