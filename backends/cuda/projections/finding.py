"""Finds the linear layers on one row, and gathers those that one launch of the GEMV kernel can compute.

A launch also takes the norm before its layers, and an activation, a gate or a residual after them.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from torch.fx import Node

from ptekit.backends.cuda.computation import Computation, dtype_of
from ptekit.backends.cuda.projections.norms import Norm, has_one_row, norm_before
from ptekit.exir_ext.encodings.layers import Layer, LayerKind, layer_of
from ptekit.exir_ext.encodings.operators import is_quantized_weight
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op

MOST_WEIGHTS = 3


@dataclass(frozen=True)
class Projection:
    """One launch of the GEMV kernel."""

    layers: Sequence[Layer]
    # The nodes whose values the launch yields. It is made where the first of them stands.
    results: Sequence[Node]
    # The calls between the layers and the results, whose values never reach memory.
    absorbed: Sequence[Node] = ()
    norm: Norm | None = None
    # The kernel's name for the function that it applies to the first layer's sums.
    activation: str = ""
    # Whether the result is the activated first layer times the second.
    is_gated: bool = False
    residual: Node | None = None

    @property
    def calls(self) -> list[Node]:
        """Lists the calls that the launch takes the place of."""
        dequantizations = [layer.weight for layer in self.layers if is_quantized_weight(layer.weight)]
        return [*dequantizations, *self.absorbed, *self.results]


def bias_of(layer: Layer) -> Node | None:
    # `addmm` calls its bias `self`.
    return arguments(layer.call).get("self" if layer.input_name == "mat1" else "bias")


def stored_parts(layer: Layer) -> tuple[Node, Node | None, Node | None]:
    """Returns a layer's weight as it is stored: its values, and any scales and zero points."""
    if not is_quantized_weight(layer.weight):
        return layer.weight, None, None
    values, scales, zeros, *_ = arguments(layer.weight).values()
    return values, scales, zeros


def projections_of(computation: Computation) -> list[Projection]:
    return list(_Finder(computation).projections())


class _Finder:
    def __init__(self, computation: Computation) -> None:
        self._computation = computation
        self._calls = set(computation.calls)
        self._outputs = {*computation.results, *computation.updates.values()}
        # The sums that a projection already computes. Both operands of one may come from a layer.
        self._taken: set[Node] = set()

    def projections(self) -> Iterator[Projection]:
        alike: dict[object, list[Layer]] = defaultdict(list)
        for layer in filter(None, map(layer_of, self._computation.calls)):
            if self._suits_kernel(layer):
                alike[self._joining_key(layer)].append(layer)
        for layers in alike.values():
            norm = norm_before(layers[0].input, self._computation)
            for projection in self._launches(layers):
                yield replace(projection, norm=norm)

    def _launches(self, layers: list[Layer]) -> Iterator[Projection]:
        """Shares out layers that have one input and one format."""
        remaining = list(layers)
        for layer in layers:
            if layer in remaining and (gated := self._gated(layer, remaining)):
                remaining = [other for other in remaining if other not in gated.layers]
                yield gated
        if len(remaining) == 1:
            yield self._with_epilogue(remaining[0])
            return
        for start in range(0, len(remaining), MOST_WEIGHTS):
            joined = remaining[start : start + MOST_WEIGHTS]
            yield Projection(joined, results=[layer.call for layer in joined])

    def _gated(self, gate: Layer, others: Sequence[Layer]) -> Projection | None:
        """Matches `activation(gate(x)) * up(x)`."""
        activated = self._only_user(gate.call)
        if not activated or not _activation(activated):
            return None
        product = self._only_user(activated)
        if not product or aten_op(product) is not aten.mul.Tensor:
            return None
        for up in others:
            if self._only_user(up.call) is product and self._is_like(up.call, gate.call):
                absorbed = [gate.call, up.call, activated]
                return Projection(
                    [gate, up], [product], absorbed, activation=_activation(activated), is_gated=True
                )
        return None

    def _with_epilogue(self, layer: Layer) -> Projection:
        user = self._only_user(layer.call)
        if user and _activation(user):
            return Projection([layer], [user], [layer.call], activation=_activation(user))
        if user and user not in self._taken and (residual := self._residual(user, layer.call)):
            self._taken.add(user)
            return Projection([layer], [user], [layer.call], residual=residual)
        return Projection([layer], [layer.call])

    def _residual(self, total: Node, term: Node) -> Node | None:
        """Returns what `total` adds to `term`, if that is a tensor like it."""
        if aten_op(total) is not aten.add.Tensor or arguments(total)["alpha"] != 1:
            return None
        others = [operand for operand in total.all_input_nodes if operand is not term]
        return others[0] if others and self._is_like(others[0], term) else None

    def _is_like(self, first: Node, second: Node) -> bool:
        shapes = [str(list(self._computation.shape_of(node))) for node in (first, second)]
        return dtype_of(first) == dtype_of(second) and shapes[0] == shapes[1]

    def _only_user(self, node: Node) -> Node | None:
        if node in self._outputs or len(node.users) != 1:
            return None
        (user,) = node.users
        return user if user in self._calls else None

    def _suits_kernel(self, layer: Layer) -> bool:
        if layer.kind is not LayerKind.LINEAR:
            return False
        shape = self._computation.shape_of(layer.input)
        return has_one_row(shape) and _is_plain(layer) and self._has_stored_weight(layer)

    def _has_stored_weight(self, layer: Layer) -> bool:
        """Says whether the kernel can read the layer's weight just as it is stored."""
        if not is_quantized_weight(layer.weight):
            return layer.weight in self._computation.weights
        return arguments(layer.weight)["is_transposed"] == layer.is_transposed

    def _joining_key(self, layer: Layer) -> object:
        """Returns what layers must share to be launched together, where the first of them stands."""
        values, scales, _ = stored_parts(layer)
        operands = filter(None, [*stored_parts(layer), bias_of(layer)])
        if not all(operand in self._computation.weights for operand in operands):
            return layer.call
        stored_width = values.meta["val"].shape[1]
        groups = scales and scales.meta["val"].shape[1]
        encoding = (is_quantized_weight(layer.weight), dtype_of(values), groups)
        return layer.input, layer.is_transposed, stored_width, encoding


def _is_plain(layer: Layer) -> bool:
    """Says whether a layer is unscaled, and has no bias or one with an element for each output."""
    args = arguments(layer.call)
    if args.get("alpha", 1) != 1 or args.get("beta", 1) != 1:
        return False
    bias = bias_of(layer)
    # Comparing the sizes as text adds no guard.
    outputs = str(layer.call.meta["val"].shape[-1])
    return bias is None or [str(size) for size in bias.meta["val"].shape] == [outputs]


def _activation(node: Node) -> str:
    """Returns the kernel's name for a call's function, or an empty string if the kernel lacks it."""
    op = aten_op(node)
    if op is aten.gelu.default:
        return "gelu_tanh" if arguments(node)["approximate"] == "tanh" else "gelu"
    return {aten.relu.default: "relu", aten.silu.default: "silu"}.get(op, "")
