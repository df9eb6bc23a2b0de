"""`activations=int8`: what runs in int8, what that saves, and that the file matches its quantized model."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.vulkan.kernels import int8
from ptekit.backends.vulkan.traffic import bytes_moved
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.quantized import by_pt2e, lower_quantized
from ptekit.tests.support.runners import on_each_runner

IMAGES = [randn(1, 3, 16, 16, seed=seed) for seed in range(4)]
# Two steps of a grid that spans both signs. A value on the edge between steps may take either.
TWO_STEPS = 2 / 127


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def conv(inputs, outputs, size=3, **settings):
    return nn.Conv2d(inputs, outputs, size, padding=size // 2, **settings)


def resnet():
    def block():
        return nn.Sequential(Residual(conv(16, 16), nn.BatchNorm2d(16), nn.ReLU(), conv(16, 16)), nn.ReLU())

    return nn.Sequential(
        conv(3, 16), nn.ReLU(), nn.MaxPool2d(3, 2, 1), *(block() for _ in range(6)), conv(16, 4, 1)
    )


def mobilenet():
    def block():
        return Residual(conv(8, 30, 1), nn.ReLU6(), conv(30, 30, groups=30), nn.ReLU6(), conv(30, 8, 1))

    return nn.Sequential(conv(3, 8), nn.Hardtanh(), block(), block())


def unet():
    def forward(m, x):
        skip = m.down(x)
        return m.up(torch.cat([skip, m.middle(skip)], 1))

    down = nn.Sequential(conv(3, 8), nn.ReLU(), nn.Conv2d(8, 8, 3, padding="same"), nn.ReLU())
    middle = nn.Sequential(nn.MaxPool2d(2), conv(8, 16), nn.ReLU(), nn.ConvTranspose2d(16, 8, 2, 2))
    return Function(
        forward, down=down, middle=middle, up=nn.Sequential(conv(16, 8), nn.ReLU(), conv(8, 4, 1))
    )


def gated():
    return nn.Sequential(
        conv(3, 16), nn.SiLU(), conv(16, 16), nn.ReLU(), nn.AvgPool2d(2), conv(16, 8), nn.SiLU()
    )


def built(make):
    torch.manual_seed(0)
    return make().eval()


def in_int8(model, calibration=IMAGES, dynamic=None, **options):
    """Returns the result of `lower`, and a function that runs the quantized graph in PyTorch."""
    program = export(model, calibration[0], dynamic=dynamic)
    options = {"activations": "int8", "keep_small_partitions": True, **options}
    return lower_quantized(program, quantize="int8", calibration=calibration, options=options)


def calls_of(lowered):
    return [name for graph in vulkan_graphs(lowered.buffer) for name in gpu_calls(graph)]


def share_of_float32_bytes(lowered, model, x):
    def moved(buffer):
        return sum(bytes_moved(call)[0] for graph in vulkan_graphs(buffer) for call in graph.calls)

    return moved(lowered.buffer) / moved(ptekit.lower(model, (x,)).buffer)


@on_each_runner
@pytest.mark.parametrize(("make", "share"), [(resnet, 0.35), (mobilenet, 0.35), (unet, 0.6)])
def test_tensors_stay_in_int8_from_the_input_to_the_output(make, share, run):
    model = built(make)
    lowered, reference = in_int8(model)
    first, *between, last = calls_of(lowered)
    assert (first, last) == (int8.QUANTIZE, int8.DEQUANTIZE)
    assert set(between) <= {*int8.LAYERS, int8.ADD}
    assert {weight.encoding for weight in lowered.report.weights} == {"int8"}
    assert not lowered.report.notes
    assert share_of_float32_bytes(lowered, model, IMAGES[0]) <= share
    unseen = randn(1, 3, 16, 16, seed=9)
    assert_matches_eager(run, lowered.buffer, reference, (unseen,), tolerance=TWO_STEPS)
    assert F.cosine_similarity(reference(unseen)[0].flatten(), model(unseen).flatten(), 0) > 0.999


@on_each_runner
def test_a_perceptron_stays_in_int8(run):
    model = built(
        lambda: nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 5))
    )
    lowered, reference = in_int8(model, [x := randn(12, 8)])
    assert calls_of(lowered) == [int8.QUANTIZE, *[int8.LINEAR] * 3, int8.DEQUANTIZE]
    assert_matches_eager(run, lowered.buffer, reference, (x,), tolerance=TWO_STEPS)


@pytest.mark.parametrize(("make", "batch"), [(gated, 1), (mobilenet, 5)])
def test_what_would_lose_by_int8_stays_in_floats(make, batch):
    model, x = built(make), randn(batch, 3, 16, 16)
    lowered, _ = in_int8(model, [x])
    assert not set(calls_of(lowered)) & set(int8.LAYERS)
    has_warning = any("activations stay in floats" in text for text in lowered.report.warnings)
    assert has_warning == (int8.QUANTIZE not in calls_of(lowered))
    assert share_of_float32_bytes(lowered, model, x) <= 1


@on_each_runner
@pytest.mark.parametrize(
    "options",
    [
        {"force_fp16": True},
        {"module_encodings": "4:float32"},
        {"nn_module_blocklist": "4"},
        {"operator_blocklist": "aten.relu"},
        {"targets": "tiny@16/64/8192/65535+FLOAT16"},
    ],
    ids=str,
)
def test_int8_beside_calls_that_are_kept_out_of_it(options, run):
    model = built(lambda: nn.Sequential(*resnet()[:6], nn.SiLU(), conv(16, 4)))
    lowered, reference = in_int8(model, **options)
    assert set(calls_of(lowered)) & set(int8.LAYERS)
    assert_matches_eager(run, lowered.buffer, reference, (IMAGES[0],), tolerance=TWO_STEPS)


@on_each_runner
@pytest.mark.parametrize("make", [resnet, mobilenet, unet])
def test_a_small_batch_stays_in_int8_image_by_image(make, run):
    model, x = built(make), torch.cat(IMAGES[:3])
    lowered, reference = in_int8(model, [x])
    calls = calls_of(lowered)
    assert calls.count(int8.QUANTIZE) == calls.count(int8.DEQUANTIZE) == 3
    assert share_of_float32_bytes(lowered, model, x) <= 0.25
    assert_matches_eager(run, lowered.buffer, reference, (x,), tolerance=TWO_STEPS)


@on_each_runner
def test_a_batch_that_floats_read_between_int8_layers(run):
    def forward(m, x):
        features = m.first(x)
        return m.second(features + features.sigmoid()), features

    model = built(lambda: Function(forward, first=mobilenet(), second=mobilenet()[2:]))
    lowered, reference = in_int8(model, [x := torch.cat(IMAGES[:2])])
    assert calls_of(lowered).count(int8.DEPTHWISE_CONVOLUTION) == 8
    assert_matches_eager(run, lowered.buffer, reference, (x,), tolerance=TWO_STEPS)


@on_each_runner
def test_images_of_dynamic_size(run):
    lowered, reference = in_int8(built(resnet), dynamic=[{2: 20, 3: 20}])
    assert calls_of(lowered).count(int8.QUANTIZE) == 1
    calls = [(randn(1, 3, *size),) for size in ((20, 20), (13, 18))]
    assert_matches_eager(run, lowered.buffer, reference, *calls, tolerance=TWO_STEPS)


def test_a_tensor_that_calibration_leaves_at_zero_gets_no_grid():
    model = built(lambda: nn.Sequential(nn.ReLU(), mobilenet()))
    _, reference = in_int8(model, [-IMAGES[0].abs()])
    assert not torch.equal(reference(IMAGES[0])[0], reference(IMAGES[1])[0])


@on_each_runner
def test_a_static_model_of_pt2e_takes_the_same_path(run):
    program = by_pt2e(built(lambda: resnet()[:4]), (IMAGES[0],), is_per_channel=True)
    lowered = ptekit.lower(program)
    assert set(calls_of(lowered)[1:-1]) <= {*int8.LAYERS, int8.ADD}
    assert_matches_eager(run, lowered.buffer, program.module(), (IMAGES[0],), tolerance=TWO_STEPS)
