"""Seeded random networks with int8 activations, written as PT2E writes them.

Every scale is a power of two, so floats hold every sum exactly and the results must match bit for bit.
"""

import math
import random

import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F

from ptekit.tests.support.models import randn

decomposed = torch.ops.quantized_decomposed
_CHANNELS = (1, 3, 4, 6, 8, 8, 12, 13, 16, 36)
_CLAMPS = (None, None, F.relu, F.relu6, F.hardtanh)


def rounded(x, scale, zero, low=-128, high=127, dtype=torch.int8):
    grid = (scale, zero, low, high, dtype)
    return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid)


class RandomNetwork(torch.nn.Module):
    """A chain of random steps, each of which is followed by a rounding that suits its example result."""

    def __init__(self, seed, shape, kinds):
        super().__init__()
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.example = randn(*shape, seed=seed)
        x = self.example
        self.steps = [self._rounding_after(lambda x: x, x)]
        for kind in kinds:
            x = self.steps[-1](x)
            self.steps.append(self._rounding_after(getattr(self, kind)(x), x))

    def forward(self, x):
        for step in self.steps:
            x = step(x)
        return x

    def convolution(self, x, kind="dense", same_size=False, outputs=None):
        pick = self.random.choice
        rank = x.dim() - 2
        channels = x.shape[1]
        groups = {"depthwise": channels, "grouped": pick([g for g in (1, 2, 3, 4) if channels % g == 0])}.get(
            kind, 1
        )
        outputs = outputs or groups * (pick((1, 1, 1, 2)) if kind == "depthwise" else pick(_CHANNELS))
        window, stride, dilation = (
            [pick(values) for _ in range(rank)] for values in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 2))
        )
        if kind == "pointwise" or same_size:
            window = [1 if kind == "pointwise" else pick((1, 3))] * rank
            stride = [1] * rank
        reaches = [gap * (taps - 1) for gap, taps in zip(dilation, window, strict=True)]
        # The result keeps at least two rows and columns.
        padding = [
            reach // 2 if same_size else max(self.random.randint(0, reach), (reach + step - size) // 2 + 1)
            for reach, step, size in zip(reaches, stride, x.shape[2:], strict=True)
        ]
        weight, bias = self._parameters_for(outputs, channels // groups, *window)
        function = F.conv1d if rank == 1 else F.conv2d
        return lambda x: function(x, weight(), bias(), stride, padding, dilation, groups)

    def depthwise(self, x):
        return self.convolution(x, "depthwise")

    def grouped(self, x):
        return self.convolution(x, "grouped")

    def pointwise(self, x):
        return self.convolution(x, "pointwise")

    def transposed(self, x):
        pick = self.random.choice
        rank = x.dim() - 2
        window, stride, dilation = (
            [pick(values) for _ in range(rank)] for values in ((1, 2, 3, 4), (1, 2, 3), (1, 1, 2))
        )
        padding = [self.random.randrange((taps + 1) // 2) for taps in window]
        extra = [self.random.randrange(step) for step in stride]
        weight, bias = self._parameters_for(x.shape[1], pick(_CHANNELS), *window, axis=1)
        function = F.conv_transpose1d if rank == 1 else F.conv_transpose2d
        return lambda x: function(x, weight(), bias(), stride, padding, extra, 1, dilation)

    def linear(self, x, outputs=None):
        weight, bias = self._parameters_for(outputs or self.random.choice(_CHANNELS[2:]), x.shape[-1])
        return lambda x: F.linear(x, weight(), bias())

    def residual(self, x):
        branch = self._rounding_after(self.convolution(x, same_size=True, outputs=x.shape[1]), x)
        return lambda x: x + branch(x)

    def linear_residual(self, x):
        branch = self._rounding_after(self.linear(x, outputs=x.shape[-1]), x)
        return lambda x: branch(x) + x

    def join(self, x):
        count = self.random.randint(1, 2)
        branches = [self._rounding_after(self.convolution(x, same_size=True), x) for _ in range(count)]
        return lambda x: torch.cat([x, *(branch(x) for branch in branches)], 1)

    def relu(self, _):
        return F.relu

    def in_floats(self, _):
        return torch.abs

    def _parameters_for(self, *shape, axis=0):
        """Returns functions that give a layer's dequantized weight, and its bias or None."""
        outputs = shape[axis]
        name = f"layer_{len(self._buffers)}"

        def integers(low, high, *shape):
            return torch.randint(low, high, shape, generator=self.generator)

        values = integers(-127, 128, *shape)
        values.view(-1)[0] = 127
        self.register_buffer(f"{name}_values", values.to(torch.int8))
        self.register_buffer(f"{name}_scales", 2.0 ** integers(-9, -7, outputs))
        if self.random.random() < 0.7:
            self.register_buffer(f"{name}_bias", integers(-8, 9, outputs) / 8)

        def weight():
            parts = (getattr(self, f"{name}_{part}") for part in ("values", "scales"))
            return decomposed.dequantize_per_channel(*parts, None, axis, -128, 127, torch.int8)

        return weight, lambda: getattr(self, f"{name}_bias", None)

    def _rounding_after(self, step, x):
        """Returns the step with a random clamp and then a rounding, which may cut off its extremes."""
        clamp = self.random.choice(_CLAMPS) or (lambda x: x)
        result = clamp(step(x))
        low = min(float(result.min()), 0)
        span = max(float(result.max()) - low, 1)
        scale = 2.0 ** round(math.log2(span / 255))
        zero = min(-128 - round(low / scale) + self.random.choice((0, 0, 40)), 127)
        if self.random.random() < 0.1:
            return lambda x: rounded(clamp(step(x)), scale, zero + 128, 0, 255, torch.uint8)
        return lambda x: rounded(clamp(step(x)), scale, zero)


_IMAGE_STEPS = (
    *("convolution", "convolution", "depthwise", "grouped", "pointwise", "transposed"),
    *("residual", "join", "relu", "in_floats"),
)
_ROW_STEPS = ("linear", "linear", "linear_residual", "relu", "in_floats")


def random_network(seed):
    """Returns a network of one image, one signal or some rows. A few have a batch of two."""
    choose = random.Random(seed)
    sizes = [choose.randint(3, 11) for _ in range(2)]
    if seed % 4 == 3:
        leading = choose.choice(([], [1], sizes[:1], [1, 1], [1, sizes[0]], sizes, [2, *sizes]))
        return RandomNetwork(seed, (*leading, choose.choice((4, 8, 20, 7))), choose.choices(_ROW_STEPS, k=3))
    batch = 2 if seed % 16 == 2 else 1
    shape = (batch, choose.choice(_CHANNELS), *sizes[: 1 if seed % 8 == 1 else 2])
    return RandomNetwork(seed, shape, choose.choices(_IMAGE_STEPS, k=3))
