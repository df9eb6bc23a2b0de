"""For `force_fp16`: finds from the weights alone what some input could make overflow.

A norm, a table or a sigmoid gives bounded values whatever the input is, and those bound the layers after it.
So a language model is safe on any prompt, however tame its samples were.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten_op, family, first_input, is_getitem, result_index
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.quantization.chunks import chunks
from ptekit.exir_ext.transforms.float_flow import float_inputs, is_float

# Beyond this a value is a mask's, which the backend keeps in float32 by itself.
MASK = 1e30
# Each layer loosens a bound. After more than a feed-forward block has, it would condemn any model.
_MOST_LAYERS = 2
_CHUNK = 2**20

_NORMS = ("layer_norm", "native_layer_norm", "rms_norm")
_WITHIN_ONE = ("sigmoid", "hardsigmoid", "tanh", "sin", "cos", "erf")
_SOFTMAX = ("softmax", "_softmax", "_safe_softmax")
_NO_LARGER = ("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "hardswish", "neg", "abs", "mean")
_KEEPING_ROWS = ("view", "reshape", "_unsafe_view", "unsqueeze", "slice", "expand", "clone", "_to_copy", "to")
_MOVING = ("cat", "repeat", "split", "split_with_sizes", "chunk", "index_select", "write_rows")


@dataclass(frozen=True)
class _Bound:
    # On the magnitudes: one number for all, or one for each place along the last axis.
    peaks: torch.Tensor
    # Since the last call that was bounded by itself.
    layers: int = 0
    # After a norm, each row is `gains * u` plus a shift, for a `u` that is no longer than 1.
    gains: torch.Tensor | None = None
    # Whether each row sums to 1, so that a product with it is an average.
    is_softmax: bool = False

    def for_any_place(self) -> "_Bound":
        return _Bound(self.peaks.max(), self.layers)


def may_overflow(program: ExportedProgram) -> list[Node]:
    """The calls whose bound is beyond float16's range. A call with no bound is not among them."""
    finder = _Finder(Editor(program))
    for node in program.graph.nodes:
        if node.op == "call_function" and is_float(node) and (bound := finder.bound_of(node)):
            finder.bounds[node] = bound
    largest = torch.finfo(torch.float16).max
    return [node for node, bound in finder.bounds.items() if bound.peaks.max() > largest]


