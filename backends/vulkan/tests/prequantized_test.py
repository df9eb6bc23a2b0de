"""Models that are already quantized, or stored in 16 bits, when they reach ptekit."""

import pytest
import torch
import torch.ao.quantization.fx._decomposed
from torch import nn
from torchao import quantization as ao

import ptekit
from ptekit.exir_ext.pte.files import PteFile
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.flows import by_lower, by_transform_and_lower
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.quantized import TiedDecoder, by_pt2e, by_torchao, small_cnn, token_ids
from ptekit.tests.support.runners import on_each_runner

decomposed = torch.ops.quantized_decomposed
ASYMMETRIC = {"mapping_type": ao.MappingType.ASYMMETRIC}
# Each configuration, with the most bits that a weight may take.
CONFIGS = {
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), 5),
    "asymmetric int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), **ASYMMETRIC), 6),
    "int3": (ao.IntxWeightOnlyConfig(torch.int3, ao.PerAxis(0)), 4.5),
    "int8": (ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0)), 8.5),
    "asymmetric int8": (ao.IntxWeightOnlyConfig(torch.int8, ao.PerAxis(0), **ASYMMETRIC), 9),
    "int8 in groups": (ao.IntxWeightOnlyConfig(torch.int8, ao.PerGroup(32), **ASYMMETRIC), 10),
    "8da4w": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), 5),
    "int8 weights": (ao.Int8WeightOnlyConfig(), 9),
    "int8 weights in groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), 9),
    "int8 throughout": (ao.Int8DynamicActivationInt8WeightConfig(), 9),
}


def stored_bytes(buffer):
    return sum(len(blob) for key, blob in PteFile(buffer).named_data.items() if not key.startswith("ptekit_"))


def assert_fully_delegated(report):
    assert (len(report.partitions), report.cpu_operators) == (1, [])


@on_each_runner
@pytest.mark.parametrize("name", CONFIGS)
def test_torchao_linear(name, run):
    config, bits = CONFIGS[name]
    model, x = by_torchao(seeded(nn.Sequential(nn.Linear(128, 62))), config), randn(2, 3, 128)
    lowered = ptekit.lower(export(model, x, dynamic=[{1: 5}] if name == "8da4w" else None))
    assert_fully_delegated(lowered.report)
    assert stored_bytes(lowered.buffer) < 64 * 128 * bits / 8 + 500
    assert [(each.name, each.error) for each in lowered.report.weights] == [("0.weight", None)]
    assert_matches_eager(run, lowered.buffer, model, (x,))


@on_each_runner
@pytest.mark.parametrize("has_vnni", [False, True])
def test_torchao_int8_matmuls_as_each_processor_traces_them(has_vnni, run, monkeypatch):
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_vnni_supported", lambda: has_vnni)
    monkeypatch.setattr("torchao.kernel.intmm._cpu_is_amx_tile_supported", lambda: False)
    test_torchao_linear("int8 throughout", run)


@on_each_runner
@pytest.mark.parametrize("name", ["int4", "asymmetric int4", "int8 in groups"])
@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])
@pytest.mark.parametrize("on_cpu", ["", "table,mix"])
def test_torchao_decoder(on_cpu, flow, name, run):
    model = by_torchao(TiedDecoder(), CONFIGS[name][0], (nn.Linear, nn.Embedding))
    calls = [(token_ids(50, 2, length),) for length in (3, 6)]
    buffer, _ = flow(export(model, *calls[0], dynamic=[{1: 6}]), nn_module_blocklist=on_cpu)
    assert any(name.startswith("quantized_decomposed::embedding") for name in cpu_kernels(buffer)) == bool(
        on_cpu
    )
    assert_matches_eager(run, buffer, model, *calls)


@on_each_runner
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("per_channel", [False, True])
def test_pt2e_static(per_channel, batch, run):
    program = by_pt2e(small_cnn(), (x := randn(batch, 3, 8, 8),), is_per_channel=per_channel)
    lowered = ptekit.lower(program)
    assert_fully_delegated(lowered.report)
    assert [each.encoding for each in lowered.report.weights] == ["int8"] * 4
    # An average of steps is often a tie, which the order of a sum decides.
    ((result,),), step = run(lowered.buffer, [(x,)]), program.graph.output_node().args[0][0].args[1]
    steps = ((result - program.module()(x)) / step).round().abs()
    assert steps.max() <= 1 and steps.mean() < 0.2


@on_each_runner
def test_pt2e_dynamic_rounds_on_the_cpu(run):
    program = by_pt2e(seeded(nn.Linear(64, 16)), (x := randn(2, 64),), is_per_channel=True, is_dynamic=True)
    lowered = ptekit.lower(program)
    assert [each.encoding for each in lowered.report.weights] == ["int8"]
    assert_matches_eager(run, lowered.buffer, program.module(), (x,))


