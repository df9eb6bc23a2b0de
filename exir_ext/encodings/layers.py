"""Recognizes the calls whose weights are worth quantizing: matmuls, convolutions and embeddings."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch._ops import OpOverload
from torch.export.graph_signature import InputSpec
from torch.fx import Node

from ptekit.exir_ext.decoder_operators import expert_linear
from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.provenance import module_path
from ptekit.exir_ext.graph.roles import Role, has_role


class LayerKind(Enum):
    LINEAR = "linear"
    CONVOLUTION = "convolution"
    TRANSPOSED_CONVOLUTION = "transposed convolution"
    EMBEDDING = "embedding"
    EXPERTS = "layer of experts"


FORWARD_CONVOLUTIONS = (
    *(aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
)
TRANSPOSED_CONVOLUTIONS = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
# For each operator, its kind and the names of its input and weight arguments.
_LAYERS: dict[Any, tuple[LayerKind, str, str]] = {
    aten.linear.default: (LayerKind.LINEAR, "input", "weight"),
    aten.mm.default: (LayerKind.LINEAR, "self", "mat2"),
    aten.addmm.default: (LayerKind.LINEAR, "mat1", "mat2"),
    aten.matmul.default: (LayerKind.LINEAR, "self", "other"),
    aten.embedding.default: (LayerKind.EMBEDDING, "indices", "weight"),
    expert_linear: (LayerKind.EXPERTS, "x", "weight"),
    **dict.fromkeys(FORWARD_CONVOLUTIONS, (LayerKind.CONVOLUTION, "input", "weight")),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, (LayerKind.TRANSPOSED_CONVOLUTION, "input", "weight")),
}


@dataclass(frozen=True)
class Layer:
    """A call that applies a weight to an input."""

    call: Node
    kind: LayerKind
    input_name: str
    weight_name: str

    @property
    def input(self) -> Node:
        return arguments(self.call)[self.input_name]

    @property
    def weight(self) -> Node:
        return arguments(self.call)[self.weight_name]

    @property
    def is_transposed(self) -> bool:
        """Says whether the weight has its output channels on the second axis."""
        return self.kind is LayerKind.TRANSPOSED_CONVOLUTION or self.weight_name != "weight"

    @property
    def is_convolution(self) -> bool:
        return self.kind in (LayerKind.CONVOLUTION, LayerKind.TRANSPOSED_CONVOLUTION)

    @property
    def groups(self) -> int:
        return arguments(self.call).get("groups", 1)


def layer_of(node: Node) -> Layer | None:
    """Returns a call as a layer, if it has a float weight of a static shape. That need not be a constant.

    The matmuls of a Fourier transform are no layers, since rounding their basis would add noise to every bin.
    """
    if aten_op(node) not in _LAYERS or has_role(node, Role.FOURIER_TRANSFORM):
        return None
    kind, input_argument, weight_argument = _LAYERS[aten_op(node)]
    if arguments(node).get("transposed"):
        kind = LayerKind.TRANSPOSED_CONVOLUTION
    layer = Layer(node, kind, input_argument, weight_argument)
    (weight,) = tensors_of(layer.weight)
    if not all(isinstance(size, int) and size > 0 for size in weight.shape):
        return None
    if kind in (LayerKind.LINEAR, LayerKind.EMBEDDING) and weight.dim() != 2:
        return None
    if not weight.is_floating_point() or layer.input is layer.weight:
        return None
    return layer


def routers_of(layers: Iterable[Layer]) -> set[Node]:
    """Returns the calls of the linear layers by whose scores any of these layers chooses its experts."""
    mixtures = [arguments(layer.call) for layer in layers if layer.kind is LayerKind.EXPERTS]
    # A router may also score experts that have no weights. Any much wider layer is something else.
    most_scores = 2 * max((mixture["count"] for mixture in mixtures), default=0)
    pending = [mixture["chosen"] for mixture in mixtures]
    seen = set(pending)
    routers = set()
    while pending:
        node = pending.pop()
        layer = layer_of(node)
        if layer is None:
            pending += [operand for operand in node.all_input_nodes if operand not in seen]
            seen.update(node.all_input_nodes)
        elif layer.kind is LayerKind.LINEAR and node.meta["val"].shape[-1] <= most_scores:
            routers.add(node)
    return routers


def weight_name(node: Node, specs: Mapping[Node, InputSpec]) -> str:
    """Returns the model's name for a constant. One that ptekit created is named after its first user."""
    target = str(specs[node].target) if node in specs else ""
    if target and not re.fullmatch(r"c_\w+", target):
        return target
    user = next(iter(node.users), None)
    if user is None or not isinstance(aten_op(user), OpOverload):
        return node.name
    if aten_op(user) is dequantize:
        return weight_name(user, specs)
    role = next((name for name, arg in arguments(user).items() if arg is node), "")
    if layer_using(node, user):
        role = "weight"
    elif role not in ("weight", "bias"):
        role = "constant"
    return f"{module_path(user) or user.name}.{role}"


def layer_using(weight: Node, user: Node) -> Layer | None:
    """Returns `user` as a layer, if `weight` is its weight."""
    layer = layer_of(user)
    return layer if layer and layer.weight is weight else None
