"""Quantized programs on the wheel's XNNPACK runtime: which kernels they get, and that those are right."""

import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torchao import quantization as torchao

import ptekit
from ptekit.backends.vulkan import VulkanPartitioner
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.quantized import TiedDecoder, by_pt2e, by_torchao, lower_quantized, token_ids
from ptekit.tests.support.runners import real_runtime

EXACT = 1e-5
# This is about two steps of an int8 that spans the results.
INT8 = 2e-2
IMAGE = randn(1, 3, 16, 16)
STATIC = {
    "quantize": "int8",
    "calibration": [(IMAGE,), (randn(1, 3, 16, 16, seed=1),)],
    "options": {"activations": "int8"},
}


def mlp(width=64):
    return seeded(nn.Sequential(nn.Linear(width, 96), nn.ReLU(), nn.Linear(96, 10, bias=False)))


def residual_cnn():
    """Returns a model with each kind of convolution, a max pool and an add."""

    def forward(m, x):
        x = m.stem(x)
        return m.up((x + m.block(x)).relu())

    stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(), nn.MaxPool2d(2))
    block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(), nn.Conv2d(16, 16, 1))
    return seeded(Function(forward, stem=stem, block=block, up=nn.ConvTranspose2d(16, 8, 2, 2)))


@pytest.fixture
def tensors_in(tmp_path):
    """Returns a function that counts the tensors of each dtype in a program's one delegate."""

    def count(lowered):
        (path,) = lowered.save(tmp_path / "model.pte")
        (delegate,) = ptekit.inspect(path).methods[0].delegates
        # The file and the report must agree on whether anything is approximated.
        assert bool(delegate.facts.approximations) == bool(lowered.report.approximations)
        return delegate.facts.details["tensors"]

    return count


@pytest.mark.parametrize(
    ("scheme", "options", "shape", "stored", "tolerance"),
    [
        ("fp16", {}, (3, 64), "float16", EXACT),
        ("int8", {}, (1, 64), "int8 per channel", EXACT),
        ("int8", {}, (2, 3, 64), "int8 per channel", INT8),
        ("int4", {}, (64,), "int4 in groups", INT8),
        ("int4", {"group_size": 64}, (2, 96), "int4 in groups", INT8),
        ("int4", {"group_size": 128}, (2, 64), "int4 per channel", EXACT),
        ("int4", {"group_size": 16}, (2, 64), "int8 per channel", INT8),
        ("int4", {}, (5, 64), "int8 per channel", INT8),
    ],
)
def test_linear_layers_keep_their_weights_quantized(tensors_in, scheme, options, shape, stored, tolerance):
    x = randn(*shape)
    lowered, reference = lower_quantized(mlp(shape[-1]), (x,), "xnnpack", quantize=scheme, options=options)
    assert tensors_in(lowered)[stored] >= 2
    assert cpu_kernels(lowered.buffer) == []
    assert bool(lowered.report.approximations) == (tolerance == INT8)
    assert_matches_eager(real_runtime, lowered.buffer, reference, [x], tolerance=tolerance)


def test_an_embedding_gathers_first_and_a_tied_head_takes_any_length(tensors_in):
    program = export(TiedDecoder(), token_ids(50, 2, 5), dynamic=[{0: 4, 1: 12}])
    lowered, reference = lower_quantized(program, backend="xnnpack", quantize="int4")
    assert tensors_in(lowered)["int4 in groups"] == 2
    assert cpu_kernels(lowered.buffer) == ["quantized_decomposed::embedding_4bit"]
    calls = [[token_ids(50, *shape)] for shape in ((2, 3), (4, 12))]
    assert_matches_eager(real_runtime, lowered.buffer, reference, *calls, tolerance=INT8)


def test_convolutions_on_floats_get_fp16_weights(tensors_in):
    lowered, reference = lower_quantized(residual_cnn(), (IMAGE,), "xnnpack", quantize="int8")
    assert {(weight.encoding, weight.note[:19]) for weight in lowered.report.weights} == {
        ("fp16", "no int8 kernel fits")
    }
    assert tensors_in(lowered)["float16"] == 4
    assert_matches_eager(real_runtime, lowered.buffer, reference, [IMAGE])


