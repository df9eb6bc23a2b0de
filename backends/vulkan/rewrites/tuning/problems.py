"""Describes a call as a tuning problem: its key in a table, and a model that makes only that call."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from ptekit.backends.vulkan.ir import Call, Operand, Tensor, Weight
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.backends.vulkan.kernels.matmul import ATTENTION
from ptekit.backends.vulkan.kernels.window import CLAMPED_CONVOLUTION, CONVOLUTION
from ptekit.backends.vulkan.target import Target
from ptekit.exir_ext.graph.text import type_text
from ptekit.exir_ext.tuning import BY_RULE, Problem

# A key leaves out these arguments, because they do not affect a call's time.
_UNTIMED = ("low", "high", "scale")
# A key also leaves out the arguments that have these values.
_DEFAULTS = {"stride": [1, 1], "padding": [0, 0], "dilation": [1, 1], "output_padding": [0, 0], "groups": 1}
_FLOAT32_TOLERANCE = 1e-4
_FLOAT16_TOLERANCE = 2e-2


def problem_key(call: Call, target: Target) -> str:
    """Returns the call's key in a tuning table. Tables store keys, so their format must not change."""
    words = [call.name.split(".")[1]]
    for name, arg in call.args.items():
        if arg and name not in _UNTIMED and arg != _DEFAULTS.get(name):
            text = type_text(arg.dtype, arg.bounds) if isinstance(arg, Operand) else arg
            words.append(f"{name}={text}".replace(" ", ""))
    if target.prefers_float16:
        words.append("force_fp16")
    return " ".join(words)


def problem_of(call: Call, variants: Sequence[str], target: Target) -> Problem:
    has_fp16_weight = any(
        isinstance(arg, Weight) and arg.dtype == torch.float16 for arg in call.args.values()
    )
    # The problem keeps only the weights' shapes, so that the model's weights can be freed.
    args = {
        name: Weight(arg.shape, arg.dtype) if isinstance(arg, Weight) else arg
        for name, arg in call.args.items()
    }
    # With these options every variant uploads its input in the same way, and pays for its own copies.
    packing = "channels" if call.name in (CONVOLUTION, CLAMPED_CONVOLUTION) else "width"
    options = {"storage_type_override": "texture", "memory_layout_override": packing}
    return Problem(
        problem_key(call, target),
        [BY_RULE, *variants],
        KERNELS[call.name].operations(call.args, call.tensor_results),
        partial(_example, call.name, args),
        options,
        quantize="fp16" if has_fp16_weight else None,
        tolerance=_FLOAT16_TOLERANCE if target.prefers_float16 else _FLOAT32_TOLERANCE,
    )


class _OneCall(torch.nn.Module):
    """A model that calls one kernel. The tensor arguments that are not named in `inputs` are its buffers."""

    def __init__(self, kernel: str, args: dict[str, Any], inputs: Sequence[str]) -> None:
        super().__init__()
        self.kernel = kernel
        self.inputs = inputs
        self.settings = {name: arg for name, arg in args.items() if not torch.is_tensor(arg)}
        for name, arg in args.items():
            if torch.is_tensor(arg) and name not in inputs:
                self.register_buffer(name, arg)

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        named_inputs = dict(zip(self.inputs, inputs, strict=True))
        given: dict[str, Any] = self.settings | dict(self.named_buffers()) | named_inputs
        args = {name: given[name] for name in KERNELS[self.kernel].parameters}
        if self.kernel == ATTENTION:
            query, key, value, bias, scale = args.values()
            return F.scaled_dot_product_attention(query, key, value, bias, scale=scale)
        return KERNELS[self.kernel].reference(**args)


def _example(kernel: str, args: dict[str, Any]) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    """Returns a model that makes the call on random data, and the model's inputs."""
    generator = torch.Generator().manual_seed(0)

    def random_values(x: Operand) -> torch.Tensor:
        """Returns numbers that float16 holds exactly, scaled so that the call's results are about 1."""
        deviation = math.prod(x.bounds[1:]) ** -0.5 if isinstance(x, Weight) else 1
        return (torch.randn(x.bounds, generator=generator) * deviation).half().float()

    values = {name: random_values(arg) if isinstance(arg, Operand) else arg for name, arg in args.items()}
    # A mask becomes a constant, because lowering adds calls that guard a computed mask.
    inputs = [name for name, arg in args.items() if isinstance(arg, Tensor) and name != "bias"]
    return _OneCall(kernel, values, inputs).eval(), tuple(values[name] for name in inputs)
