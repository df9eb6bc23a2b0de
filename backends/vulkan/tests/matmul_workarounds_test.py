"""For the target `adreno8`, no linear layer runs in the work groups that an Adreno 840 gets wrong."""

import pytest
import torch
from torch import nn

import ptekit
from ptekit.backends.vulkan.kernels.matmul import LINEAR, has_wide_groups
from ptekit.backends.vulkan.kernels.quantized import CONVOLUTION_INT8, LINEAR_INT4, LINEAR_INT8
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import export, randn, seeded
from ptekit.tests.support.payloads import vulkan_graphs
from ptekit.tests.support.runners import on_each_runner

MODEL = seeded(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)))


def calls_of(lowered, *names):
    return [call for graph in vulkan_graphs(lowered.buffer) for call in graph.calls if call.name in names]


def has_reliable_work_groups(call):
    """Says whether the runtime chooses work groups for the call that an Adreno 840 gets right."""
    x, outputs = call.args["x"], call.args["weight"].shape[0]
    if call.name == LINEAR_INT4:
        return x.bounds[-2] == 1 or x.dtype == torch.float16
    if call.name == LINEAR_INT8:
        return x.bounds[-2] <= 20 < outputs
    return has_wide_groups(x.shape, outputs)


def lower(program, scheme, **options):
    return ptekit.lower(program, quantize=scheme, options=options)


@on_each_runner
@pytest.mark.parametrize(
    ("scheme", "rows", "dynamic", "kernel"),
    [
        (None, 1, None, LINEAR),
        ("int8", 50, None, LINEAR_INT8),
        ("int8", 50, [{1: 50}], LINEAR),
        ("int4", 1, None, LINEAR_INT4),
        ("int4", 50, None, LINEAR),
        ("int4", 50, [{1: 50}], LINEAR),
    ],
)
def test_linear_layers_are_reliable_with_any_weights(scheme, rows, dynamic, kernel, run):
    x = randn(1, rows, 64)
    program = export(MODEL, x, dynamic=dynamic)
    lowered = lower(program, scheme, targets="adreno8")
    layers = calls_of(lowered, LINEAR, LINEAR_INT4, LINEAR_INT8)
    assert {call.name for call in layers} == {kernel}
    assert all(map(has_reliable_work_groups, layers))
    calls = [[x], [x[:, :7].clone()]] if dynamic else [[x]]
    assert_close(run(lowered.buffer, calls), run(lower(program, scheme).buffer, calls))


def test_int4_keeps_its_kernel_in_float16():
    options = {"targets": "adreno8", "force_fp16": True, "float32_modules": "2"}
    lowered = lower(export(MODEL, randn(1, 50, 64)), "int4", **options)
    layers = calls_of(lowered, LINEAR, LINEAR_INT4)
    assert [call.name for call in layers] == [LINEAR_INT4, LINEAR]
    assert all(map(has_reliable_work_groups, layers))
    assert any("stored in float32" in note.description for note in lowered.report.notes)


@on_each_runner
def test_an_int8_convolution_avoids_the_counts_of_outputs_that_varied(run):
    x = randn(1, 4, 7, 8)
    program = export(seeded(nn.Sequential(nn.Conv2d(4, 176, 3), nn.ReLU())), x)
    lowered = lower(program, "int8", targets="adreno8")
    assert [call.args["weight"].shape[0] for call in calls_of(lowered, CONVOLUTION_INT8)] == [100, 76]
    assert_close(run(lowered.buffer, [[x]]), run(lower(program, "int8").buffer, [[x]]))
