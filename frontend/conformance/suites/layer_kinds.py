"""The kinds of step in a random chain of layers. Each function draws one step for an input like `x`."""

from collections.abc import Callable
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ptekit.frontend.conformance.seeding import randn

_MOST_MULTIPLICATIONS = 10**7


class _Apply(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class _WithConstant(nn.Module):
    def __init__(self, combine: Callable[[Tensor, Tensor], Tensor], shape: list[int]) -> None:
        super().__init__()
        self.combine = combine
        self.other = nn.Buffer(torch.empty(shape))

    def forward(self, x: Tensor) -> Tensor:
        return self.combine(x, self.other)


def _one_of(rng: Random, *functions: Callable[[Tensor], Tensor]) -> nn.Module:
    return _Apply(rng.choice(functions))


def convolution(rng: Random, x: Tensor) -> nn.Module:
    channels = x.shape[-3]
    groups = rng.choice([1, 1, channels, *(n for n in (2, 3, 4) if channels % n == 0)])
    outputs = groups * rng.choice([1, 1, 2, 4, 5, 130 if groups == 1 else 1])
    size = rng.choice([1, 2, 3, 3, 5, 7, (1, 3), (4, 2)])
    stride = rng.choice([1, 1, 2, (1, 3)])
    dilation = rng.choice([1, 1, 2])
    kind: Any = rng.choice([nn.Conv2d, nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
    padding = rng.choice([0, 1, 3, (2, 0)])
    has_bias = rng.random() < 0.7
    conv = kind(channels, outputs, size, stride, padding, groups=groups, dilation=dilation, bias=has_bias)
    norm = [nn.BatchNorm2d(outputs)] if x.dim() == 4 and rng.random() < 0.3 else []
    return nn.Sequential(conv, *norm, rng.choice([nn.Identity(), nn.ReLU(), nn.Hardtanh(-0.5, 2)]))


def pool(rng: Random, x: Tensor) -> nn.Module:
    size: Any = rng.choice([2, 3, (3, 2)])
    stride = rng.choice([1, 2, None])
    ceil_mode = rng.random() < 0.3
    padding = rng.randrange(2)
    pools = [
        nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode),
        nn.AvgPool2d(size, stride, padding, ceil_mode, count_include_pad=rng.random() < 0.5),
        nn.AdaptiveAvgPool2d(rng.choice([1, size])),
        nn.Upsample(scale_factor=rng.choice([0.7, 2]), mode=rng.choice(["nearest", "bilinear"])),
    ]
    return rng.choice(pools)


def linear_or_norm(rng: Random, x: Tensor) -> nn.Module:
    width = x.shape[-1]
    linear = nn.Linear(width, rng.randint(1, 9), bias=rng.random() < 0.7)
    return rng.choice([linear, linear, nn.LayerNorm(width, eps=0.1), nn.RMSNorm(width, eps=0.1)])


def pointwise(rng: Random, x: Tensor) -> nn.Module:
    return _one_of(
        rng,
        *(F.relu, F.silu, F.gelu, F.hardswish, F.hardsigmoid, torch.tanh, torch.sigmoid, torch.neg),
        lambda x: (x * x + 0.5).rsqrt(),
        lambda x: (x.sigmoid() + 1).log(),
        lambda x: (x * x).rsqrt().clamp(max=2) - 1,
        lambda x: 1 - x / 3,
        F.elu,
        lambda x: torch.where((x > 0.25) & ~(x > 9), x, x.clamp(0.25, 9)),
    )


def broadcast(rng: Random, x: Tensor) -> nn.Module:
    shape = [rng.choice([1, size]) for size in x.shape[rng.randint(0, x.dim()) :]]
    combinations: list[Callable[[Tensor, Tensor], Tensor]] = [
        torch.add,
        torch.mul,
        torch.maximum,
        lambda x, constant: constant - x,
        lambda x, constant: x / (constant.abs() + 1),
    ]
    return _WithConstant(rng.choice(combinations), shape)


def reduction(rng: Random, x: Tensor) -> nn.Module:
    axes = rng.sample(range(x.dim()), rng.randint(1, x.dim()))
    keepdim = rng.random() < 0.5
    reduce: Any = rng.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    return _one_of(
        rng,
        lambda x: reduce(x, axes, keepdim),
        lambda x: x + reduce(x * 2.0**20, axes, True) / 2**20,
        lambda x: x.softmax(axes[0]),
        lambda x: x.log_softmax(axes[0]) - 1,
    )


def movement(rng: Random, x: Tensor) -> nn.Module:
    order = rng.sample(range(x.dim()), x.dim())
    axis = rng.randrange(x.dim())
    cut = slice(rng.choice([None, 1, -2]), rng.choice([None, -1, 3, 50]), rng.choice([1, 1, 2]))
    margins = [rng.randint(0, 3) for _ in range(2 * rng.randint(1, x.dim()))]
    copies = rng.randint(1, 4)
    return _one_of(
        rng,
        lambda x: x.permute(order),
        lambda x: x.flatten(axis),
        lambda x: x.unsqueeze(axis),
        lambda x: x.reshape(x.shape[::-1]),
        lambda x: x[(slice(None),) * axis + (cut,)],
        lambda x: x.select(axis, -1),
        lambda x: torch.cat([x * 2, *[x] * copies], axis),
        lambda x: F.pad(x, margins, value=-1),
        lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:]),
        _times_own_transpose,
        lambda x: x.flip(axis),
        lambda x: x.index_select(axis, torch.tensor([1, 0, 1])),
    )


