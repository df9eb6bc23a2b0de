"""The calls whose weights are worth making small."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from torch._ops import OpOverload
from torch.export.graph_signature import InputSpec
from torch.fx import Node

from ptekit.exir_ext.encodings.operators import dequantize
from ptekit.exir_ext.graph.operators import arguments, aten, aten_op
from ptekit.exir_ext.graph.programs import tensors_of
from ptekit.exir_ext.graph.provenance import module_path


class LayerKind(Enum):
    LINEAR = "linear"
    CONVOLUTION = "convolution"
    TRANSPOSED_CONVOLUTION = "transposed convolution"
    TABLE = "embedding"


FORWARD_CONVOLUTIONS = (
    *(aten.convolution.default, aten.conv1d.default, aten.conv2d.default, aten.conv3d.default),
    *(aten.conv1d.padding, aten.conv2d.padding, aten.conv3d.padding),
)
TRANSPOSED_CONVOLUTIONS = (
    aten.conv_transpose1d.default,
    aten.conv_transpose2d.input,
    aten.conv_transpose3d.input,
)
# Each with the names of its input and of its weight.
_LAYERS: dict[Any, tuple[LayerKind, str, str]] = {
    aten.linear.default: (LayerKind.LINEAR, "input", "weight"),
    aten.mm.default: (LayerKind.LINEAR, "self", "mat2"),
    aten.addmm.default: (LayerKind.LINEAR, "mat1", "mat2"),
    aten.matmul.default: (LayerKind.LINEAR, "self", "other"),
    aten.embedding.default: (LayerKind.TABLE, "indices", "weight"),
    **dict.fromkeys(FORWARD_CONVOLUTIONS, (LayerKind.CONVOLUTION, "input", "weight")),
    **dict.fromkeys(TRANSPOSED_CONVOLUTIONS, (LayerKind.TRANSPOSED_CONVOLUTION, "input", "weight")),
}


@dataclass(frozen=True)
class Layer:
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
        """Whether its weight has the outputs second."""
        return self.kind is LayerKind.TRANSPOSED_CONVOLUTION or self.weight_name != "weight"

    @property
    def is_convolution(self) -> bool:
        return self.kind in (LayerKind.CONVOLUTION, LayerKind.TRANSPOSED_CONVOLUTION)

    @property
    def groups(self) -> int:
        return arguments(self.call).get("groups", 1)


def layer_of(node: Node) -> Layer | None:
    """Its weight need not be a constant."""
    if aten_op(node) not in _LAYERS:
        return None
    kind, *names = _LAYERS[aten_op(node)]
    layer = Layer(
        node, LayerKind.TRANSPOSED_CONVOLUTION if arguments(node).get("transposed") else kind, *names
    )
    (weight,) = tensors_of(layer.weight)
    is_sized = all(isinstance(size, int) and size > 0 for size in weight.shape)
    has_rank = weight.dim() == 2 or kind not in (LayerKind.LINEAR, LayerKind.TABLE)
    return (
        layer
        if is_sized and has_rank and weight.is_floating_point() and layer.input is not layer.weight
        else None
    )


def weight_name(node: Node, specs: Mapping[Node, InputSpec]) -> str:
    """The model's name for a constant. One that ptekit has made is named after the call that reads it."""
    target = str(specs[node].target) if node in specs else ""
    if target and not re.fullmatch(r"c_\w+", target):
        return target
    reader = next(iter(node.users), None)
    if reader is None or not isinstance(aten_op(reader), OpOverload):
        return node.name
    if aten_op(reader) is dequantize:
        return weight_name(reader, specs)
    role = next((name for name, arg in arguments(reader).items() if arg is node), "")
    role = "weight" if layer_reading(node, reader) else role if role in ("weight", "bias") else "constant"
    return f"{module_path(reader) or reader.name}.{role}"


def layer_reading(weight: Node, reader: Node) -> Layer | None:
    layer = layer_of(reader)
    return layer if layer and layer.weight is weight else None
