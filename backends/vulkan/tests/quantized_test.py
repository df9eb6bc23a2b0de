"""`quantize`: each file must closely match PyTorch running the same quantized weights."""

import pytest
import torch
from torch import nn

import ptekit
from ptekit.backends.vulkan.kernels import quantized
from ptekit.backends.vulkan.tests.random_int8_programs import rounded
from ptekit.exir_ext.pte.files import PteFile
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import gpu_calls, vulkan_graphs
from ptekit.tests.support.quantized import TiedDecoder, lower_quantized, small_cnn, token_ids
from ptekit.tests.support.runners import on_each_runner

in_each_scheme = pytest.mark.parametrize("scheme", ["int4", "int8", "fp16"])
TINY = {"targets": "tiny@16/64/16384/65535+FLOAT16"}


def check(run, model, *calls, dynamic=None, tolerance=2e-5, **keywords):
    lowered, expected = lower_quantized(export(model, *calls[0], dynamic=dynamic), **keywords)
    assert (len(lowered.report.partitions), lowered.report.cpu_operators) == (1, [])
    assert_matches_eager(run, lowered.buffer, expected, *calls, tolerance=tolerance)
    return lowered


def calls_of(lowered):
    return gpu_calls(*vulkan_graphs(lowered.buffer))


@on_each_runner
@in_each_scheme
@pytest.mark.parametrize(
    ("shape", "outputs", "options"),
    [
        ((1, 64), 32, {}),
        ((2, 5, 64), 12, {"storage_type_override": "buffer"}),
        ((1, 64), 8, {"storage_type_override": "buffer", "group_size": 4}),
        ((37,), 5, {"storage_type_override": "texture"}),
        ((2, 3, 2, 101), 7, {"group_size": 12}),
        ((20, 72), 200, TINY),
    ],
)
def test_linear(shape, outputs, options, scheme, run):
    model = seeded(nn.Linear(shape[-1], outputs, bias=outputs != 8))
    lowered = check(run, model, (randn(*shape),), quantize=scheme, options=options)
    kernel = {"int4": quantized.LINEAR_INT4, "int8": quantized.LINEAR_INT8, "fp16": "aten.linear.default"}
    assert kernel[scheme] in calls_of(lowered)


@on_each_runner
@in_each_scheme
def test_a_matmul_with_a_transposed_weight_and_a_dynamic_length(scheme, run):
    model = Function(
        lambda m, x: torch.addmm(m.b, x.flatten(0, 1), m.w) @ m.v,
        w=randn(64, 40),
        b=randn(40),
        v=randn(40, 6),
    )
    calls = [(randn(*shape, 64),) for shape in ((2, 5), (3, 9), (1, 1))]
    lowered = check(run, model, *calls, dynamic=[{0: 3, 1: 9}], quantize=scheme)
    assert [each.encoding[:4] for each in lowered.report.weights] == [scheme] * 2


@on_each_runner
@in_each_scheme
@pytest.mark.parametrize(("rows", "width", "options"), [(50, 64, {}), (9, 37, {}), (1001, 40, TINY)])
def test_a_table_gives_exactly_its_rows(rows, width, options, scheme, run):
    model = seeded(nn.Embedding(rows, width))
    # The extremes of float16, and a row with no scale.
    model.weight.data[0, :4], model.weight.data[-1] = torch.tensor([65504, -65504, 6e-8, -3e-5]), 0
    calls = [(token_ids(rows, 2, 3),), (token_ids(rows, 2, 7),)]
    check(run, model, *calls, dynamic=[{1: 7}], tolerance=0, quantize=scheme, options=options)


@on_each_runner
@pytest.mark.parametrize(("scheme", "bits"), [("int4", 5), ("int8", 8.5), ("fp16", 16)])
@pytest.mark.parametrize("options", [{}, {"texture_limits": (128, 128, 128)}])
def test_a_tied_weight_is_stored_once(options, scheme, bits, run):
    model = TiedDecoder(rows=1001)
    lowered = check(run, model, (token_ids(1001, 1, 5),), quantize=scheme, options=options)
    assert [each.modules for each in lowered.report.weights] == [("table", "head"), ("mix",)]
    stored = sum(map(len, PteFile(lowered.buffer).named_data.values()))
    assert stored < (1004 + 64) * 64 * bits / 8 + 2000
    assert lowered.report.needs.features == ["16-bit floats"] * (scheme == "fp16")


CONVOLUTIONS = {
    "plain": (nn.Conv2d(8, 12, 3, padding=1), (1, 8, 7, 9), "int8"),
    "odd": (
        nn.Conv2d(3, 5, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), bias=False),
        (1, 3, 9, 8),
        "int8",
    ),
    "pointwise": (nn.Conv2d(16, 8, 1, stride=2), (1, 16, 5, 5), "int8"),
    "batch": (nn.Conv2d(4, 8, 3, stride=2, padding=1), (3, 4, 7, 7), "int8"),
    "grouped": (nn.Conv2d(8, 16, 3, groups=2), (1, 8, 6, 6), "int8"),
    "odd groups": (nn.Conv2d(6, 6, 3, groups=2), (1, 6, 6, 6), "int8"),
    "signal": (nn.Conv1d(6, 8, 5, stride=2), (2, 6, 30), "int8"),
    "wide": (nn.Conv2d(4, 128, 3), (1, 4, 5, 5), "int8"),
    "depthwise": (nn.Conv2d(8, 8, 3, padding=1, groups=8), (1, 8, 6, 6), "fp16"),
    "transposed": (nn.ConvTranspose2d(6, 4, 3, stride=2), (1, 6, 4, 4), "fp16"),
}


