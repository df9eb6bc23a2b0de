"""What each option changes in the program, and that the answers stay eager's."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from ptekit.backends.vulkan.ir import Layout, Tensor
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_lower, by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

LOWEST = torch.finfo(torch.float32).min
# A few roundings to float16's 11 bits.
FP16_TOLERANCE = 5e-3


def tensors(buffer):
    (graph,) = vulkan_graphs(buffer)
    return [result for call in graph.calls for result in call.results if isinstance(result, Tensor)]


@on_each_runner
def test_force_fp16_halves_the_weights_and_is_reported(run):
    model = seeded(nn.Sequential(nn.Conv2d(6, 64, 3), nn.ReLU(), nn.Flatten(), nn.Linear(64 * 9, 50)))
    x = randn(1, 6, 5, 5)
    buffer, report = by_lower(export(model, x), force_fp16=True)
    assert {tensor.dtype for tensor in tensors(buffer)} == {torch.float16}
    assert len(buffer) < 0.6 * len(by_lower(export(model, x))[0])
    assert str(report).count("as force_fp16 asks") == 1
    assert_matches_eager(run, buffer, model, [x], tolerance=FP16_TOLERANCE)


BEYOND_FLOAT16 = {
    "long mean": lambda x: (x + 20).mean(-1),
    "long sum": lambda x: (x + 20).sum(-1) / 1000,
    "layer norm": lambda x: F.layer_norm(x * 300, (4096,)),
    "RMS norm": lambda x: F.rms_norm(x * 300, (4096,)),
    "squares": lambda x: (x * 300).pow(2).mean().sqrt(),
    "mask": lambda x: (x + (x[:, :1] * 0 + 1) * LOWEST).softmax(-1),
    "mask times zero": lambda x: (x + (x > 100).float() * LOWEST).softmax(-1),
    "attention mask": lambda x: F.scaled_dot_product_attention(
        *[x.view(2, 2, 16, 128)] * 3, (x[:, :16] * 0 + 1).view(2, 1, 16, 1) * LOWEST
    ),
    "upsampled sums": lambda x: (
        F.interpolate((x + 20).sum(-1).view(1, 1, 1, 2), (2, 4), mode="bilinear") / 1000
    ),
    "epsilon": lambda x: (x * 0) / (x * 0 + 1e-12) + x,
}


@on_each_runner
@pytest.mark.parametrize("name", BEYOND_FLOAT16)
def test_force_fp16_does_not_overflow(name, run):
    model, x = Function(BEYOND_FLOAT16[name]), randn(2, 4096)
    buffer, report = by_lower(export(model, x), force_fp16=True)
    assert report.cpu_operators == []
    assert_matches_eager(run, buffer, model, [x], tolerance=FP16_TOLERANCE)


@on_each_runner
@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])
@pytest.mark.parametrize(
    ("options", "layout"),
    [
        ({"storage_type_override": "BUFFER"}, Layout.BUFFER),
        ({"storage_type_override": "texture", "memory_layout_override": "width"}, Layout.WIDTH),
        ({"memory_layout_override": "TENSOR_CHANNELS_PACKED"}, Layout.CHANNELS),
    ],
)
def test_overrides_choose_the_layout(options, layout, flow, run):
    model, x = Function(lambda x: (x + x.sigmoid()).exp()), randn(2, 3, 5, 7)
    buffer, _ = flow(export(model, x), **options)
    assert {tensor.layout for tensor in tensors(buffer)} == {layout}
    assert_matches_eager(run, buffer, model, [x])


@on_each_runner
def test_an_override_gives_way_to_an_operator_that_lacks_it(run):
    model, x = seeded(nn.Conv2d(3, 5, 3)), randn(1, 3, 5, 7)
    buffer, report = by_lower(export(model, x), storage_type_override="buffer")
    assert report.cpu_operators == []
    assert_matches_eager(run, buffer, model, [x])


@on_each_runner
def test_without_downcasting_int64_stays_on_the_cpu(run):
    model, x = Function(lambda x: x + x), torch.tensor([2**40, -3])
    buffer, report = by_lower(export(model, x), downcast_64_bit=False)
    assert "downcast_64_bit" in report.cpu_operators[0].reason
    assert_matches_eager(run, buffer, model, [x])


@on_each_runner
@pytest.mark.parametrize(
    "model",
    [
        Function(lambda x: x + 2**40),
        Function(lambda x: (x * 2**40 - x) + 1),
        Function(lambda x: x < 2**32),
        Function(lambda x: (x * 2**40).cumsum(0).float() / 2),
        Function(lambda m, x: (x + m.large) * 2, large=torch.tensor([1, -(2**35)])),
    ],
)
def test_a_value_known_to_be_large_is_not_downcast(model, run):
    x = torch.tensor([5, -3])
    buffer, report = by_lower(export(model, x))
    assert "32 bits" in report.cpu_operators[0].reason
    assert_matches_eager(run, buffer, model, [x])
