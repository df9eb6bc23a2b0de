"""A call as a problem to tune: its key, and a model that makes just that call."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matrix import ATTENTION
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.graph.text import type_text
from ptekit.exir_ext.tuning import BY_RULE, Problem

# These take no time, whatever they are.
_UNTIMED = ("low", "high", "scale")
_USUAL = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "output_padding": [0, 0], "groups": 1}


def key_of(call: Call, target: Target) -> str:
    def text(name: str, arg: Any) -> str:
        return f"{name}={type_text(arg.dtype, arg.bounds) if isinstance(arg, Operand) else arg}".replace(
            " ", ""
        )

    args = {
        name: arg
        for name, arg in call.args.items()
        if arg and name not in _UNTIMED and arg != _USUAL.get(name)
    }
    words = [call.name.split(".")[1], *(text(*each) for each in args.items())]
    return " ".join(words + ["force_fp16"] * target.prefers_float16)


def problem_of(call: Call, forms: Sequence[str], target: Target) -> Problem:
    has_halves = any(isinstance(arg, Weight) and arg.dtype == torch.float16 for arg in call.args.values())
    packing = "channels" if call.name in (CONVOLUTION, CLAMPED_CONVOLUTION) else "width"
    # Shapes alone, so that the model's weights can go.
    args = {
        name: Weight(arg.shape, arg.dtype) if isinstance(arg, Weight) else arg
        for name, arg in call.args.items()
    }
    return Problem(
        key_of(call, target),
        [BY_RULE, *forms],
        KERNELS[call.name].operations(call.args, call.tensor_results),
        partial(_example, call.name, args),
        # Every form then uploads its input alike, and pays for its own copies.
        {"storage_type_override": "texture", "memory_layout_override": packing},
        quantize="fp16" if has_halves else None,
        tolerance=2e-2 if target.prefers_float16 else 1e-4,
    )


class _OneCall(torch.nn.Module):
    def __init__(self, name: str, args: dict[str, Any], inputs: Sequence[str]) -> None:
        super().__init__()
        self.kernel, self.inputs = name, inputs
        self.settings = {parameter: arg for parameter, arg in args.items() if not torch.is_tensor(arg)}
        for parameter, arg in args.items():
            if torch.is_tensor(arg) and parameter not in inputs:
                self.register_buffer(parameter, arg)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        given: dict[str, Any] = (
            self.settings | dict(self.named_buffers()) | dict(zip(self.inputs, inputs, strict=True))
        )
        args = {name: given[name] for name in KERNELS[self.kernel].parameters}
        if self.kernel == ATTENTION:
            query, key, value, bias, scale = args.values()
            return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return KERNELS[self.kernel].reference(**args)


def _example(name: str, args: dict[str, Any]) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    generator = torch.Generator().manual_seed(0)

    def filled(x: Operand) -> torch.Tensor:
        """With numbers that float16 holds, and results of about 1."""
        spread = math.prod(x.bounds[1:]) ** -0.5 if isinstance(x, Weight) else 1
        return (torch.randn(x.bounds, generator=generator) * spread).half().float()

    values = {parameter: filled(arg) if isinstance(arg, Operand) else arg for parameter, arg in args.items()}
    # A mask that is computed would bring its guards along.
    inputs = [parameter for parameter, arg in args.items() if isinstance(arg, Tensor) and parameter != "bias"]
    return _OneCall(name, values, inputs).eval(), tuple(values[parameter] for parameter in inputs)
