"""Operators that the runtime lacks, which rules or decompositions build from those that it has."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.vulkan.tests.operators_test import as_module
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.runners import on_each_runner

X, IMAGES, VOLUMES = randn(3, 7), randn(2, 6, 5, 7), randn(2, 4, 5, 4, 6)
INTEGERS = (randn(3, 7, seed=1) * 9).long()
LARGE = torch.tensor([2**31 - 1, -(2**31) + 1, 2**24 + 1, -16777217, 1_999_999_999, 7, 0])[:, None]
DIVISORS = torch.tensor([1, -1, 3, -7, 2**24 + 1, -(2**31) + 1, 46_341])
GRID = randn(2, 4, 3, 2)
INDICES = torch.tensor([[6, 0, 3], [1, 2, 5], [4, 3, 0]])


def written(write):
    def forward(x, *others):
        write(y := x * 2, *others)
        return y

    return forward


def sampled(mode, padding, align_corners):
    return lambda x, grid: F.grid_sample(x, grid, mode, padding, align_corners), IMAGES, GRID


# name: (a module or a function, its inputs)
CASES = {
    "repeat": (lambda x: x.repeat(2, 3, 2), X),
    "part of the last axis": (written(lambda y: y[..., :2].mul_(2).sub_(0.5)), IMAGES),
    "a row, and a stepped slice": (written(lambda y: (y[0].fill_(1), y[:, ::2].neg_())), IMAGES),
    "index_put, two indices": (written(lambda y, i: y.index_put_((i % 3, i), torch.tensor(9.0))), X, INDICES),
    "index_put, adding": (
        written(lambda y, i: y.index_put_((i % 3,), y[0] + 0, accumulate=True)),
        X,
        INDICES,
    ),
    "index_put, a mask": (written(lambda y: y.index_put_((y[:, 0] > 0,), torch.tensor(9.0))), X),
    "scatter": (lambda x, i: x.scatter(1, i, x.cos()), X, INDICES),
    "scatter, a number, the first axis": (lambda x, i: x.T.scatter(0, i.T, 5), INTEGERS, INDICES),
    "scatter_add": (lambda x, i: x.scatter_add(1, i // 2, x.cos()), X, INDICES),
    "index_add": (lambda x, i: x.index_add(1, i[0] // 4, x[:, :3], alpha=2), X, INDICES),
    "indices apart": (lambda x, i: x[i % 2, :, i % 5], IMAGES, INDICES),
    "unfold": (lambda x: (x.unfold(2, 3, 2), x.unfold(1, 2, 2)), IMAGES),
    "diagonal": (lambda x: (x.diagonal(1, 1, 3) + 1, x.diagonal(-2, 3, 2) + 1), IMAGES),
    "group norm": (nn.GroupNorm(3, 6), IMAGES + 30),
    "group norm, rank 2": (nn.GroupNorm(2, 8), randn(3, 8)),
    "group norm, computed weight": (lambda x, w: F.group_norm(x, 2, w, w.cos()), VOLUMES, randn(4)),
    "instance norm": (nn.InstanceNorm2d(6, affine=True), IMAGES),
    "batch norm, own statistics": (nn.BatchNorm2d(6, track_running_stats=False), IMAGES),
    "var and std": (
        lambda x: (x.var(), x.std((0, 2), correction=0), *torch.var_mean(x, 1, keepdim=True)),
        IMAGES,
    ),
    "max and min": (lambda x: (*x.max(1), *x.min(-1, keepdim=True), x.max()), IMAGES),
    "extremes of integers": (lambda x: (*x.max(0), x.amin(), (x > 0).amax(1)), INTEGERS + 2**25),
    "sums of integers": (lambda x: (x.sum(), x.sum(0), (x > 0).sum(1)), INTEGERS * (2**20 + 1)),
    "any and all": (lambda x: ((x > 2).any(), (x > -1).all((0, 3)), x.any(1)), IMAGES),
    "running sums and products": (lambda x: (x.cumsum(1), x.cumprod(-1), x.prod(0)), VOLUMES),
    "topk": (lambda x: (*x.topk(3), *x.topk(2, 1, largest=False)), IMAGES),
    "sort, with ties": (
        lambda x: (*(x // 4).sort(stable=True), *(x > 0).sort(dim=0, descending=True, stable=True)),
        INTEGERS,
    ),
    "histogram and search": (lambda x: (x.histc(4, -1, 1), torch.searchsorted(x.sort()[0], x.round())), X),
    "median": (lambda x: (*x.median(1), x.median()), X),
    "bilinear samples, zeros": sampled("bilinear", "zeros", False),
    "bilinear samples, zeros, corners": sampled("bilinear", "zeros", True),
    "nearest samples, border": sampled("nearest", "border", False),
    "bicubic upsampling": (lambda x: F.interpolate(x, (8, 9), mode="bicubic"), IMAGES),
    "conv3d": (nn.Sequential(nn.Conv3d(4, 6, (3, 2, 3), (2, 1, 2), 1, groups=2), nn.ReLU()), VOLUMES),
    "conv3d, patches": (nn.Conv3d(4, 5, (5, 2, 2), (5, 2, 2)), VOLUMES[:1]),
    "transposed conv3d": (nn.ConvTranspose3d(4, 3, 3, 2, 1, 1, dilation=(2, 1, 1)), VOLUMES),
    "transposed conv, batch": (nn.ConvTranspose2d(6, 5, 3, 2, 1, 1), IMAGES),
    "transposed conv, batch, stride above the kernel": (nn.ConvTranspose2d(6, 4, 2, 4), IMAGES),
    "an image of bytes": (lambda x: x.permute(2, 0, 1)[None].flip(1) / 255, (randn(5, 7, 3) * 99).byte()),
    "bytes as numbers": (lambda x: (x.float(), x.long()), (IMAGES * 99).byte()),
    "erf, softplus and mish": (lambda x: (x.erf(), F.softplus(x * 9, 2), F.mish(x * 9)), IMAGES),
    "sign": (lambda x, n: (x.round().sign(), n.sign()), X, INTEGERS),
    "powers": (lambda x: (x**7, x**0, x.abs() ** 2.5, 3**x, x ** (x * 2).round(), x.relu() ** x.abs()), X),
    "whole powers": (lambda x: x**5, INTEGERS.int()),
    "clamps": (lambda x, n: (x.clamp(x[0], x[1]), x.clamp(max=x[2]), n.clamp(-3, 4), n.relu()), X, INTEGERS),
    "trigonometry": (
        lambda x: (
            x.tan(),
            x.tanh().asin(),
            x.tanh().acos(),
            x.sinh(),
            x.cosh(),
            x.asinh(),
            x.tanh().atanh(),
        ),
        X / 2,
    ),
    "more functions": (
        lambda x: (
            x.hypot(x[0]),
            x.exp2(),
            x.copysign(x[1]),
            x.fmax(x[2]),
            x.round(decimals=1),
            x.isfinite(),
        ),
        X,
    ),
    "scatter_reduce": (
        lambda x, i: [
            x.scatter_reduce(1, i[:2] // 2, x, how, include_self=False) for how in ("mean", "amax")
        ],
        X,
        INDICES,
    ),
    "running maximum": (lambda x: x.round().cummax(1), X),
    "pool indices": (
        lambda x: (*F.max_pool2d(x, 3, 2, 1, 1, True, True), *F.adaptive_max_pool2d(x, (2, 3), True)),
        IMAGES,
    ),
    "computed filters": (
        lambda x, w: (
            F.conv2d(x, w, w[:, 0, 0, 0], 2, 1, (1, 2), 2),
            F.conv_transpose2d(x, w, None, 2, 1, 1, 3),
        ),
        IMAGES,
        randn(6, 3, 3, 2),
    ),
    "complex products": (
        lambda x, a: torch.view_as_real(torch.view_as_complex(x) * torch.polar(a.abs(), a)[None] * 2),
        GRID,
        randn(4, 3),
    ),
    "Fourier transforms": (lambda x: (torch.fft.fftn(x, dim=(1, 2)).real, torch.fft.fft(x).imag), IMAGES),
    "fold": (lambda x: F.fold(x, (6, 7), (3, 2), (1, 2), 1, 2), randn(2, 12, 12)),
    "an empty part": (lambda x: torch.cat([x * 2, x[:, 7:]], 1), X),
    "bicubic samples, reflection": sampled("bicubic", "reflection", False),
    "samples of a volume": (
        lambda x, grid: F.grid_sample(x, grid, align_corners=True),
        VOLUMES,
        randn(2, 2, 3, 2, 3),
    ),
    "statistics that skip NaN": (
        lambda x: (*x.nanmedian(1), x.nanquantile(0.3, 0, True), x.quantile(0.8, 1)),
        X.where(X < 0.8, math.nan).index_copy(0, torch.tensor([1]), X[:1]),
    ),
    "mode and histogram": (lambda x: (*x.round().mode(1), *x.histogram(3, density=True)), X),
    "bags of embeddings": (
        lambda x, i, starts: [
            F.embedding_bag(i, x, starts, mode=how, padding_idx=3) for how in ("mean", "max")
        ],
        X.T.contiguous(),
        INDICES.flatten(),
        torch.tensor([0, 4, 4]),
    ),
    "segments": (lambda x, n: torch.segment_reduce(x.T, "max", lengths=n), X, torch.tensor([2, 0, 5])),
    "strides": (
        lambda x: (x.as_strided((2, 3), (1, 4), 2), x.as_strided_scatter(x[0, :3], (3,), (5,), 1)),
        X,
    ),
    "scatter to some rows": (lambda x, i: x.scatter(1, i[:2], x.cos()), X, INDICES),
    "bilinear layer": (nn.Bilinear(7, 3, 2), X, randn(3, 3)),
    "exclusive or": (lambda x: (x > 0) ^ (x.abs() > 1), X),
}
# Each of these cases must equal eager, bit for bit.
EXACT = {
    "whole quotients": (
        lambda x, y: (x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y)),
        LARGE.int(),
        DIVISORS.int(),
    ),
    "the lowest integer, on either side of a division": (
        lambda x, y: (x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y), x // 4, x % 7),
        torch.cat([LARGE, torch.tensor([[-(2**31)]])]).int(),
        torch.tensor([1, 2, -2, 3, -7, 2**31 - 1, -(2**31) + 1, -(2**31)]).int(),
    ),
    "quotients at their edges": (
        lambda x, y: (x // y, x.div(y, rounding_mode="trunc"), x % y, x.fmod(y)),
        torch.cat([torch.arange(-30.0, 30) * 0.1, torch.arange(-30.0, 30) * 7, randn(40) * 1e4])[:, None],
        torch.tensor([0.1, -0.3, 7.0, 3.0, -49.0, math.pi]),
    ),
    "NaN and infinity": (lambda x: (x.isnan(), x.isinf()), torch.tensor([0, math.nan, -math.inf, 3e38])),
}


def lower_fully(model, *inputs, dynamic=None, **options):
    lowered = ptekit.lower(export(model, *inputs, dynamic=dynamic), options=options, require_full=True)
    assert len(lowered.report.partitions) == 1
    return lowered.buffer


@on_each_runner
@pytest.mark.parametrize("name", CASES | EXACT)
def test_decomposition(name, run):
    model, *inputs = (CASES | EXACT)[name]
    model = as_module(model)
    assert_matches_eager(
        run, lower_fully(model, *inputs), model, inputs, tolerance=0 if name in EXACT else 1e-5
    )


@on_each_runner
def test_logarithms_and_powers_near_zero_keep_their_precision(run):
    x = torch.cat([torch.logspace(-12, 1.5, 60), -torch.logspace(-12, -0.01, 60)])
    model = Function(lambda x: (x.log1p(), x.expm1()))
    torch.testing.assert_close(run(lower_fully(model, x), [[x]])[0], list(model(x)), rtol=3e-6, atol=0)


@on_each_runner
def test_special_functions_keep_their_precision(run):
    special = [0, 1e-6, -1e-6, -3, 40, -70.25, math.inf]
    x = torch.cat([torch.linspace(-9, 9, 100), torch.tensor(special)])
    functions = (torch.lgamma, torch.digamma, torch.erfc, lambda x: x.clamp(max=80).i0())
    model = Function(
        lambda x: [
            *(function(x) for function in functions),
            (x * 0.125).erfinv(),
            x.clamp(max=80).polygamma(3),
            torch.atan2(x, x.flip(0)),
        ]
    )
    expected = [result.float() for result in model(x.double())]
    actual = run(lower_fully(model, x), [[x]])[0]
    torch.testing.assert_close(actual, expected, rtol=2e-5, atol=3e-6, equal_nan=True)


DYNAMIC = {
    "repeat": lambda x: x.repeat(2, 1, 2, 1),
    "statistics": lambda x: (x.var(2), F.group_norm(x, 2), x.cumsum(2), (x * 9).long().sum(2)),
    "order": lambda x: (*x.sort(2), *x.topk(2, 1), *x.max(2)),
    "scatter": lambda x: x.scatter(2, x.argmax(2, keepdim=True), 0.0),
    "unfold": lambda x: x.unfold(2, 2, 1) + 1,
    "a size as a term": lambda x: x * x.shape[2],
}


@on_each_runner
@pytest.mark.parametrize("name", DYNAMIC)
def test_below_a_bound(name, run):
    model = Function(DYNAMIC[name])
    buffer = lower_fully(model, IMAGES, dynamic=[{2: 9}])
    assert_matches_eager(run, buffer, model, *([randn(2, 6, height, 7)] for height in (9, 3, 6)))


@on_each_runner
def test_indices_beyond_fp16s_exact_integers_stay_exact(run):
    model = Function(lambda x, i: (x.index_copy(0, i, x[:2] + 1), x.scatter(0, i, 5.0)))
    inputs = torch.arange(3000.0) % 64, torch.tensor([2049, 2999])
    buffer = lower_fully(model, *inputs, force_fp16=True)
    assert_matches_eager(run, buffer, model, inputs, tolerance=0)


@on_each_runner
def test_bytes_below_a_bound(run):
    model, images = (
        Function(lambda x: x.permute(2, 0, 1) / 255),
        [(randn(n, 9 - n, 3) * 99).byte() for n in (4, 7, 2)],
    )
    buffer = lower_fully(model, images[0], dynamic=[{0: 7, 1: 7}])
    assert_matches_eager(run, buffer, model, *([x] for x in images))


@on_each_runner
def test_bags_whose_last_offset_falls_short_of_the_indices(run):
    def bags(indices, table, offsets):
        return [
            F.embedding_bag(indices, table, offsets, mode=mode, padding_idx=padding, include_last_offset=True)
            for mode in ("sum", "mean", "max")
            for padding in (None, 2)
        ]

    indices = torch.tensor([1, 2, 4, 5, 4, 3, 2, 9])
    calls = [(indices, randn(10, 5), torch.tensor(edges)) for edges in ([0, 2, 4], [0, 4, 4], [0, 3, 8])]
    assert_matches_eager(run, ptekit.lower(Function(bags), calls[0]).buffer, Function(bags), *calls)
