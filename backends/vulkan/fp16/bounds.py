"""Finds, from the weights alone, the calls that some input could make overflow fp16.

A norm, an embedding or a sigmoid gives bounded values for any input, and those bound the layers after it. So
a language model is safe on any prompt, however small the activations were on its samples.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import Node

from ptekit.backends.vulkan.fp16.attention import has_fp16_scores, query_factor
from ptekit.exir_ext.chunks import chunks
from ptekit.exir_ext.decoder_operators import rotate, write_rows
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import packed_in
from ptekit.exir_ext.graph.editor import Editor
from ptekit.exir_ext.graph.operators import arguments, aten_op, family, first_input, is_getitem, result_index
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.transforms.float_flow import float_inputs, is_float

# A magnitude beyond this is an attention mask's, which the backend keeps in float32 by itself.
MASK_MAGNITUDE = 1e30
# Each layer loosens a bound. After more layers than a feed-forward block has, any model would seem unsafe.
_MOST_LAYERS = 2
_CHUNK_ELEMENTS = 2**20

_NORMS = ("layer_norm", "native_layer_norm", "rms_norm")
_WITHIN_ONE = ("sigmoid", "hardsigmoid", "tanh", "sin", "cos", "erf")
_SOFTMAX = ("softmax", "_softmax", "_safe_softmax")
_NEVER_GROWING = ("relu", "relu6", "leaky_relu", "gelu", "silu", "mish", "hardswish", "neg", "abs", "mean")
_ROW_PRESERVING = (
    "view",
    "reshape",
    "_unsafe_view",
    "unsqueeze",
    "slice",
    "expand",
    "clone",
    "_to_copy",
    "to",
)
_SPLITS = ("split", "split_with_sizes", "chunk")
_DATA_MOVEMENT = ("cat", "repeat", *_SPLITS, "index_select", "write_rows")
# A rotation mixes two elements, and some models scale it a little.
_GROWTH_BY_ROTATION = 2


@dataclass(frozen=True)
class _Bound:
    """An upper bound on the magnitudes of a tensor's values."""

    # One number for the whole tensor, or one for each position along the last axis.
    peaks: torch.Tensor
    # The number of linear layers since the last call that is bounded for any input.
    layers: int = 0
    # After a norm, each row is `gains * u` plus a shift, where the vector `u` has a length of at most 1.
    gains: torch.Tensor | None = None
    # Whether each row sums to 1, so that a matmul with it is a weighted average.
    is_softmax: bool = False

    def as_scalar(self) -> "_Bound":
        """Returns a looser bound that holds at every position, and so survives any rearrangement."""
        return _Bound(self.peaks.max(), self.layers)


def may_overflow(program: ExportedProgram) -> list[Node]:
    """Returns the calls whose bound is beyond fp16's range. A call with no bound is not among them."""
    analysis = _BoundAnalysis(Editor(program))
    for node in program.graph.nodes:
        if node.op == "call_function" and is_float(node) and (bound := analysis.bound_of(node)):
            analysis.bounds[node] = bound
    largest = torch.finfo(torch.float16).max
    large_results = [node for node, bound in analysis.bounds.items() if bound.peaks.max() > largest]
    attention_calls = filter(has_fp16_scores, program.graph.nodes)
    return large_results + [node for node in attention_calls if analysis.largest_product(node) > largest]


