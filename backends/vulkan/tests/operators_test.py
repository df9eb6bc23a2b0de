"""Each operator against eager, at sizes that do and do not fill whole texels."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner, simulate

IMAGE = (1, 6, 9, 11)
LOWEST = torch.finfo(torch.float32).min


def then(*layers):
    return nn.Sequential(*layers)


# name: (a module or a function, the shape of each input)
CASES = {
    "conv": (nn.Conv2d(6, 5, 3, padding=1), IMAGE),
    "conv, strided and dilated": (nn.Conv2d(6, 7, (3, 2), (2, 1), (2, 1), (2, 3), bias=False), IMAGE),
    "conv, wide enough for im2col": (then(nn.Conv2d(6, 130, 3, 2, 1), nn.ReLU6()), IMAGE),
    "conv, pointwise": (nn.Conv2d(6, 9, 1, 2, 1), IMAGE),
    "conv, same padding": (nn.Conv2d(6, 4, 3, padding="same"), IMAGE),
    "conv, no batch axis": (nn.Conv2d(6, 4, 3), IMAGE[1:]),
    "conv, one channel": (nn.Conv2d(1, 1, 4, 2, 1), (1, 1, 9, 11)),
    "conv, batch": (then(nn.Conv2d(6, 5, 3, 2, 1), nn.ReLU()), (3, 6, 8, 11)),
    "conv, batch, stride above the kernel": (nn.Conv2d(6, 5, 2, 3), (2, 6, 10, 7)),
    "conv, groups of whole texels": (nn.Conv2d(8, 16, 3, groups=2), (1, 8, 5, 7)),
    "conv, groups of 3": (nn.Conv2d(24, 24, 3, padding=1, groups=8), (1, 24, 5, 7)),
    "conv, grouped pointwise": (nn.Conv2d(8, 8, 1, groups=2), (1, 8, 5, 7)),
    "conv, channel multiplier": (nn.Conv2d(6, 12, 3, groups=6), IMAGE),
    "conv, computed bias": (
        Function(lambda m, x, b: F.conv2d(x, m.w, b).relu(), w=randn(5, 6, 3, 3)),
        IMAGE,
        (5,),
    ),
    "conv, crossed clamp": (then(nn.Conv2d(6, 5, 3), Function(lambda x: x.clamp(1, -1))), IMAGE),
    "conv, infinite padding lanes": (
        then(Function(lambda x: (x * x).rsqrt().clamp(min=0.1)), nn.Conv2d(6, 5, 3)),
        IMAGE,
    ),
    "depthwise 3x3": (nn.Conv2d(6, 6, 3, 1, 1, groups=6), IMAGE),
    "depthwise 5x5, strided": (nn.Conv2d(6, 6, 5, 2, 2, groups=6), IMAGE),
    "depthwise 7x7, padded": (nn.Conv2d(6, 6, 7, 1, 3, groups=6), IMAGE),
    "depthwise 7x7, strided": (then(nn.Conv2d(6, 6, 7, 2, 3, groups=6), nn.ReLU()), IMAGE),
    "depthwise 1x4, dilated": (nn.Conv2d(6, 6, (1, 4), 1, (0, 2), 2, groups=6), IMAGE),
    "depthwise, batch": (nn.Conv2d(6, 6, 3, 2, 1, groups=6), (2, 6, 7, 5)),
    "transposed conv": (nn.ConvTranspose2d(6, 5, 3, 2, 1, 1), IMAGE),
    "transposed conv, grouped and dilated": (nn.ConvTranspose2d(6, 4, 3, 2, groups=2, dilation=2), IMAGE),
    "conv1d": (nn.Conv1d(4, 6, 3, 2, 1), (2, 4, 9)),
    "padded transposed conv1d": (nn.ConvTranspose1d(4, 6, 3, padding=1), (1, 4, 9)),
    "batch norm": (nn.BatchNorm2d(6), (2, 6, 3, 5)),
    "batch norm, rank 2, not affine": (nn.BatchNorm1d(6, affine=False), (3, 6)),
    "batch norm, computed statistics": (lambda x, m, v: F.batch_norm(x, m, v.exp(), v, m), IMAGE, (6,), (6,)),
    "layer norm": (nn.LayerNorm(11), IMAGE),
    "layer norm, long rows": (nn.LayerNorm(771, bias=False), (3, 771)),
    "layer norm, two axes": (nn.LayerNorm((9, 11), elementwise_affine=False), IMAGE),
    "layer norm, computed weight": (lambda x, w: F.layer_norm(x, (11,), w + 1, w), IMAGE, (11,)),
    "linear": (nn.Linear(7, 5), (3, 7)),
    "linear, rank 1": (nn.Linear(7, 5, bias=False), (7,)),
    "linear, rank 4": (nn.Linear(11, 5), IMAGE),
    "linear, rank 4 with a batch": (nn.Linear(7, 5), (2, 3, 4, 7)),
    "linear, rank 5": (nn.Linear(7, 5), (2, 1, 3, 4, 7)),
    "linear, computed weight": (F.linear, (2, 3, 7), (5, 7), (5,)),
    "linear, infinite padding lanes": (then(Function(lambda x: (x * x).log()), nn.Linear(7, 5)), (3, 7)),
    "mm": (torch.mm, (3, 7), (7, 5)),
    "matmul, broadcast": (torch.matmul, (2, 3, 5, 7), (3, 7, 2)),
    "addmm, scaled": (lambda b, x, w: torch.addmm(b, x, w, alpha=2, beta=0.5), (3, 1), (3, 7), (7, 5)),
    "addmm, constant": (Function(lambda m, x: torch.addmm(m.b, x, m.w), b=randn(5), w=randn(7, 5)), (3, 7)),
    "max pool": (nn.MaxPool2d(3, 2, 1), (2, 6, 9, 11)),
    "max pool, ceil mode and dilation": (nn.MaxPool2d(2, 3, 1, 2, ceil_mode=True), IMAGE[1:]),
    "average pool, no stride": (lambda x: F.avg_pool2d(x, 2), (1, 3, 10)),
    "average pool 1d, no stride": (lambda x: F.avg_pool1d(x, 2), (1, 3, 10)),
    "average pool, ceil mode": (nn.AvgPool2d(3, 2, 1, ceil_mode=True), (1, 6, 8, 10)),
    "average pool, without padding": (nn.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE),
    "adaptive pool to 1x1": (nn.AdaptiveAvgPool2d(1), (2, 6, 9, 11)),
    "adaptive pool, even": (nn.AdaptiveAvgPool2d((3, 11)), IMAGE),
    "amax with no dim": (lambda x: (x * 2).amax(), (3, 5)),
    "vector norm with no dim": (lambda x: torch.linalg.vector_norm(x, 1), (3, 5)),
    "sum over batch and channels": (lambda x: x.sum((0, 1)), (2, 6, 3, 5)),
    "mean, rank 5": (lambda x: x.mean((1, 4), keepdim=True), (2, 3, 1, 4, 5)),
    "results beyond 65504, from a buffer": (
        lambda x: [f(x * 1e6, -1) for f in (torch.sum, torch.mean, torch.amax, torch.amin)],
        (2, 3, 1, 4, 5),
    ),
    "amin of positives": (lambda x: (x.abs() + 1).amin(-1), (3, 5)),
    "softmax": (lambda x: (x - 1000).softmax(1), (2, 3, 5)),
    "softmax of a masked row": (lambda x: (x * 0 + LOWEST).softmax(-1), (2, 5)),
    "log softmax with -inf": (lambda x: (x + torch.full((3, 3), -math.inf).triu(1)).log_softmax(0), (3, 3)),
    "non-finite constant": (lambda x: x + torch.full((3, 3), -math.inf).triu(1), (3, 3)),
    "NaN as a scalar": (lambda x: x + math.nan, (3, 3)),
    "RMS norm times 1 + weight": (
        Function(lambda m, x: x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * (1 + m.w), w=randn(16)),
        (1, 4, 16),
    ),
    "broadcasts": (
        lambda x, y, z: torch.add(x * y, z, alpha=3) / (y.abs() + 1),
        (2, 6, 3, 5),
        (6, 1, 1),
        (3, 1),
    ),
    "numbers on the left": (lambda x: (2 - x) + 3 / (x.abs() + 1), (3, 5)),
    "extremes": (lambda x, y: torch.maximum(x, y) - torch.minimum(x, y), (3, 5), (5,)),
    "powers": (lambda x: x**3 + (x.abs() + 1) ** -2 + x.abs() ** 0.5, (3, 5)),
    "activations": (
        lambda x: [f(x * 3) for f in (F.relu, F.relu6, F.silu, F.hardswish, F.hardsigmoid)],
        IMAGE,
    ),
    "functions": (
        lambda x: [f(x) for f in (torch.tanh, torch.exp, torch.sin, torch.cos, F.leaky_relu)],
        (7,),
    ),
    "tanh GELU": (lambda x: F.gelu(x * 30, approximate="tanh"), IMAGE),
    "an unused input": (lambda _, y: y * 2, (3, 5), (4,)),
    "rank 0": (lambda x, y: (x * y + 1, x.sum(), x * 2 - y.mean()), (), (3,)),
    "rank 5": (lambda x: x.view(1, 2, 3, 4, 4).permute(0, 2, 1, 4, 3).reshape(1, 6, 4, 4) + 1, (1, 6, 4, 4)),
    "rank 5, function": (lambda x: x.sigmoid().clamp(0.3, 0.6), (2, 3, 1, 4, 5)),
    "rank 5, constant": (Function(lambda m, x: x + m.c, c=randn(2, 1, 1, 4, 5)), (2, 3, 1, 4, 5)),
    "layer norm, an extent of 3": (nn.LayerNorm(8), (3, 5, 8)),
    "slices": (lambda x: (x[:, 1:5:2, -4:, :100], x[0, -1], x[..., 3]), IMAGE),
    "chunks": (lambda x: x.chunk(4, 1), IMAGE),
    "cat": (lambda x, y: torch.cat([x, y, x, y, x], 1), (2, 3, 4, 5), (2, 2, 4, 5)),
    "stack": (lambda x: torch.stack([x, -x], -1), (2, 3, 4, 5)),
    "expand": (lambda x: x.expand(2, 3, 5) * 2, (3, 1)),
    "pad and crop": (lambda x: F.pad(x, (1, 2, -1, 3, 2, 1), value=0.5), IMAGE),
    "padding modes": (lambda x: [F.pad(x, (1, 2, 3, 0), mode) for mode in ("reflect", "replicate")], IMAGE),
    "ELU and SELU": (lambda x: (F.elu(x * 9, 0.7), F.selu(x)), IMAGE),
    "rounding": (lambda x: [f(x * 9) for f in (torch.floor, torch.ceil, torch.trunc, torch.round)], IMAGE),
    "log2": (lambda x: x.abs().log2(), (3, 5)),
    "comparisons": (lambda x, y: (x < y, x >= 0.5, (x > y) & (y <= 0) | ~(x < 1)), (2, 3, 5), (5,)),
    "close floats are unequal": (lambda x: (x == x + 1e-6, x != x + 1e-6, x == x * 1), (3, 5)),
    "where": (lambda x, y: (torch.where(y > 0, x, y), x.masked_fill(y < 0, -math.inf)), IMAGE, (9, 1)),
    "casts": (lambda x: ((x * 9).int() * 3 - 1, (x * 2).long().bool(), (x > 0).float()), (3, 5)),
    "integers beyond float32's digits": (
        lambda x: ((n := (x * 9).int() * (2**24 + 1)).abs(), -n, n.maximum(n[:1]), n.where(x > 1, 1 - n)),
        (2, 6),
    ),
    "where, between masks": (lambda x: torch.where(x > 0, x > 1, x[:1] < -0.5), (3, 5)),
    "running sums": (lambda x: [(x * 9).int().cumsum(axis) for axis in range(4)], (2, 6, 1, 17)),
    "cat of bool": (lambda x: torch.cat([x > 0, x > 1]), (2, 6)),
    "any": (lambda x: (x > 1).any(1), (2, 3, 5)),
    "argmax": (lambda x: (x.argmax(1), x.argmin(-1, keepdim=True), x.argmax()), IMAGE),
    "argmax of ties": (lambda x: x.clamp(max=0.1).argmax(-1), (3, 131)),
    "embedding": (Function(lambda m, x: m.e(x.argmax(-1)), e=seeded(nn.Embedding(11, 7))), (2, 3, 11)),
    "gather": (lambda x, y: x.gather(1, y.argmax(1, keepdim=True)), IMAGE, IMAGE),
    "index_select": (lambda x, y: x.index_select(2, y.argmax(1)), IMAGE, (5, 9)),
    "negative indices": (lambda x, y: x[:, y.argmax(1) - 4, torch.tensor([[-1], [2]])], IMAGE, (5, 9)),
    "flip": (lambda x: x.flip(1, 3), IMAGE),
    "adaptive pool, uneven": (nn.AdaptiveAvgPool2d((4, 13)), IMAGE),
    "adaptive max pool": (nn.AdaptiveMaxPool2d((4, 5)), IMAGE),
    "3D pools": (lambda x: (F.max_pool3d(x, 3, 2, 1), F.avg_pool3d(x, 2, 1, 1)), (2, 3, 4, 5, 7)),
    "nearest": (lambda x: (F.interpolate(x, (13, 7)), F.interpolate(x, scale_factor=1.7)), IMAGE),
    "bilinear": (lambda x: F.interpolate(x, (13, 7), mode="bilinear"), IMAGE),
    "bilinear, by a scale": (lambda x: F.interpolate(x, scale_factor=1.7, mode="bilinear"), IMAGE),
    "bilinear, corners": (lambda x: F.interpolate(x, (1, 30), mode="bilinear", align_corners=True), IMAGE),
    "attention": (F.scaled_dot_product_attention, (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)),
    "attention, odd heads": (F.scaled_dot_product_attention, (1, 3, 5, 7), (1, 3, 6, 7), (1, 3, 6, 3)),
    "attention, causal and grouped": (
        lambda q, k: F.scaled_dot_product_attention(q, k, -k, is_causal=True, scale=0.3, enable_gqa=True),
        (2, 6, 5, 8),
        (2, 2, 7, 8),
    ),
    "attention, a bias per head": (F.scaled_dot_product_attention, *[(2, 3, 5, 8)] * 3, (3, 1, 5)),
    "attention, constant masks": (
        lambda x: [
            F.scaled_dot_product_attention(x, x, x, mask)
            for keep in (torch.ones(5, 5).bool(), torch.ones(5, 5).tril(-1).bool(), torch.eye(5)[:, :1] > 0)
            for mask in (keep, ~keep * LOWEST)
        ],
        (2, 3, 5, 8),
    ),
    "attention, wholly masked rows": (
        lambda q, m: F.scaled_dot_product_attention(q, q, q, (m > -1) & (m[:, :1] > m[:, :1].mean())),
        (1, 2, 5, 8),
        (5, 5),
    ),
}

# name: (a module or a function, the shape exported at, its dynamic axes, shapes to run after that one)
DYNAMIC_CASES = {
    "squeeze": (lambda x: (x * 2).squeeze(0) + 1, (1, 16, 8), [1], [(1, 5, 8)]),
    "conv": (nn.Conv2d(3, 130, 3, 2, 1), (1, 3, 16, 16), [2, 3], [(1, 3, 9, 6)]),
    "strided depthwise": (nn.Conv2d(5, 5, 3, 2, 1, groups=5), (1, 5, 16, 16), [2, 3], [(1, 5, 7, 9)]),
    "depthwise 7x7": (nn.Conv2d(5, 5, 7, 1, 3, groups=5), (1, 5, 16, 16), [2, 3], [(1, 5, 7, 9)]),
    "conv, batch": (nn.Conv2d(3, 5, 3, 2, 1), (4, 3, 8, 8), [0], [(2, 3, 8, 8), (1, 3, 8, 8)]),
    "pools": (then(nn.MaxPool2d(3, 2, 1), nn.AdaptiveAvgPool2d(1)), (1, 5, 16, 16), [2, 3], [(1, 5, 7, 9)]),
    "linear, rank 4": (nn.Linear(7, 5), (1, 6, 9, 7), [1, 2], [(1, 2, 5, 7)]),
    "layer norm": (nn.LayerNorm(7), (4, 9, 7), [0, 1], [(2, 5, 7)]),
    "attention": (lambda x: (x @ x.mT).softmax(-1) @ x, (2, 9, 6), [1], [(2, 5, 6), (2, 2, 6)]),
    "two unknown sizes": (
        lambda x: x.reshape(x.shape[1], x.shape[0] * 3).mean(1),
        (6, 9, 3),
        [0, 1],
        [(2, 5, 3)],
    ),
    "slice and cat": (lambda x: torch.cat([x[:, 1:], x[:, -1:] * 2], 1), (3, 9), [1], [(3, 4)]),
    "slice of a constant": (
        Function(lambda m, x: x + m.table[: x.shape[0]], table=randn(12, 5)),
        (9, 5),
        [0],
        [(3, 5)],
    ),
    "positions": (lambda x: x + torch.arange(x.shape[1]) * torch.ones_like(x), (3, 9), [1], [(3, 2)]),
    "where": (lambda x: torch.where(x[:, :1] > 0, x, -x).floor(), (6, 9, 5), [0, 1], [(2, 5, 5)]),
    "argmax": (lambda x: x.argmax(-1), (6, 70), [0, 1], [(5, 69), (2, 3)]),
    "embedding": (Function(lambda m, x: m.e(x.argmax(-1)), e=nn.Embedding(5, 7)), (9, 5), [0], [(2, 5)]),
    "index_select": (lambda x: x.index_select(1, x.argmax(1)), (6, 9), [0, 1], [(5, 8), (2, 3)]),
    "RMS norm": (nn.RMSNorm(7), (4, 9, 7), [0, 1], [(3, 8, 7), (2, 2, 7)]),
    "the attention kernel": (
        lambda x: F.scaled_dot_product_attention(x, -x, x * 2),
        (3, 2, 17, 8),
        [0, 2],
        [(2, 2, 16, 8), (2, 2, 2, 8)],
    ),
    "causal attention": (
        lambda x: F.scaled_dot_product_attention(x, -x, x * 2, is_causal=True),
        (1, 2, 17, 8),
        [2],
        [(1, 2, 16, 8), (1, 2, 2, 8)],
    ),
    "attention, head size": (lambda x: F.scaled_dot_product_attention(x, x, x), (2, 5, 8), [2], [(2, 5, 3)]),
    "running sum": (lambda x: (x > 0).cumsum(1), (4, 17), [0, 1], [(3, 16), (2, 2)]),
    "upsampling": (nn.Upsample(scale_factor=2, mode="bilinear"), (4, 3, 5, 7), [0], [(2, 3, 5, 7)]),
}


def as_module(model):
    return seeded(model) if isinstance(model, nn.Module) else Function(model)


def lower_fully(program, **options):
    buffer, report = by_lower(program, **options)
    assert (len(report.partitions), report.cpu_operators) == (1, [])
    return buffer


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_operator(name, run):
    model, *shapes = CASES[name]
    model, inputs = as_module(model), [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_matches_eager(run, lower_fully(export(model, *inputs)), model, inputs)


@on_each_runner
@pytest.mark.parametrize("name", DYNAMIC_CASES)
def test_at_and_below_the_bounds(name, run):
    model, full, axes, smaller = DYNAMIC_CASES[name]
    model = as_module(model)
    buffer = lower_fully(export(model, randn(*full), dynamic=[{axis: full[axis] for axis in axes}]))
    assert_matches_eager(run, buffer, model, *([randn(*shape)] for shape in (full, *smaller, full)))


@on_each_runner
def test_exact_gelu_is_exact_to_float32(run):
    x = torch.linspace(-12, 12, 4001)
    buffer, report = by_lower(export(nn.GELU(), x), exact_gelu=True)
    assert report.approximations == []
    torch.testing.assert_close(run(buffer, [[x]])[0][0].double(), F.gelu(x.double()), rtol=4e-7, atol=2e-7)


@on_each_runner
@pytest.mark.parametrize("form", ["none", "tanh"])
def test_gelu_asks_the_kernel_for_the_models_approximation(form, run):
    x = torch.linspace(-12, 12, 4001)
    buffer, report = by_lower(export(nn.GELU(form), x))
    (call,) = vulkan_graphs(buffer)[0].calls
    assert call.args["form"] == form
    assert report.approximations == []
    assert ["5e-4" in note.description for note in report.notes] == [True] * (form == "none")
    # The interpreter follows release 1.6.0, and the pinned runtime ignores the approximation.
    computed = F.gelu(x, approximate=form if run is simulate else "tanh")
    torch.testing.assert_close(run(buffer, [[x]])[0][0], computed, rtol=1e-6, atol=1e-6)
    assert (computed - F.gelu(x, approximate=form)).abs().max() < 5e-4


@on_each_runner
def test_tiny_results_keep_their_precision(run):
    model = Function(lambda x: [function(x) for function in (torch.tanh, F.elu, F.selu, torch.erf)])
    x = torch.logspace(-12, 1, 500) * torch.tensor([[1], [-1]])
    (results,) = run(lower_fully(export(model, x)), [[x]])
    torch.testing.assert_close(list(results), model(x), rtol=1e-5, atol=0)


@on_each_runner
@pytest.mark.parametrize(
    ("bias_scale", "result_scale", "has_series"),
    [(1, 1, False), (0, 1, True), (1e-8, 1, True), (1, 1e-8, True)],
)
def test_tanh_takes_one_call_only_after_a_bias_that_rounds_as_much(bias_scale, result_scale, has_series, run):
    linear = seeded(nn.Linear(4, 8))
    linear.bias.data[:4] *= bias_scale
    model = Function(
        lambda m, x: (m.linear(x) if result_scale == 1 else m.linear(x) * result_scale).tanh(), linear=linear
    )
    buffer = lower_fully(export(model, x := randn(3, 4) * 1e-8))
    assert ("aten.where.self" in str(gpu_calls(*vulkan_graphs(buffer)))) == has_series
    torch.testing.assert_close(run(buffer, [[x]])[0][0], model(x), rtol=1e-4, atol=0)


def test_a_recurrent_layer_has_no_series_for_tanh():
    buffer = lower_fully(export(seeded(nn.LSTM(4, 8)), randn(3, 2, 4)))
    assert "aten.where.self" not in str(gpu_calls(*vulkan_graphs(buffer)))


@on_each_runner
def test_what_no_texture_holds_goes_to_a_buffer(run):
    model = seeded(then(nn.Linear(21, 19), nn.LayerNorm(19), nn.SiLU(), Function(lambda x: x.mT * 2)))
    x = randn(2, 13, 21)
    assert_matches_eager(run, lower_fully(export(model, x), texture_limits=(2, 2, 2)), model, [x])


# name: (a module or a function, its input, the operator left on the CPU, part of the reason)
REFUSALS = {
    "int32": (
        lambda x: x & x[0],
        torch.arange(-6, 6, dtype=torch.int32).view(2, 6),
        "aten.bitwise_and.Tensor",
        "int32",
    ),
    "float64": (lambda x: x + 1, randn(2, 6).double(), "aten.add.Tensor", "float64"),
    "no rule": (lambda x: (x * 2).atan() + 1, randn(3, 5), "aten.atan.default", "no lowering"),
    "empty": (lambda x: x + 1, randn(0, 3), "aten.add.Tensor", "empty"),
}


@on_each_runner
@pytest.mark.parametrize("name", REFUSALS)
def test_refused_operator_runs_on_the_cpu(name, run):
    model, x, operator, reason = REFUSALS[name]
    model = as_module(model)
    buffer, report = by_lower(export(model, x))
    refused, *helpers = report.cpu_operators
    assert all(each.reason.startswith(f"it serves {operator}") for each in helpers)
    assert refused.operator == operator
    assert reason in refused.reason
    assert_matches_eager(run, buffer, model, [x])
