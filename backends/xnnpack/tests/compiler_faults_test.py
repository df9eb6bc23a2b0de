"""Models that crash or give wrong results if ExecuTorch's XNNPACK compiler gets them as they are."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.quantized import lower_quantized
from ptekit.tests.support.runners import real_runtime

ROWS = randn(4, 4)
IMAGE = randn(1, 4, 4, 4)
# Each has a model's input, its function, and the kernel that must run on the CPU, if any.
CASES = {
    "bias read again": (ROWS, lambda m, x: m.linear(x) * m.linear.bias, None),
    "weight read again": (ROWS, lambda m, x: x @ m.matrix * m.matrix, None),
    "filter read again": (IMAGE, lambda m, x: m.conv(x) * m.conv.weight, None),
    "tied transposed filter": (IMAGE, lambda m, x: F.conv_transpose2d(m.conv(x), m.conv.weight), None),
    "output and its clone": (ROWS, lambda m, x: ((y := x.relu()), y.clone()), None),
    "scalar and its clone": (ROWS[0, 0], lambda m, x: ((y := x.abs()), y.clone()), None),
    "alpha": (ROWS, lambda m, x: torch.addmm(m.linear.bias, x, m.matrix, alpha=2), "addmm"),
    "beta": (ROWS, lambda m, x: torch.addmm(m.linear.bias, x, m.matrix, beta=2), "addmm"),
    "bias with rows": (ROWS, lambda m, x: torch.addmm(m.matrix, x, m.linear.weight), "addmm"),
    "softmax of an image": (IMAGE, lambda m, x: m.conv(x).relu().softmax(-1), "_softmax"),
    "softmax of attention": (IMAGE, lambda m, x: x.relu().softmax(-1), None),
    "inexact scale": (IMAGE, lambda m, x: resized(x, 1.6), "upsample_bilinear2d"),
    "exact scale": (IMAGE, lambda m, x: resized(x, 1.5), None),
    "divisor": (IMAGE, lambda m, x: F.avg_pool2d(x, 3, 1, 1, False, False, 9), "avg_pool2d"),
    "wide output padding": (IMAGE, lambda m, x: m.dilated(x), "convolution"),
    "norm after groups": (IMAGE, lambda m, x: m.grouped(x), "_native_batch_norm_legit_no_training"),
    "constant image": (IMAGE, lambda m, x: m.conv(m.image) * x, "convolution"),
    "pool without a batch": (IMAGE[0], lambda m, x: F.avg_pool2d(x, 2), "avg_pool2d"),
}


def resized(x, factor):
    return F.interpolate(x, scale_factor=factor, mode="bilinear")


def model_of(function):
    parts = {
        "matrix": torch.empty(4, 4),
        "image": torch.empty(1, 4, 4, 4),
        "linear": nn.Linear(4, 4),
        "conv": nn.Conv2d(4, 4, 1),
        "dilated": nn.ConvTranspose2d(4, 4, 2, output_padding=1, dilation=2),
        "grouped": nn.Sequential(nn.ConvTranspose2d(4, 4, 2, groups=2), nn.BatchNorm2d(4)),
    }
    return seeded(Function(function, **parts))


@pytest.mark.parametrize("case", CASES)
def test_the_result_is_eagers(case):
    x, function, kernel = CASES[case]
    model = model_of(function)
    buffer = ptekit.lower(model, (x,), "xnnpack").buffer
    assert cpu_kernels(buffer) == ([f"aten::{kernel}"] if kernel else [])
    assert_matches_eager(real_runtime, buffer, model, [x])


@pytest.mark.parametrize("case", ["bias read again", "tied transposed filter", "softmax of an image"])
def test_so_it_is_in_the_standard_flow(case):
    x, function, _ = CASES[case]
    model = model_of(function)
    # A backend after XNNPACK brings the standard flow, and this one takes none of what is left.
    lowered = ptekit.lower(model, (x,), ["xnnpack", "demo"])
    assert_matches_eager(real_runtime, lowered.buffer, model, [x])


def test_a_quantized_layers_bias_may_be_read_again():
    x, function, _ = CASES["bias read again"]
    lowered, reference = lower_quantized(model_of(function), (x,), "xnnpack", quantize="fp16")
    assert_matches_eager(real_runtime, lowered.buffer, reference, [x])