class _Finder:
    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.bounds: dict[Node, _Bound] = {}

    def bound_of(self, node: Node) -> _Bound | None:
        name = family(node)
        if is_getitem(node):
            is_statistic = family(first_input(node)) in _NORMS and result_index(node) > 0
            return None if is_statistic else self.bounds.get(first_input(node))
        if name in _NORMS:
            return self._of_norm(node)
        if name in _WITHIN_ONE or name in _SOFTMAX:
            axis = arguments(node).get("dim")
            return _Bound(torch.ones(()), is_softmax=axis in (-1, tensors_of(node)[0].dim() - 1))
        if (layer := layer_of(node)) and layer.kind in (LayerKind.LINEAR, LayerKind.TABLE):
            return self._of_layer(layer)
        if name in ("add", "sub", "mul", "div", "pow"):
            return self._of_arithmetic(node)
        if name in ("scaled_dot_product_attention", "attend"):
            return self._for_any_place(node.args[2])
        if name in ("matmul", "bmm"):
            shares = self.bounds.get(first_input(node))
            return self._for_any_place(node.args[1]) if shares and shares.is_softmax else None
        return self._passed_on(node)

    def _for_any_place(self, node: Any) -> _Bound | None:
        return self.bounds[node].for_any_place() if node in self.bounds else None

    def _passed_on(self, node: Node) -> _Bound | None:
        reads = [read for read in float_inputs(node) if read in self.bounds]
        if not reads:
            return None
        name = family(node)
        keeps_rows = str(tensors_of(node)[0].shape[-1:]) == str(tensors_of(reads[0])[0].shape[-1:])
        if keeps_rows and name in _KEEPING_ROWS:
            return self.bounds[reads[0]]
        if keeps_rows and name in _NO_LARGER and name != "mean":
            return replace(self.bounds[reads[0]], gains=None, is_softmax=False)
        if name in (*_KEEPING_ROWS, *_NO_LARGER, *_MOVING) or getattr(aten_op(node), "is_view", False):
            return max(
                (self.bounds[read].for_any_place() for read in reads), key=lambda bound: float(bound.peaks)
            )
        return None

    def _of_term(self, term: Any) -> _Bound | None:
        """Of a number, a constant or a call."""
        value = self._editor.constants.get(term) if isinstance(term, Node) else term
        if value is None:
            return self.bounds.get(term)
        sizes = torch.as_tensor(value).detach().float().abs()
        if not sizes.numel():
            return None
        sizes = sizes.where(sizes < MASK, 0)
        return _Bound(sizes if sizes.dim() == 1 else sizes.max())

    def _of_norm(self, node: Node) -> _Bound | None:
        args = arguments(node)
        sizes = args["normalized_shape"]
        weight = self._of_term(1.0 if args["weight"] is None else args["weight"])
        bias = self._of_term(0.0 if args.get("bias") is None else args["bias"])
        if not (weight and bias and all(isinstance(size, int) for size in sizes)):
            return None
        gains = weight.peaks * math.sqrt(math.prod(sizes))
        return _Bound(gains + bias.peaks, gains=gains)

    def _of_arithmetic(self, node: Node) -> _Bound | None:
        first, second, *_ = arguments(node).values()
        name = family(node)
        if first not in self.bounds and second not in self.bounds:
            return None
        left, right = map(self._of_term, (first, second))
        if name in ("div", "pow"):
            if not (left and isinstance(second, int | float) and second > 0):
                return None
            return _Bound(left.peaks / second if name == "div" else left.peaks**second, left.layers)
        if not (left and right):
            # A term with no bound does not make a sum any safer.
            known = left or right
            return known.for_any_place() if known and name != "mul" else None
        peaks = left.peaks * right.peaks if name == "mul" else left.peaks + right.peaks
        return _Bound(peaks, max(left.layers, right.layers))

    def _of_layer(self, layer: Layer) -> _Bound | None:
        if layer.kind is LayerKind.TABLE:
            columns = [rows.amax(0) for rows in self._magnitudes(layer)]
            return _Bound(torch.stack(columns).amax(0)) if columns else None
        x = self.bounds.get(layer.input)
        if x is None or x.layers >= _MOST_LAYERS:
            return None

        def largest_sums(rows: torch.Tensor) -> torch.Tensor:
            if x.gains is None:
                return (rows * x.peaks).sum(1)
            return (rows * x.gains).norm(dim=1) + (rows * (x.peaks - x.gains)).sum(1)

        sums = [largest_sums(rows) for rows in self._magnitudes(layer)]
        if not sums:
            return None
        bias = self._of_term(arguments(layer.call).get("bias") or 0.0)
        return _Bound(torch.cat(sums) + (bias.peaks if bias else 0), x.layers + 1)

    def _magnitudes(self, layer: Layer) -> Iterator[torch.Tensor]:
        return (rows.abs() for rows in weight_rows(self._editor, layer))


def weight_rows(editor: Editor, layer: Layer) -> Iterator[torch.Tensor]:
    """A layer's weight as float32, a few outputs at a time. There is nothing if the weight is computed."""
    packed = packed_in(layer.weight, editor.constants)
    if packed and packed.is_transposed == layer.is_transposed:
        for part in chunks(packed.shape[0], math.prod(packed.shape[1:]), _CHUNK):
            yield packed.rows(part.start, part.stop).decode()
        return
    weight = packed.decode() if packed else editor.viewed_constant(layer.weight)
    if weight is not None:
        rows = weight.detach().transpose(0, int(layer.is_transposed))
        for part in chunks(len(rows), rows[0].numel(), _CHUNK):
            yield rows[part].float()