def _times_own_transpose(x: Tensor) -> Tensor:
    if x.numel() * x.size(-2) < _MOST_MULTIPLICATIONS:
        return x @ x.mT.tanh()
    return x.mT @ x.tanh() / x.size(-2)


def attention(rng: Random, x: Tensor) -> nn.Module:
    mask = rng.choice([None, None, randn(x.shape[-2], 1) > -0.5, randn(*x.shape[:-1], x.shape[-2]) > 0])
    is_causal = mask is None and rng.random() < 0.5
    # ExecuTorch cannot compute the default scale from a dynamic size on the CPU.
    scale = rng.uniform(0.1, 1)
    return _Apply(
        lambda x: F.scaled_dot_product_attention(
            x.tanh(), x.cos(), x, attn_mask=mask, is_causal=is_causal, scale=scale
        )
    )


def mixed_dtypes(rng: Random, x: Tensor) -> nn.Module:
    """Draws a first step, since only there can no rounding error tip a value over a threshold."""
    axis = rng.randrange(x.dim())
    integer = rng.choice([torch.int32, torch.int64])
    table = randn(16, rng.randint(1, 9))
    return _one_of(
        rng,
        lambda x: x + ((x * 4).to(integer) * 3 - 1).transpose(axis, 0).transpose(0, axis),
        lambda x: x * (x > 0).any(axis, keepdim=True) - (x.floor() == 1).to(integer),
        lambda x: x.masked_fill((x <= x.select(axis, 0).unsqueeze(axis)) | (x > 1), 2),
        lambda x: torch.cat([x > 0, x < 1], axis).float() - 0.25,
        lambda x: x - x.gather(axis, x.argmax(axis, keepdim=True)) / 2,
        lambda x: x + torch.where(x > 0, (x > 1).cumsum(axis), -(x * 3).to(integer).abs()),
        lambda x: F.embedding(x.argmin(axis), table),
        lambda x: x + torch.arange(x.shape[-1], dtype=integer) + (x * 2).trunc(),
    )


def uncommon(rng: Random, x: Tensor) -> nn.Module:
    """Draws an operator that backends often lack, so that the chain is cut into partitions."""
    return _one_of(rng, lambda x: x.cumsum(-1), lambda x: x.atan() + x)


# A kind is listed several times to make it more likely.
KINDS: list[Callable[[Random, Tensor], nn.Module]] = [
    *[convolution] * 3,
    *[movement] * 4,
    *[pointwise, broadcast, reduction] * 2,
    *[pool, linear_or_norm, linear_or_norm, attention, uncommon],
]
