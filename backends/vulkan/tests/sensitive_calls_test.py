"""Results that the model goes on to round, or to test for NaN."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.vulkan.kernels import KERNELS
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_lower, through_each_flow
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner


@pytest.fixture(autouse=True)
def inexact_gpu(monkeypatch):
    """Gives the interpreter the faults that Vulkan allows a GPU, and that PyTorch's kernels have not."""

    def alter(name, change):
        exact = KERNELS[name].reference
        monkeypatch.setitem(
            KERNELS, name, replace(KERNELS[name], reference=lambda **args: change(exact, args))
        )

    def inexactly(exact, args):
        result = exact(**args)
        # Two steps up or down, by the parity of the exponent.
        return result * (1 + 2.0**-22 * (1 - 2 * (result.frexp().exponent % 2)))

    def dropping_nans(exact, args):
        floats = {name: x for name, x in args.items() if torch.is_tensor(x) and x.is_floating_point()}
        return exact(**args | {name: x.where(x == x, -1) for name, x in floats.items()})

    for name in ("div.Tensor", "sqrt.default", "rsqrt.default", "log10.default", "exp.default", "mean.dim"):
        alter(f"aten.{name}", inexactly)
    for name in ("clamp", "minimum", "amax", "amin", "tanh", "exp", "max_pool2d_with_indices"):
        alter(f"aten.{name}.default", dropping_nans)
    alter("et_vk.conv_with_clamp.default", dropping_nans)


def calls_in(buffer):
    (graph,) = vulkan_graphs(buffer)
    return gpu_calls(graph)


POWERS = [base**exponent for base in (2.0, 10.0) for exponent in range(-6, 8)]
NUMBERS = torch.tensor([*range(1, 253), *POWERS, *(2.0**20 + step for step in range(-2, 6))]).view(1, 8, 6, 6)
ROUNDED = {
    "logarithms": lambda x: (
        x.log2().ceil(),
        x.log2().floor(),
        x.log10().long(),
        x.log10().ceil(),
        (x.log() / math.log(2)).floor(),
        x.log2() >= 7,
        x.log2() - 7 == 0,
    ),
    "quotients": lambda x: (
        (x * 7 / 7).int(),
        (x / 10).round(),
        (x / x.amax() == 1),
        (x.reciprocal() * 840).trunc(),
        (x**-2 * 3600).floor(),
        (x / 3).frac() == 0,
    ),
    "roots": lambda x: (x.sqrt().floor(), (x**0.5).ceil(), (x.rsqrt() * 60).long()),
    "means": lambda x: (
        x[:, :6].mean((1, 2)).floor(),
        x[:, :6].mean(1) == 91,
        F.avg_pool2d(x[:, :6], 3, 1).ceil(),
    ),
    "a detector's levels": lambda x: (4 + ((x * 56 * x * 56).sqrt() / 224).log2()).floor().clamp(2, 5).long(),
}


@on_each_runner
@pytest.mark.parametrize("name", ROUNDED)
def test_what_is_then_rounded_is_exact_on_the_gpu(name, run):
    model = Function(ROUNDED[name])
    buffer, report = by_lower(export(model, NUMBERS))
    assert (len(report.partitions), report.cpu_operators) == (1, [])
    assert_matches_eager(run, buffer, model, [NUMBERS], tolerance=0)


@on_each_runner
@through_each_flow
def test_each_flow_rounds_and_keeps_nans(flow, run):
    model = Function(
        lambda x: ((x + 128).log2().ceil(), (x / x.sum(1, keepdim=True)).clamp(-1, 1).nan_to_num(0))
    )
    x = torch.tensor([[0.0, 0.0], [128.0, 384.0]])
    buffer, report = flow(export(model, x))
    assert report.cpu_operators == []
    (results,) = run(buffer, [[x]])
    assert results[0].tolist() == [[7, 7], [8, 9]]
    assert results[1][0].tolist() == [0, 0]


@on_each_runner
def test_a_dynamic_mean_is_exact(run):
    model = Function(lambda x: (x.mean(0).floor(), x.log2().ceil()))
    buffer, report = by_lower(export(model, torch.ones(9, 4), dynamic=[{0: 16}]))
    assert report.cpu_operators == []
    calls = [[torch.arange(1.0, 5).repeat(rows, 1)] for rows in (16, 7, 3)]
    assert_matches_eager(run, buffer, model, *calls, tolerance=0)


