"""Seeded random models of lowered operators: odd sizes, broadcasts, mixed dtypes and dynamic axes."""

import random
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn

from ptekit.tests.support.models import Function, randn, seeded


def convolution(rng, x):
    channels = x.shape[-3]
    groups = rng.choice([1, 1, channels, *(n for n in (2, 3, 4) if channels % n == 0)])
    outputs = groups * rng.choice([1, 1, 2, 4, 5, 130 if groups == 1 else 1])
    size = rng.choice([1, 2, 3, 3, 5, 7, (1, 3), (4, 2)])
    stride, dilation = rng.choice([1, 1, 2, (1, 3)]), rng.choice([1, 1, 2])
    kind = rng.choice([nn.Conv2d, nn.Conv2d, nn.Conv2d, nn.ConvTranspose2d])
    padding = rng.choice([0, 1, 3, (2, 0)])
    conv = kind(
        channels, outputs, size, stride, padding, groups=groups, dilation=dilation, bias=rng.random() < 0.7
    )
    norm = [nn.BatchNorm2d(outputs)] if x.dim() == 4 and rng.random() < 0.3 else []
    return nn.Sequential(conv, *norm, rng.choice([nn.Identity(), nn.ReLU(), nn.Hardtanh(-0.5, 2)]))


def pool(rng, x):
    size, stride, ceil_mode = rng.choice([2, 3, (3, 2)]), rng.choice([1, 2, None]), rng.random() < 0.3
    padding = rng.randrange(2)
    return rng.choice(
        [
            nn.MaxPool2d(size, stride, padding, ceil_mode=ceil_mode),
            nn.AvgPool2d(size, stride, padding, ceil_mode, rng.random() < 0.5),
            nn.AdaptiveAvgPool2d(rng.choice([1, size])),
            nn.Upsample(scale_factor=rng.choice([0.7, 2]), mode=rng.choice(["nearest", "bilinear"])),
        ]
    )


def layer(rng, x):
    return rng.choice(
        [nn.Linear(x.shape[-1], rng.randint(1, 9), rng.random() < 0.7)] * 2
        + [nn.LayerNorm(x.shape[-1], eps=0.1), nn.RMSNorm(x.shape[-1], eps=0.1)]
    )


def pointwise(rng, x):
    return Function(
        rng.choice(
            [
                *(F.relu, F.silu, F.gelu, F.hardswish, F.hardsigmoid, torch.tanh, torch.sigmoid, torch.neg),
                lambda x: (x * x + 0.5).rsqrt(),
                lambda x: (x.sigmoid() + 1).log(),
                lambda x: (x * x).rsqrt().clamp(max=2) - 1,
                lambda x: 1 - x / 3,
                F.elu,
                lambda x: torch.where((x > 0.25) & ~(x > 9), x, x.clamp(0.25, 9)),
            ]
        )
    )


def broadcast(rng, x):
    shape = [rng.choice([1, size]) for size in x.shape[rng.randint(0, x.dim()) :]]
    combine = rng.choice(
        [torch.add, torch.mul, torch.maximum, lambda x, c: c - x, lambda x, c: x / (c.abs() + 1)]
    )
    return Function(lambda m, x: combine(x, m.other), other=torch.empty(shape))


def reduction(rng, x):
    axes, keepdim = rng.sample(range(x.dim()), rng.randint(1, x.dim())), rng.random() < 0.5
    reduce = rng.choice([torch.sum, torch.mean, torch.amax, torch.amin])
    return Function(
        rng.choice(
            [
                lambda x: reduce(x, axes, keepdim),
                lambda x: x + reduce(x * 2.0**20, axes, True) / 2**20,
                lambda x: x.softmax(axes[0]),
                lambda x: x.log_softmax(axes[0]) - 1,
            ]
        )
    )


def movement(rng, x):
    order, axis = rng.sample(range(x.dim()), x.dim()), rng.randrange(x.dim())
    cut = slice(rng.choice([None, 1, -2]), rng.choice([None, -1, 3, 50]), rng.choice([1, 1, 2]))
    amounts, copies = [rng.randint(0, 3) for _ in range(2 * rng.randint(1, x.dim()))], rng.randint(1, 4)
    return Function(
        rng.choice(
            [
                lambda x: x.permute(order),
                lambda x: x.flatten(axis),
                lambda x: x.unsqueeze(axis),
                lambda x: x.reshape(x.shape[::-1]),
                lambda x: x[(slice(None),) * axis + (cut,)],
                lambda x: x.select(axis, -1),
                lambda x: torch.cat([x * 2, *[x] * copies], axis),
                lambda x: F.pad(x, amounts, value=-1),
                lambda x: x.unsqueeze(axis).expand(*x.shape[:axis], 3, *x.shape[axis:]),
                lambda x: x @ x.mT.tanh() if x.numel() * x.size(-2) < 10**7 else x.mT @ x.tanh() / x.size(-2),
                lambda x: x.flip(axis),
                lambda x: x.index_select(axis, torch.tensor([1, 0, 1])),
            ]
        )
    )