def integers(*shape, low=-128, high=128, dtype=torch.int8):
    return torch.randint(low, high, shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def per_channel(m, axis=0):
    zeros, (low, high) = getattr(m, "zeros", None), (0, 255) if m.w.dtype == torch.uint8 else (-128, 127)
    return decomposed.dequantize_per_channel(m.w, m.scales, zeros, axis, low, high, m.w.dtype)


F = torch.nn.functional
SCALES = {"scales": randn(8).abs() / 100}
BY_HAND = {
    "cast and scale": (
        lambda m, x: F.linear(x, m.w.float() * m.scales[:, None]),
        (3, 64),
        {"w": integers(8, 64), **SCALES},
    ),
    "cast, outputs second": (
        lambda m, x: x @ m.w.float() * m.scales,
        (3, 64),
        {"w": integers(64, 8), **SCALES},
    ),
    "four bits": (
        lambda m, x: F.linear(x, per_channel(m)),
        (2, 3, 30),
        {"w": integers(8, 30, low=-8, high=8), **SCALES},
    ),
    "unsigned": (
        lambda m, x: F.conv2d(x, per_channel(m), m.scales),
        (2, 4, 5, 5),
        {
            "w": integers(8, 4, 3, 3, low=0, high=256, dtype=torch.uint8),
            "zeros": integers(8, low=0, high=256, dtype=torch.int64),
            **SCALES,
        },
    ),
    "transposed": (
        lambda m, x: F.conv_transpose2d(x, per_channel(m, 1), groups=2),
        (1, 6, 4, 4),
        {"w": integers(6, 8, 2, 2), **SCALES},
    ),
    "scaled by input": (
        lambda m, x: F.conv2d(x, per_channel(m, 1)),
        (1, 8, 4, 4),
        {"w": integers(4, 8, 3, 3), **SCALES},
    ),
    "no layer": (lambda m, x: x + per_channel(m), (8, 20), {"w": integers(8, 20), **SCALES}),
}


@on_each_runner
@pytest.mark.parametrize("name", BY_HAND)
def test_hand_written_dequantization(name, run):
    function, shape, state = BY_HAND[name]
    lowered = ptekit.lower(model := Function(function, **state), (x := randn(*shape),))
    assert_fully_delegated(lowered.report)
    assert len(lowered.report.weights) == 1
    assert_matches_eager(run, lowered.buffer, model, (x,))


def test_an_int8_weight_that_must_be_stored_as_floats_is_noted():
    model = Function(lambda m, x: x * (m.w.float() + 1), w=integers(32, 32))
    (note,) = ptekit.lower(model, (randn(32, 32),)).report.notes
    assert "stored as floats" in note.description


@on_each_runner
def test_fake_quantization_rounds_ties_to_even_and_saturates(run):
    def pair(x):
        grid = (0.5, 3, -128, 127, torch.int8)
        return decomposed.dequantize_per_tensor(decomposed.quantize_per_tensor(x, *grid), *grid), x.round()

    x = torch.tensor([0.25, 0.75, -0.25, -1.25, 0.5, 1.5, -2.5, 0.2500001, 99, -99, 2**22 + 1.5])
    for options in ({}, {"operator_allowlist": "aten.round"}):
        assert_matches_eager(
            run, ptekit.lower(Function(pair), (x,), options=options).buffer, pair, (x,), tolerance=0
        )


@on_each_runner
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("flow", [by_lower, by_transform_and_lower])
@pytest.mark.parametrize("is_image", [False, True])
def test_a_model_in_16_bits(is_image, flow, dtype, run):
    model = (small_cnn() if is_image else TiedDecoder(rows=500)).to(dtype)
    x = randn(2, 3, 8, 8).to(dtype) if is_image else token_ids(500, 2, 3)
    buffer, report = flow(export(model, x))
    assert len(report.partitions) == 1
    assert len(report.cpu_operators) == (dtype == torch.bfloat16) * (1 + is_image)
    assert "where eager rounds to 16 bits" in report.approximations[0].description
    assert stored_bytes(buffer) < 1.1 * sum(each.nbytes for each in model.parameters()) + 1000
    ((result,),) = run(buffer, [(x,)])
    assert result.dtype == dtype
    assert_close(result.float(), model.float()(x.float() if is_image else x), 2 * torch.finfo(dtype).eps)


@on_each_runner
def test_what_16_bits_mean_to_a_model_is_kept(run):
    def function(m, x, y):
        m.total += x
        return (x == 0.1), y.half().float(), m.total * 1, x.max(0).indices

    x, y = torch.tensor([0.1, 0.5, 2]).half(), torch.tensor([1.0001, 70000, 3])
    buffer = ptekit.lower(model := Function(function, total=torch.zeros(3).half()), (x, y)).buffer
    assert_matches_eager(run, buffer, model, (x, y), (x, y), tolerance=0)
