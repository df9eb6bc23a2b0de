"""Calls that exceed a limit stay in the delegate, in pieces, and masks need no optional feature."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.backends.vulkan.tests.operators_test import as_module
from ptekit.backends.vulkan.tests.random_programs import TINY
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.flows import FLOWS, through_each_flow
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.payloads import cpu_kernels, gpu_calls, vulkan_graphs
from ptekit.tests.support.runners import on_each_runner, simulate
from ptekit.tests.support.vulkan_drivers import misfits

ROOMY = "roomy@65536/65536/4294967295/2147483647+FLOAT16"


def tied(m, tokens):
    return F.linear(m.table(tokens).tanh(), m.table.weight).softmax(-1)


def attend(x):
    return F.scaled_dot_product_attention(x.tanh(), x.cos(), x, is_causal=True, scale=0.5)


TOKENS = torch.tensor([[0, 127, 128, 299, 255, 256]])
# Each case is too large for TINY. The last number, if there is one, is an axis that is also tried as dynamic.
CASES = {
    "long convolution": (
        nn.Sequential(nn.Conv1d(1, 4, 5, 2, 3), nn.ReLU(), nn.Conv1d(4, 3, 3)),
        (1, 1, 61),
        2,
    ),
    "padding beyond the window": (nn.Conv2d(2, 3, 1, 2, 3), (1, 2, 15, 14), 3),
    "many channels": (nn.Sequential(nn.Conv2d(70, 66, 3, padding=1), nn.Hardtanh(-3, 5)), (1, 70, 3, 3)),
    "depthwise": (nn.Conv2d(53, 53, 3, 2, 1, groups=53), (1, 53, 14, 5), 2),
    "grouped": (nn.Conv2d(56, 112, 3, groups=7), (1, 56, 3, 4)),
    "transposed": (nn.ConvTranspose2d(3, 2, (5, 1), (2, 3), (3, 0), (1, 2)), (1, 3, 15, 6), 2),
    "batch of images": (nn.Conv2d(3, 4, 3, 2, 1), (7, 3, 6, 5), 0),
    "max pool": (nn.MaxPool2d(3, 2, 1, ceil_mode=True), (1, 50, 30, 4), 2),
    "average pool": (nn.AvgPool2d(3, 2, 1), (1, 2, 4, 30), 3),
    "average pool, not counting padding": (nn.AvgPool2d(3, 2, 1, True, False), (1, 2, 4, 30)),
    "upsampling": (nn.Upsample((17, 30), mode="bilinear"), (1, 2, 5, 13)),
    "upsampling by the corners": (nn.Upsample((3, 30), mode="bilinear", align_corners=True), (1, 2, 5, 13)),
    "pixel shuffle": (nn.PixelShuffle(2), (1, 24, 10, 10)),
    "padding": (lambda x: F.pad(x, (3, -2, 0, 1), value=2), (14, 60), 1),
    "softmax": (lambda x: x.softmax(-1), (14, 60), 1),
    "mean": (lambda x: x.mean((1, 2)) + x.amin((1, 2)), (2, 30, 14), 1),
    "norms": (nn.Sequential(nn.LayerNorm(60), nn.RMSNorm(60)), (40, 60), 0),
    "wide linear": (nn.Linear(100, 200), (3, 100), 0),
    "matmuls": (lambda x: x.mT @ x.tanh(), (2, 70, 20), 1),
    "attention, many heads": (attend, (2, 8, 5, 4)),
    "attention, many keys": (attend, (1, 2, 30, 4), 2),
    "masks": (lambda x: torch.where((x > 0).T & (x < 1).T, x.T, -x.T), (30, 60), 0),
    "slices": (lambda x: torch.cat([x.sin(), x], 1).flip(1)[1::2, 7:-3], (10, 200), 0),
}


def lowered_whole(*model_and_inputs, dynamic_shapes=None, **options):
    lowered = ptekit.lower(
        *model_and_inputs, dynamic_shapes=dynamic_shapes, options=options, require_full=True
    )
    assert len(lowered.report.partitions) == 1
    # Only reading back a whole output, and the concatenation before that, may take too many work groups.
    beyond = misfits(lowered.buffer, options.get("targets", "adreno6"))
    assert all("work groups" in text for text in beyond), beyond
    return lowered.buffer


def count_calls(buffer):
    return len(gpu_calls(*vulkan_graphs(buffer)))


@on_each_runner
@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
@pytest.mark.parametrize("case", CASES)
def test_in_pieces(case, half, run):
    model, x = as_module(CASES[case][0]), randn(*CASES[case][1])
    program = export(model, x)
    buffer = lowered_whole(program, targets=TINY, force_fp16=half)
    assert count_calls(buffer) > count_calls(lowered_whole(program, targets=ROOMY, force_fp16=half))
    assert_matches_eager(run, buffer, model, [x], tolerance=1e-2 if half else 1e-5)


@on_each_runner
@pytest.mark.parametrize("case", [case for case in CASES if len(CASES[case]) == 3])
def test_in_pieces_along_a_dynamic_axis(case, run):
    model, shape, axis = CASES[case]
    model, x = as_module(model), randn(*shape)
    dims = torch.export.ShapesCollection()
    dims[x] = {axis: torch.export.Dim.AUTO(max=shape[axis])}
    buffer = lowered_whole(model, (x,), dynamic_shapes=dims, targets=TINY)
    lengths = (shape[axis], max(shape[axis] // 2 + 1, 2), shape[axis] - 1, max(shape[axis] // 4, 3))
    assert_matches_eager(run, buffer, model, *([x.narrow(axis, 0, size) * size / 50] for size in lengths))


@on_each_runner
@pytest.mark.parametrize("half", [False, True], ids=["float32", "float16"])
def test_a_tied_table_is_stored_once(half, run):
    model = seeded(Function(tied, table=nn.Embedding(300, 16)))
    lowered = ptekit.lower(model, (TOKENS,), options={"targets": TINY, "force_fp16": half}, require_full=True)
    (graph,) = vulkan_graphs(lowered.buffer)
    tables = [call.args["table"].shape for call in graph.calls if "table" in call.args]
    assert max(rows for rows, _ in tables) == (32 if half else 128)
    row = model.table.weight[200].detach().to(torch.float16 if half else torch.float32)
    assert lowered.buffer.count(row.numpy().tobytes()) == 1
    assert_matches_eager(run, lowered.buffer, model, [TOKENS], tolerance=1e-2 if half else 1e-5)


@on_each_runner
def test_an_infinity_in_a_table_spoils_no_other_row(run):
    model = seeded(nn.Embedding(300, 16))
    model.weight.data[128 + 127] = torch.inf
    assert_matches_eager(
        run, ptekit.lower(model, (TOKENS,), options={"targets": TINY}).buffer, model, [TOKENS]
    )


@on_each_runner
@through_each_flow
def test_the_default_splits_long_audio(flow, run):
    model, x = (
        seeded(nn.Sequential(nn.Conv1d(1, 4, 10, 5), nn.Tanh(), nn.Conv1d(4, 4, 3, 2))),
        randn(1, 1, 16_000),
    )
    buffer, report = flow(export(model, x))
    assert (len(report.partitions), report.cpu_operators, misfits(buffer, "powervr")) == (1, [], [])
    assert_matches_eager(run, buffer, model, [x])


def test_what_fits_is_left_alone():
    program = export(
        seeded(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(288, 5))), randn(1, 3, 8, 8)
    )
    default, roomy = (
        vulkan_graphs(lowered_whole(program, **options)) for options in ({}, {"targets": ROOMY})
    )
    assert gpu_calls(*default) == gpu_calls(*roomy)


MASKS = {
    "in and out": lambda x, mask: (mask & (x > 0), x.masked_fill(mask, 2)),
    "as numbers": lambda x, mask: x * mask + mask.long(),
    "gathered": lambda x, mask: mask.flip(1).index_select(0, torch.tensor([1, 1, 0])),
    "of rank 5": lambda x, mask: torch.where((x[:, None, None, None] > x[:, None]) | mask, x, 3).sum(1),
    "negative indices": lambda x, mask: x[mask.long() - 1],
}


@on_each_runner
@pytest.mark.parametrize("case", MASKS)
def test_masks_need_no_8_bit_storage(case, run):
    model, inputs = Function(MASKS[case]), (randn(3, 5), randn(3, 5, seed=1) > 0)
    lowered = ptekit.lower(export(model, *inputs, dynamic=[{0: 9}] * 2), require_full=True)
    assert lowered.report.needs.features == []
    longer = randn(7, 5), randn(7, 5, seed=1) > 0
    assert_matches_eager(run, lowered.buffer, model, inputs, longer)


@on_each_runner
@pytest.mark.parametrize(
    ("function", "shape", "targets", "cause"),
    [
        (lambda x: (x.sin() > 0).transpose(0, 1), (2, 2, 2, 2, 2), None, "needs 8-bit storage"),
        (lambda x: x.sin().expand(60, 300).cos(), (1, 300), TINY, "binds a buffer of 72000 bytes"),
    ],
)
def test_what_cannot_leave_a_delegate_is_made_on_the_cpu(function, shape, targets, cause, run):
    model, x = Function(function), randn(*shape)
    lowered = ptekit.lower(model, (x,), options={"targets": targets})
    assert [cause in each.reason for each in lowered.report.cpu_operators] == [True, True]
    assert lowered.report.partitions[0].operators == {"aten.sin.default": 1}
    assert_matches_eager(run, lowered.buffer, model, [x])


@pytest.mark.parametrize("flow", FLOWS[:2])
def test_a_layer_that_cannot_leave_a_delegate_is_decomposed_for_the_cpu(flow):
    model, x = seeded(nn.Linear(8, 300)), randn(60, 8)
    buffer, _ = flow(export(model, x), targets=TINY)
    assert "aten::addmm" in cpu_kernels(buffer)
    assert_matches_eager(simulate, buffer, model, [x])


def test_too_many_work_groups_are_reported():
    report = ptekit.lower(Function(torch.sin), (randn(5000),), options={"targets": TINY}).report
    assert "output 0 dispatches 79 work groups, and the limit is 32" in report.warnings[0]
