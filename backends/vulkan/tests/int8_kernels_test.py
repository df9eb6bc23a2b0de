"""The int8 kernels, and the floats that take their place, give eager's answers bit for bit."""

import os

import pytest
import torch
import torch.nn.functional as F

import ptekit
from ptekit.backends.vulkan.kernels import int8
from ptekit.backends.vulkan.tests.random_int8_programs import RandomNetwork, random_network, rounded
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner
from ptekit.tests.support.vulkan_drivers import misfits

SEEDS = range(int(os.environ.get("PTEKIT_RANDOM_PROGRAMS", "100")) // 10)
TINY = "tiny@16/64/16384/65535+FLOAT16"
OPTIONS = (
    *({}, {}, {"storage_type_override": "buffer"}, {"targets": "adreno8"}),
    *({"storage_type_override": "texture"}, {"targets": "mali"}, {"targets": TINY}),
)
IMAGE = (1, 8, 7, 9)


def check(run, model, *inputs, dynamic=None, **options):
    """Asserts that a model is delegated whole and is exact. Returns the names of its GPU calls."""
    program = export(model, inputs[0], dynamic=dynamic)
    lowered = ptekit.lower(program, options={"keep_small_partitions": True, **options})
    assert (len(lowered.report.partitions), lowered.report.cpu_operators) == (1, [])
    assert not misfits(lowered.buffer, options.get("targets", "mali"))
    assert_matches_eager(run, lowered.buffer, model, *((x,) for x in inputs), tolerance=0)
    return gpu_calls(*vulkan_graphs(lowered.buffer))


@on_each_runner
@pytest.mark.parametrize("seed", SEEDS)
def test_random_network(seed, run):
    model = random_network(seed)
    options = {"keep_small_partitions": True, **OPTIONS[seed % len(OPTIONS)]}
    lowered = ptekit.lower(model, (model.example,), options=options)
    # A result may be too large to leave a delegate on the tiny target.
    assert not lowered.report.cpu_operators or options["targets"] == TINY
    calls = [(model.example,), (3 * model.example.flip(-1),)]
    assert_matches_eager(run, lowered.buffer, model, *calls, tolerance=0)


def layer(function, shape, *weight_shape, axis=0, **settings):
    """Returns one layer between two roundings, and an input for it."""
    values = (randn(*weight_shape) * 50).clamp(-127, 127).to(torch.int8)
    scales = torch.full((weight_shape[axis],), 2.0**-9)

    def forward(m, x):
        dequantize = torch.ops.quantized_decomposed.dequantize_per_channel
        weight = dequantize(m.values, m.scales, None, axis, -128, 127, torch.int8)
        return rounded(function(rounded(x, 2**-5, 9), weight, **settings), 2**-5, -20)

    return Function(forward, values=values, scales=scales), randn(*shape)


LAYERS = {
    "stem": (int8.CONVOLUTION, layer(F.conv2d, (1, 3, 9, 9), 6, 3, 3, 3, stride=2, padding=1)),
    "strided 1x1": (int8.CONVOLUTION, layer(F.conv2d, IMAGE, 5, 8, 1, 1, stride=2)),
    "groups of 2": (int8.CONVOLUTION, layer(F.conv2d, IMAGE, 8, 2, 3, 3, groups=4)),
    "pointwise": (int8.POINTWISE_CONVOLUTION, layer(F.conv2d, IMAGE, 5, 8, 1, 1)),
    "odd pointwise": (int8.POINTWISE_CONVOLUTION, layer(F.conv2d, (1, 7, 3, 5), 5, 7, 1, 1)),
    "depthwise": (int8.DEPTHWISE_CONVOLUTION, layer(F.conv2d, IMAGE, 8, 1, 5, 5, padding=2, groups=8)),
    "odd depthwise": (int8.DEPTHWISE_CONVOLUTION, layer(F.conv2d, (1, 7, 6, 5), 7, 1, 3, 2, groups=7)),
    "same padding": (int8.CONVOLUTION, layer(F.conv2d, IMAGE, 4, 8, 3, 3, padding="same", dilation=2)),
    "unbatched": (int8.CONVOLUTION, layer(F.conv2d, IMAGE[1:], 4, 8, 3, 3)),
    "transposed": (
        int8.TRANSPOSED_CONVOLUTION,
        layer(F.conv_transpose2d, IMAGE, 8, 3, 2, 2, axis=1, stride=2),
    ),
    "odd transposed": (
        int8.TRANSPOSED_CONVOLUTION,
        layer(F.conv_transpose2d, (1, 3, 4, 5), 3, 8, 3, 3, axis=1),
    ),
    "rows": (int8.LINEAR, layer(F.linear, (7, 12), 9, 12)),
    "one row": (int8.LINEAR_OF_ONE_ROW, layer(F.linear, (1, 300), 9, 300)),
}


@on_each_runner
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_gets_its_kernel(name, run):
    kernel, (model, x) = LAYERS[name]
    calls = [call for call in check(run, model, x) if "view" not in call]
    assert calls == [int8.QUANTIZE, kernel, int8.DEQUANTIZE]


@on_each_runner
def test_a_convolution_goes_without_im2col_where_that_is_at_risk_or_too_large(run):
    at_risk = layer(F.conv2d, (1, 3, 3, 3), 164, 3, 3, 3)
    assert int8.DIRECT_CONVOLUTION in check(run, *at_risk, targets="adreno8")
    large = layer(F.conv2d, (1, 8, 16, 16), 4, 8, 5, 5, padding=2)
    assert int8.DIRECT_CONVOLUTION in check(run, *large, targets=TINY)


IN_FLOATS = {
    "a large batch": (layer(F.conv2d, (5, 8, 5, 5), 8, 8, 3, 3), {}),
    "rows of odd length": (layer(F.linear, (3, 7), 8, 7), {}),
    "a volume": (layer(F.conv3d, (1, 4, 3, 4, 4), 4, 4, 2, 2, 2), {}),
    "a weight beyond a texture": (layer(F.linear, (2, 272), 8, 272), {"targets": TINY}),
    "an image beyond a buffer": (layer(F.conv2d, (1, 4, 16, 16), 80, 4, 1, 1), {"targets": TINY}),
    "rows on an Adreno 8xx": (layer(F.linear, (7, 12), 24, 12), {"targets": "adreno8"}),
}


@on_each_runner
@pytest.mark.parametrize("name", IN_FLOATS)
def test_what_no_kernel_gets_right_is_computed_in_floats(name, run):
    (model, x), options = IN_FLOATS[name]
    # The result itself may be too large to leave the delegate.
    reduced = Function(lambda m, x: m.layer(x).amax(1), layer=model)
    assert not set(check(run, reduced, x, **options)) & set(int8.LAYERS)


@on_each_runner
def test_a_relu6_inside_a_wider_grid_costs_no_call(run):
    def clamped(x, weight):
        return F.relu6(rounded(F.conv2d(x, weight), 2**-5, -20))

    model, x = layer(clamped, IMAGE, 8, 8, 3, 3)
    assert check(run, model, 4 * x) == [int8.QUANTIZE, int8.CONVOLUTION, int8.DEQUANTIZE]


@on_each_runner
@pytest.mark.parametrize(
    ("zero", "taps", "padding", "ceil_mode"),
    [(-128, 2, 0, False), (30, 3, 1, False), (127, 3, 0, True), (0, (2, 3), (1, 0), False), (9, 2, 0, True)],
)
def test_a_max_pool_that_halves_stays_in_int8(zero, taps, padding, ceil_mode, run):
    def pool(x):
        return rounded(F.max_pool2d(rounded(x, 2**-6, zero), taps, 2, padding, 1, ceil_mode), 2**-5, 9)

    images = [2 * randn(1, 8, *size) for size in ((11, 12), (12, 9))]
    calls = check(run, Function(pool), *images, dynamic=[{2: 12, 3: 13}])
    assert set(calls) == {int8.QUANTIZE, int8.DIRECT_CONVOLUTION, int8.DEQUANTIZE}


@on_each_runner
@pytest.mark.parametrize("storage", ["buffer", "width", "channels"])
@pytest.mark.parametrize("shape", [(2, 5, 3, 7), (5, 6, 7), (3, 1, 9)])
def test_each_packing_converts_to_and_from_each_layout(shape, storage, run):
    # A pool takes only textures that are packed by channels.
    in_layout = (lambda x: F.avg_pool2d(x, 1)) if storage == "channels" else torch.abs

    def forward(x):
        signed = rounded(in_layout(x) - 1, 2**-6, 3)
        rectified = rounded(signed.relu(), 2**-5, -100)
        return in_layout(rounded(signed + rectified, 2**-5, 7))

    options = {"storage_type_override": "buffer"} if storage == "buffer" else {}
    if storage == "width":
        options = {"storage_type_override": "texture", "memory_layout_override": "width"}
    assert {int8.ADD, int8.RELU} <= set(check(run, Function(forward), randn(*shape), **options))


@on_each_runner
@pytest.mark.parametrize("kind", ["convolution", "depthwise", "pointwise", "transposed", "residual", "join"])
def test_an_image_may_change_its_size(kind, run):
    model = RandomNetwork(3, (1, 8, 14, 15), ["pointwise", kind])
    images = [randn(1, 8, *size) for size in ((14, 15), (18, 21), (12, 13), (17, 12))]
    assert set(check(run, model, *images, dynamic=[{2: 18, 3: 21}])) & set(int8.LAYERS)


@on_each_runner
def test_rows_may_change_their_number_and_images_theirs(run):
    rows = RandomNetwork(1, (1, 5, 8), ["linear_residual", "linear"])
    calls = check(run, rows, *(randn(1, count, 8) for count in (5, 11, 2, 1)), dynamic=[{1: 11}])
    assert int8.LINEAR in calls
    images = RandomNetwork(1, (2, *IMAGE[1:]), ["residual"])
    check(run, images, *(randn(count, *IMAGE[1:]) for count in (2, 3, 1)), dynamic=[{0: 3}])


@on_each_runner
def test_the_standard_flow_takes_the_same_path(run):
    model = RandomNetwork(0, IMAGE, ["residual", "pointwise"])
    buffer, _ = by_transform_and_lower(export(model, model.example))
    assert int8.ADD in gpu_calls(*vulkan_graphs(buffer))
    assert_matches_eager(run, buffer, model, (model.example,), tolerance=0)