def attention(rng, x):
    mask = rng.choice([None, None, randn(x.shape[-2], 1) > -0.5, randn(*x.shape[:-1], x.shape[-2]) > 0])
    is_causal = mask is None and rng.random() < 0.5
    # With a scale, since ExecuTorch cannot compute the default one from a dynamic size on the CPU.
    settings = {"attn_mask": mask, "is_causal": is_causal, "scale": rng.uniform(0.1, 1)}
    return Function(lambda x: F.scaled_dot_product_attention(x.tanh(), x.cos(), x, **settings))


def mixed_dtypes(rng, x):
    """Is used only as a first step, where no rounding error can tip a value over a threshold."""
    axis, whole = rng.randrange(x.dim()), rng.choice([torch.int32, torch.int64])
    table = randn(16, rng.randint(1, 9))
    return Function(
        rng.choice(
            [
                lambda x: x + ((x * 4).to(whole) * 3 - 1).transpose(axis, 0).transpose(0, axis),
                lambda x: x * (x > 0).any(axis, keepdim=True) - (x.floor() == 1).to(whole),
                lambda x: x.masked_fill((x <= x.select(axis, 0).unsqueeze(axis)) | (x > 1), 2),
                lambda x: torch.cat([x > 0, x < 1], axis).float() - 0.25,
                lambda x: x - x.gather(axis, x.argmax(axis, keepdim=True)) / 2,
                lambda x: x + torch.where(x > 0, (x > 1).cumsum(axis), -(x * 3).to(whole).abs()),
                lambda x: F.embedding(x.argmin(axis), table),
                lambda x: x + torch.arange(x.shape[-1], dtype=whole) + (x * 2).trunc(),
            ]
        )
    )


def on_cpu(rng, x):
    return Function(rng.choice([lambda x: x.cumsum(-1), lambda x: x.atan() + x]))


_STEPS = (
    [convolution] * 3
    + [movement] * 4
    + [pointwise, broadcast, reduction] * 2
    + [pool, layer, layer, attention, on_cpu]
)

# Even small programs must split for this: textures of 12 and 64, buffers of 64 KiB and 2,048 elements.
TINY = "tiny@12/64/65536/32+ALWAYS_IM2COL+FLAT_READBACK+FLOAT16"
_OVERRIDES = [{"storage_type_override": "buffer"}, {"memory_layout_override": "width"}]


@dataclass
class Case:
    model: nn.Module
    program: torch.export.ExportedProgram
    calls: list
    options: dict


def random_case(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 1, 2, 3]), *(rng.choice([1, 3, 4, 5, 8, 11]) for _ in range(3))][
        rng.choice([0, 0, 0, 1, 2]) :
    ]
    axis = rng.randrange(len(shape))
    if seed % 8 == 3:
        shape = [min(size, 3) for size in shape]
        shape[rng.choice([axis, rng.randrange(len(shape))])] = rng.choice([2049, 2500, 4100, 8400])
    inputs = [randn(*shape, seed=seed)]
    is_dynamic = shape[axis] > 2 and rng.random() < 0.5
    if is_dynamic:
        inputs.append(randn(*shape[:axis], rng.randint(2, shape[axis] - 1), *shape[axis + 1 :]))
    model = _random_model(rng, inputs)
    options = {"exact_gelu": True} | ({"texture_limits": (4, 8, 8)} if rng.random() < 0.15 else {})
    options |= rng.choice([{}] * 6 + _OVERRIDES)
    if seed % 8 == 3:
        options.pop("texture_limits", None)
    elif seed % 8 in (1, 6):
        options |= {"targets": TINY if seed % 8 == 6 else "adreno8"}
    dynamic_shapes = ({axis: torch.export.Dim.AUTO(max=shape[axis])},) if is_dynamic else None
    program = torch.export.export(model, (inputs[0],), dynamic_shapes=dynamic_shapes)
    return Case(model, program, [[x] for x in (*inputs, inputs[0]) if is_admitted(program, x)], options)


@torch.no_grad()
def _random_model(rng, inputs):
    """Builds a model of random steps. It tries each on every input, and skips those that do not apply."""
    steps, length, most = [], rng.randint(2, 6), max(50_000, 4 * inputs[0].numel())
    while len(steps) < length and inputs[0].dim():
        try:
            kind = mixed_dtypes if not steps and rng.random() < 0.3 else rng.choice(_STEPS)
            if kind is attention and inputs[0].numel() * inputs[0].size(-2) > 10**7:
                continue
            step = seeded(kind(rng, inputs[0]), rng.randrange(1000))
            outputs = [step(x) for x in inputs]
        except (IndexError, RuntimeError, ValueError):
            continue
        if all(0 < y.numel() < most and y.dim() <= 6 and y.abs().max() < 100 for y in outputs):
            steps.append(step)
            inputs = outputs
    return nn.Sequential(*steps).eval()


def is_admitted(program, *inputs):
    """Says whether the program takes these inputs. Export may have restricted or fixed the dynamic axis."""
    try:
        program.module()(*inputs)
    except (AssertionError, IndexError, RuntimeError):
        return False
    return True
