"""Weights whose channels differ so much in scale that float16 cannot hold them all."""

import pytest
import torch
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.runners import on_each_runner


def with_scaled_rows(layer, factor):
    for weight in seeded(layer).parameters():
        weight.data[: len(weight) // 2] *= factor
    return layer


def tiny_columns():
    model = Function(lambda m, x: m.layer(x * m.scales), layer=nn.Linear(32, 8), scales=torch.ones(32))
    seeded(model.layer).weight.data[:, :16] *= 1e-8
    model.scales[:16] = 1e8
    return model


def tiny_bias():
    layer = seeded(nn.Conv2d(4, 8, 1))
    layer.weight.data[0] = 0
    layer.bias.data[0] = 1e-8
    return layer


# name: (makes the model, its input)
CASES = {
    "tiny rows": (lambda: with_scaled_rows(nn.Linear(32, 8), 1e-8), randn(6, 32)),
    "huge rows": (lambda: with_scaled_rows(nn.Linear(32, 8), 1e6), randn(6, 32)),
    "tiny filters": (lambda: with_scaled_rows(nn.Conv2d(4, 8, 3), 1e-8), randn(1, 4, 5, 5)),
    "tiny columns": (tiny_columns, randn(6, 32)),
    "a tiny bias": (tiny_bias, randn(1, 4, 5, 5)),
}


def assert_each_channel_is_close(actual, expected, tolerance):
    actual, expected = (x.detach().float().transpose(0, 1).flatten(1) for x in (actual, expected))
    errors = (actual - expected).abs().amax(1) / expected.abs().amax(1)
    assert errors.max() < tolerance


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_a_bfloat16_model_keeps_every_channel(name, run):
    make, x = CASES[name]
    model, x = make().bfloat16().eval(), x.bfloat16()
    ((result,),) = run(ptekit.lower(model, (x,)).buffer, [(x,)])
    assert_each_channel_is_close(result, model.float()(x.float()), 2**-7)


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_quantizing_to_fp16_keeps_every_channel(name, run):
    make, x = CASES[name]
    model = make().eval()
    ((result,),) = run(ptekit.lower(model, (x,), quantize="fp16").buffer, [(x,)])
    assert_each_channel_is_close(result, model(x), 2e-3)


@on_each_runner
@pytest.mark.parametrize(("scheme", "tolerance"), [(None, 1e-2), ("int8", 2e-2), ("int4", 0.3)])
@pytest.mark.parametrize("name", ["tiny rows", "huge rows"])
def test_force_fp16_keeps_every_output_with_any_weights(name, scheme, tolerance, run):
    make, x = CASES[name]
    model = make().eval()
    lowered = ptekit.lower(model, (x,), options={"force_fp16": True}, quantize=scheme)
    assert_each_channel_is_close(run(lowered.buffer, [(x,)])[0][0], model(x), tolerance)


@on_each_runner
@pytest.mark.parametrize("has_bias", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU6, nn.SiLU])
def test_the_convolutions_of_mobile_networks_in_fp16(activation, has_bias, run):
    layers = [nn.Conv2d(8, 16, 1, bias=has_bias)]
    for size, stride in ((3, 1), (3, 2), (5, 1), (5, 2)):
        layers += [activation(), nn.Conv2d(16, 16, size, stride, size // 2, groups=16, bias=has_bias)]
    model = seeded(nn.Sequential(*layers, activation(), nn.Conv2d(16, 8, 1, bias=has_bias)))
    x = randn(1, 8, 14, 14)
    lowered = ptekit.lower(model, (x,), options={"force_fp16": True, "fp16_error_budget": 1})
    assert not lowered.report.notes
    assert_matches_eager(run, lowered.buffer, model, (x,), tolerance=1e-2)