@on_each_runner
def test_a_power_that_is_then_rounded_stays_on_the_cpu(run):
    model = Function(lambda x: ((2**x).long(), x.exp2() >= 8, ((x * x * x) ** (1 / 3)).floor()))
    x = torch.arange(24.0)
    buffer, report = by_lower(export(model, x))
    assert report.cpu_operators and all("last digit" in each.reason for each in report.cpu_operators[:1])
    assert_matches_eager(run, buffer, model, [x], tolerance=0)


@on_each_runner
def test_a_count_by_convolution_is_scaled_as_eager_does(run):
    model = Function(lambda x: (F.conv2d(x, torch.ones(1, 1, 3, 3)) * (1 / 9)).floor())
    x = torch.arange(1.0, 41).view(1, 1, 1, 40).repeat_interleave(3, 3).expand(1, 1, 3, 120).contiguous()
    assert_matches_eager(run, by_lower(export(model, x))[0], model, [x], tolerance=0)


def test_nothing_is_spent_after_a_trained_layer_or_without_a_test():
    def lowered(function):
        model = Function(lambda m, x: function(m.conv(x)), conv=seeded(nn.Conv2d(8, 8, 1)))
        buffer, report = by_lower(export(model, NUMBERS))
        assert report.cpu_operators == []
        return [name.split(".")[1] for name in calls_in(buffer)]

    assert lowered(lambda y: y.exp().sqrt().floor()) == ["convolution", "exp", "sqrt", "div"]
    assert lowered(lambda y: y.relu().amax(2, True)) == ["conv_with_clamp", "amax"]
    assert "exp" in lowered(lambda y: y.clamp(max=4).exp().log2().floor())


def with_special_values():
    x = randn(1, 8, 6, 6) * 2
    x[0, 1, 2, 3] = math.nan
    x[0, 5, 4, 1] = math.inf
    x[0, 3, 3, 3] = 0
    x[0, 7, :2] = -math.inf
    return x


BEFORE_A_TEST = {
    "clamps": lambda x: (x.relu(), x.clamp(-1, 1), F.relu6(x), x.maximum(x.mT), x.minimum(x.mT)),
    "functions": lambda x: (x.tanh(), x.log(), x.sqrt(), x.sigmoid(), x.sin(), F.elu(x), x**1.5),
    "reductions": lambda x: (x.amax(1), x.amin((2, 3)), x.max(3)[0], x.softmax(3)),
    "ordering": lambda x: (x.topk(2)[0], x.sort(1)[0]),
    "windows": lambda x: (
        F.max_pool2d(x, 2),
        F.adaptive_avg_pool2d(x, 4),
        F.interpolate(x, scale_factor=2, mode="bilinear"),
    ),
}


@on_each_runner
@pytest.mark.parametrize("name", BEFORE_A_TEST)
def test_nans_and_infinities_reach_the_models_test(name, run):
    model = Function(lambda x: [y.nan_to_num(17, 18, 19) for y in BEFORE_A_TEST[name](x)])
    x = with_special_values()
    buffer, report = by_lower(export(model, x))
    assert (len(report.partitions), report.cpu_operators) == (1, [])
    assert_matches_eager(run, buffer, model, [x], tolerance=1e-5)


@on_each_runner
def test_each_way_of_testing_for_nan_counts(run):
    tests = (
        torch.isnan,
        torch.isfinite,
        torch.nansum,
        lambda y: y != y,
        lambda y: F.max_pool2d(y - math.inf, 2) == -math.inf,
        lambda y: y.fmax(y * 0 + 1).nansum(),
    )
    model = Function(lambda x: [test(x.clamp(-1, bound)) for bound, test in enumerate(tests, start=2)])
    x = with_special_values()
    assert_matches_eager(run, by_lower(export(model, x))[0], model, [x])


@on_each_runner
def test_convolutions_neither_drop_nor_spread_a_nan(run):
    model = Function(
        lambda m, x: (m.dense(x).relu().isnan(), m.grouped(x).isnan()),
        dense=nn.Conv2d(8, 4, 3),
        grouped=nn.Conv2d(8, 8, 1, groups=4),
    )
    x = with_special_values().nan_to_num(math.nan, 0, 0)
    assert_matches_eager(run, by_lower(export(seeded(model), x))[0], model, [x])


@on_each_runner
def test_a_nan_reaches_the_test_through_state(run):
    def step(m, x):
        earlier = m.last.nan_to_num(5)
        m.last.copy_(x.relu())
        return earlier

    model = Function(step, last=torch.zeros(2))
    x = torch.tensor([math.nan, 1.0])
    buffer = ptekit.lower(model, (torch.ones(2),)).buffer
    assert run(buffer, [[x], [x]])[1][0].tolist() == [5, 1]