class _BoundAnalysis:
    """Propagates bounds through a graph, in the order of its nodes."""

    def __init__(self, editor: Editor) -> None:
        self._editor = editor
        self.bounds: dict[Node, _Bound] = {}

    def bound_of(self, node: Node) -> _Bound | None:
        name = family(node)
        if unrotated := _before_rotation(node):
            bound = self._scalar_bound_of(unrotated)
            return bound and replace(bound, peaks=bound.peaks * _GROWTH_BY_ROTATION)
        if is_getitem(node):
            is_statistic = family(first_input(node)) in _NORMS and result_index(node) > 0
            return None if is_statistic else self.bounds.get(first_input(node))
        if name in _NORMS:
            return self._of_norm(node)
        if name in _WITHIN_ONE or name in _SOFTMAX:
            axis = arguments(node).get("dim")
            return _Bound(torch.ones(()), is_softmax=axis in (-1, tensors_of(node)[0].dim() - 1))
        if (layer := layer_of(node)) and layer.kind in (LayerKind.LINEAR, LayerKind.EMBEDDING):
            return self._of_layer(layer)
        if name in ("add", "sub", "mul", "div", "pow"):
            return self._of_arithmetic(node)
        if name in ("scaled_dot_product_attention", "attend"):
            return self._scalar_bound_of(node.args[2])
        if name in ("matmul", "bmm"):
            left = self.bounds.get(first_input(node))
            return self._scalar_bound_of(node.args[1]) if left and left.is_softmax else None
        return self._of_pass_through(node)

    def largest_product(self, attention: Node) -> float:
        """Returns a bound on the products of queries and keys, or 0 if there is none."""
        args = arguments(attention)
        head_size = tensors_of(args["query"])[0].shape[-1]
        lengths = (self._longest_head(args[name], head_size) for name in ("query", "keys"))
        return math.prod(lengths) * query_factor(attention)

    def _longest_head(self, node: Node, head_size: int) -> float:
        """Returns a bound on the Euclidean length of each head in a tensor, or 0 if there is none.

        A bound on each element would be far looser, since no input makes all elements large at once.
        """
        name = family(node)
        bound = self.bounds.get(node)
        if name in _NORMS and bound and bound.gains is not None:
            return float(bound.gains.max() + (bound.peaks - bound.gains).norm())
        if (layer := layer_of(node)) and layer.kind is LayerKind.LINEAR:
            return self._longest_projection(layer, head_size)
        if aten_op(node) is write_rows:
            return self._longest_head(arguments(node)["rows"], head_size)
        if name == "mul" and node.args[1] not in self.bounds and (factor := self._of_term(node.args[1])):
            return self._longest_head(first_input(node), head_size) * float(factor.peaks.max())
        is_rearranged = name in (*_ROW_PRESERVING, *_SPLITS) or getattr(aten_op(node), "is_view", False)
        if is_getitem(node) or is_rearranged:
            return self._longest_head(_before_rotation(node) or first_input(node), head_size)
        return 0

    def _longest_projection(self, layer: Layer, head_size: int) -> float:
        """Returns the longest head that a layer can make of a norm's result, or 0 after any other call."""
        x = self.bounds.get(layer.input)
        parts = list(weight_rows(self._editor, layer))
        if x is None or x.gains is None or not parts:
            return 0
        weight = torch.cat(parts)
        if len(weight) % head_size:
            return 0
        heads = (weight * x.gains).unflatten(0, (-1, head_size))
        # The largest singular value is how far a matrix can stretch a vector.
        stretches = torch.linalg.eigvalsh((heads @ heads.mT).nan_to_num()).amax(-1).sqrt()
        bias = self._of_term(arguments(layer.call).get("bias") or 0.0)
        shifts = (weight.abs() * (x.peaks - x.gains)).sum(1) + (bias.peaks if bias else 0)
        return float((stretches + shifts.view(-1, head_size).norm(dim=1)).max())

    def _scalar_bound_of(self, node: Any) -> _Bound | None:
        return self.bounds[node].as_scalar() if node in self.bounds else None

    def _of_pass_through(self, node: Node) -> _Bound | None:
        """Returns the bound of a call whose result is no larger than its inputs."""
        inputs = [source for source in float_inputs(node) if source in self.bounds]
        if not inputs:
            return None
        name = family(node)
        keeps_rows = str(tensors_of(node)[0].shape[-1:]) == str(tensors_of(inputs[0])[0].shape[-1:])
        if keeps_rows and name in _ROW_PRESERVING:
            return self.bounds[inputs[0]]
        if keeps_rows and name in _NEVER_GROWING and name != "mean":
            return replace(self.bounds[inputs[0]], gains=None, is_softmax=False)
        if name in (*_ROW_PRESERVING, *_NEVER_GROWING, *_DATA_MOVEMENT) or getattr(
            aten_op(node), "is_view", False
        ):
            bounds = [self.bounds[source].as_scalar() for source in inputs]
            return max(bounds, key=lambda bound: float(bound.peaks))
        return None

    def _of_term(self, term: Any) -> _Bound | None:
        """Returns the bound of a number, a constant or a call."""
        value = self._editor.constants.get(term) if isinstance(term, Node) else term
        if value is None:
            return self.bounds.get(term)
        magnitudes = torch.as_tensor(value).detach().float().abs()
        if not magnitudes.numel():
            return None
        magnitudes = magnitudes.where(magnitudes < MASK_MAGNITUDE, 0)
        return _Bound(magnitudes if magnitudes.dim() == 1 else magnitudes.max())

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
            return known.as_scalar() if known and name != "mul" else None
        peaks = left.peaks * right.peaks if name == "mul" else left.peaks + right.peaks
        return _Bound(peaks, max(left.layers, right.layers))

    def _of_layer(self, layer: Layer) -> _Bound | None:
        if layer.kind is LayerKind.EMBEDDING:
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


def _before_rotation(node: Node) -> Node | None:
    """Returns the queries or the keys of which a node is the rotation, if it is one."""
    if is_getitem(node) and aten_op(first_input(node)) is rotate:
        return arguments(first_input(node))[("query", "key")[result_index(node)]]
    return None


def weight_rows(editor: Editor, layer: Layer) -> Iterator[torch.Tensor]:
    """Yields a layer's weight in float32, a few rows at a time. Yields nothing if it is not a constant."""
    packed = packed_in(layer.weight, editor.constants)
    if packed and packed.is_transposed == layer.is_transposed:
        for part in chunks(packed.shape[0], math.prod(packed.shape[1:]), _CHUNK_ELEMENTS):
            yield packed.rows(part.start, part.stop).decode()
        return
    weight = packed.decode() if packed else editor.viewed_constant(layer.weight)
    if weight is not None:
        rows = weight.detach()
        if layer.is_transposed:
            rows = rows.transpose(0, 1)
        for part in chunks(len(rows), rows[0].numel(), _CHUNK_ELEMENTS):
            yield rows[part].float()