@on_each_runner
@pytest.mark.parametrize("scheme", ["int8", "fp16"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, scheme, run):
    layer, shape, smallest = CONVOLUTIONS[name]
    model = seeded(nn.Sequential(layer, nn.LeakyReLU() if name == "odd" else nn.ReLU()))
    (weight,) = check(run, model, (randn(*shape),), quantize=scheme).report.weights
    assert weight.encoding == (smallest if scheme == "int8" else "fp16")
    assert bool(weight.note) == (weight.encoding != scheme)


@on_each_runner
@pytest.mark.parametrize("groups", [1, 2])
def test_an_int8_convolution_is_split_to_fit(groups, run):
    model = seeded(nn.Conv2d(8, 8, 3, padding=1, groups=groups))
    lowered = check(run, model, (randn(1, 8, 14, 13),), quantize="int8", options=TINY)
    assert calls_of(lowered).count(quantized.CONVOLUTION_INT8) > 1


@on_each_runner
def test_a_convolution_of_dynamic_size_gets_float16(run):
    calls = [(randn(batch, 3, 8, 8),) for batch in (2, 3, 1)]
    report = check(run, small_cnn(), *calls, dynamic=[{0: 3}], quantize="int4").report
    assert [each.encoding for each in report.weights] == ["fp16", "fp16", "fp16", "int4"]


@on_each_runner
@pytest.mark.parametrize(("batch", "channels", "groups"), [(1, 8, 1), (2, 3, 1), (1, 8, 2)])
def test_a_convolution_whose_input_alone_is_int8(batch, channels, groups, run):
    conv = seeded(nn.Conv2d(channels, 8, 3, padding=1, groups=groups))
    model = Function(lambda m, x: m.conv(rounded(x, 2**-5, -30)), conv=conv)
    x = randn(batch, channels, 6, 6) + 1
    assert quantized.CONVOLUTION_OF_INT8 in calls_of(check(run, model, (x,), (2 * x,), quantize="int8"))


@on_each_runner
@in_each_scheme
@pytest.mark.parametrize(("length", "options"), [(1, {}), (6, {}), (6, {"storage_type_override": "buffer"})])
def test_with_force_fp16(length, options, scheme, run):
    model, options = TiedDecoder(rows=52), {"force_fp16": True, **options}
    model.mix.weight.data /= 8
    lowered = check(run, model, (token_ids(52, 1, length),), tolerance=1e-2, quantize=scheme, options=options)
    (graph,) = vulkan_graphs(lowered.buffer)
    assert {call.args["x"].dtype for call in graph.calls if "linear" in call.name} == {torch.float16}


@on_each_runner
@in_each_scheme
@pytest.mark.parametrize("modules", ["table", "head,mix", "table,mix,head"])
def test_a_layer_on_the_cpu_keeps_its_quantized_weight(modules, scheme, run, tmp_path):
    model, ids = TiedDecoder(rows=301, width=40), token_ids(301, 2, 3)
    lowered, expected = lower_quantized(
        model, (ids,), quantize=scheme, options={"nn_module_blocklist": modules}
    )
    assert_matches_eager(run, lowered.buffer, expected, (ids,))
    copies = 1 if "table,mix" in modules else 2
    sizes = ptekit.inspect(lowered.save(tmp_path / "m.pte")[0]).sizes
    stored = sizes["CPU weights"] + sizes.get("VulkanBackend data", 0)
    assert stored < copies * sum(each.bytes for each in lowered.report.weights) * 1.1 + 4_000


@on_each_runner
def test_a_quantized_weight_goes_with_its_layer_into_a_later_partition(run):
    model = Function(
        lambda m, x: m.b(m.a(x).atan()), a=seeded(nn.Linear(64, 64)), b=seeded(nn.Linear(64, 64), 1)
    )
    lowered, expected = lower_quantized(model, (x := randn(2, 64),), quantize="int4")
    assert [each.bytes_in for each in lowered.report.partitions] == [x.nbytes] * 2
    assert_matches_eager(run, lowered.buffer, expected, (x,))


@on_each_runner
def test_an_allowed_layer_takes_its_quantized_weight_with_it(run):
    options = {"operator_allowlist": "aten.convolution"}
    check(run, seeded(nn.Conv2d(4, 8, 3)), (randn(1, 4, 5, 5),), quantize="int8", options=options)


def test_the_model_is_left_as_it_was():
    model = small_cnn()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    ptekit.lower(model, (x := randn(1, 3, 8, 8),), quantize="int8", calibration=[(x,)])
    assert all(value.equal(before[name]) for name, value in model.state_dict().items())