@pytest.mark.parametrize("backends", [["xnnpack"], ["xnnpack", "vulkan"]], ids=["direct", "standard"])
def test_static_int8_has_floats_only_at_its_ends(tensors_in, backends):
    model = residual_cnn()
    with torch.no_grad():
        # The scale of this channel is so small that its bias would overflow an int32.
        model.block[2].weight[3] *= 1e-12
    lowered, reference = lower_quantized(model, (IMAGE,), backends, **STATIC)
    tensors = tensors_in(lowered)
    assert (tensors["float32"], tensors["int8 per channel"]) == (2, 4)
    assert cpu_kernels(lowered.buffer) == []
    assert_matches_eager(real_runtime, lowered.buffer, reference, [IMAGE], tolerance=INT8)


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_pt2e_models_run_in_integers(tensors_in, kind):
    model = seeded(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(14, 6), nn.ReLU()))
    program = by_pt2e(model, (IMAGE,), is_per_channel=True, is_dynamic=kind == "dynamic")
    lowered = ptekit.lower(program, backend="xnnpack")
    tensors = tensors_in(lowered)
    assert tensors["int8 per channel"] == 2 and f"{kind} int8" in tensors
    assert cpu_kernels(lowered.buffer) == []
    assert_matches_eager(real_runtime, lowered.buffer, program.module(), [IMAGE], tolerance=INT8)


def test_torchaos_zero_points_are_kept(tensors_in):
    config = torchao.IntxWeightOnlyConfig(
        weight_dtype=torch.int4, granularity=torchao.PerGroup(32), mapping_type=torchao.MappingType.ASYMMETRIC
    )
    model, x = by_torchao(mlp(), config), randn(2, 64)
    lowered = ptekit.lower(model, (x,), "xnnpack")
    assert tensors_in(lowered)["int4 in groups"] == 2
    assert_matches_eager(real_runtime, lowered.buffer, model, [x], tolerance=INT8)


@pytest.mark.parametrize("others", [[], [XnnpackPartitioner()]], ids=["direct", "standard"])
def test_what_vulkan_leaves_is_never_decoded_on_a_call(others):
    model = seeded(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Linear(14, 6)))
    backends = [VulkanPartitioner(nn_module_blocklist="0,1"), "xnnpack", *others]
    lowered, reference = lower_quantized(model, (IMAGE,), backends, quantize="int8")
    report = lowered.report
    assert cpu_kernels(lowered.buffer) == []
    assert [(each.module, "stored as floats" in each.description) for each in report.notes] == [("0", True)]
    assert [each.module for each in report.approximations] == ["1"]
    assert_matches_eager(real_runtime, lowered.buffer, reference, [IMAGE], tolerance=INT8)


def test_a_layer_that_the_lists_keep_from_xnnpack_is_not_decoded_on_a_call_either():
    x = randn(1, 64)
    options = {"nn_module_blocklist": "0"}
    lowered, reference = lower_quantized(mlp(), (x,), "xnnpack", quantize="int8", options=options)
    assert cpu_kernels(lowered.buffer) == ["aten::addmm"]
    assert_matches_eager(real_runtime, lowered.buffer, reference, [x])


def test_methods_share_a_weight_that_they_use_with_different_kernels():
    model = seeded(nn.Linear(256, 256))
    inputs = {"one": randn(1, 256), "many": randn(4, 256)}
    programs = {name: export(model, x) for name, x in inputs.items()}
    lowered = ptekit.lower(programs, backend="xnnpack", quantize="int8")
    assert lowered.report.size_bytes < 1.5 * model.weight.numel()
    outputs = real_runtime.methods(lowered.buffer, [(name, [x]) for name, x in inputs.items()])
    assert_close(outputs, [model(x) for x in inputs.values()], INT8)


@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_verify_measures_what_int8_kernels_do_to_single_logits_and_sees_a_wrong_bias(tmp_path, kind):
    if kind == "dynamic":
        model, x, settings = seeded(nn.Linear(64, 300)), randn(1, 64), {"quantize": "int4"}
    else:
        model, x, settings = seeded(nn.Conv2d(3, 300, 16)), IMAGE, STATIC
    (path,) = ptekit.lower(model, (x,), "xnnpack", **settings).save(tmp_path / "model.pte")
    calibration = settings.get("calibration")
    assert ptekit.verify(path, model, (x,), calibration=calibration).passed
    with torch.no_grad():
        model.bias[0] += model(x).abs().max() / 4
    assert not ptekit.verify(path, model, (x,), calibration=calibration).passed
