"""What rules need to know about linear layers, convolutions and attention, and about their weights."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Weight
from ptekit.backends.vulkan.kernels import window
from ptekit.backends.vulkan.kernels.matmul import LINEAR
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION

LAYERS = (LINEAR, CONVOLUTION, CLAMPED_CONVOLUTION)
MATMULS = ("aten.mm.default", "aten.bmm.default")
CLAMP = "aten.clamp.default"
# This permutation swaps the positions and the heads of a (batch, positions, heads, head size) tensor.
HEADS_FIRST = [0, 2, 1, 3]


def is_dense(call: Call) -> bool:
    """Says whether the call is a layer whose weight has a row per output and a column per input."""
    return call.name in LAYERS and call.args.get("groups", 1) == 1 and not call.args.get("transposed")


def is_depthwise_convolution(call: Call) -> bool:
    if call.name not in (CONVOLUTION, CLAMPED_CONVOLUTION) or call.args["transposed"]:
        return False
    return window.is_depthwise(call.args["weight"], call.args["groups"])


def channel_axis(layer: Call) -> int:
    """Returns the axis of the channels, which is the same in a layer's input and in its result."""
    return layer.args["x"].rank - 1 if layer.name == LINEAR else 1


def args_without_clamp(layer: Call) -> dict[str, Any]:
    """Returns a layer's arguments without the bounds of a fused clamp."""
    return {name: arg for name, arg in layer.args.items() if name not in ("low", "high")}


def select_from_weight(weight: Weight, axis: int, indices: Sequence[int]) -> Weight:
    """Returns the weight's entries at these indices along an axis."""

    def select(values: torch.Tensor) -> torch.Tensor:
        return values.index_select(axis, torch.tensor(indices, device=values.device))

    selected = Weight.derive(select, weight)
    return replace(selected, part=f"{selected.part}[{axis}:{indices[0]}]")


def select_outputs(layer: Call, indices: Sequence[int]) -> dict[str, Weight | None]:
    """Returns the weight and the bias with which a layer computes only these output channels."""
    bias = layer.args["bias"]
    return {
        "weight": select_from_weight(layer.args["weight"], 0, indices),
        "bias": select_from_weight(bias, 0, indices) if bias else None,
    }


def concatenate_weights(parts: Sequence[Weight], axis: int = 0) -> Weight:
    return Weight.derive(lambda *values: torch.cat(values, axis), *parts)


def concatenate_outputs(layers: Sequence[Call]) -> dict[str, Weight | None]:
    """Returns the weight and the bias of one layer that computes the outputs of all these siblings."""
    weight = concatenate_weights([layer.args["weight"] for layer in layers])
    if not any(layer.args["bias"] for layer in layers):
        return {"weight": weight, "bias": None}
    biases = [layer.args["bias"] or _zero_bias(layer) for layer in layers]
    return {"weight": weight, "bias": concatenate_weights(biases)}


def are_siblings(layers: Sequence[Call]) -> bool:
    """Says whether the layers are dense, read the same tensor, and differ only in their outputs."""

    def signature(layer: Call) -> tuple[object, ...]:
        weight = layer.args["weight"]
        other_args = [arg for name, arg in layer.args.items() if name not in ("weight", "bias")]
        return layer.name, weight.dtype, weight.shape[1:], other_args

    return all(is_dense(layer) and signature(layer) == signature(layers[0]) for layer in layers)


def _zero_bias(layer: Call) -> Weight:
    weight = layer.args["weight"]
    dtype = torch.float32 if layer.name == LINEAR else weight.dtype
    return Weight.of(torch.zeros(weight.shape[0], dtype=dtype))
