"""What rewrites need to know of linear layers and convolutions."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from ptekit.backends.vulkan.ir import Call, Weight
from ptekit.backends.vulkan.kernels.matrix import LINEAR
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION, is_depthwise

LAYERS = (LINEAR, CONVOLUTION, CLAMPED_CONVOLUTION)


def is_dense(call: Call) -> bool:
    """Whether it is a layer whose weight has a row for each output, and a column for each input."""
    return call.name in LAYERS and call.args.get("groups", 1) == 1 and not call.args.get("transposed")


def is_by_channel(call: Call) -> bool:
    """Whether it is a depthwise convolution."""
    is_convolution = call.name in LAYERS and call.name != LINEAR and not call.args["transposed"]
    return is_convolution and is_depthwise(call.args["weight"], call.args["groups"])


def channel_axis(layer: Call) -> int:
    """Of its input and its result alike."""
    return layer.args["x"].rank - 1 if layer.name == LINEAR else 1


def picked(weight: Weight, axis: int, indices: Sequence[int]) -> Weight:
    part = Weight.derive(
        lambda values: values.index_select(axis, torch.tensor(indices, device=values.device)), weight
    )
    return replace(part, part=f"{part.part}[{axis}:{indices[0]}]")


def stacked(layers: Sequence[Call]) -> dict[str, Any]:
    """The weight and bias of one layer that has the outputs of all these."""
    weights = [layer.args["weight"] for layer in layers]
    biases = [
        layer.args["bias"] or Weight.of(torch.zeros(weight.shape[0], dtype=_bias_dtype(layer)))
        for layer, weight in zip(layers, weights, strict=True)
    ]
    has_bias = any(layer.args["bias"] for layer in layers)
    return {"weight": _joined(weights), "bias": _joined(biases) if has_bias else None}


def are_alike(layers: Sequence[Call]) -> bool:
    """Whether they are dense, read one tensor, and differ only in their outputs."""

    def outline(layer: Call) -> tuple[object, ...]:
        weight = layer.args["weight"]
        rest = [arg for name, arg in layer.args.items() if name not in ("weight", "bias")]
        return layer.name, weight.dtype, weight.shape[1:], rest

    return all(is_dense(layer) and outline(layer) == outline(layers[0]) for layer in layers)


def _bias_dtype(layer: Call) -> torch.dtype:
    return torch.float32 if layer.name == LINEAR else layer.args["weight"].dtype


def _joined(parts: Sequence[Weight]) -> Weight:
    return Weight.derive(lambda *values: torch.cat(values), *parts)
