"""Parts of models that people ship. Each is right, in one partition, with nothing on the CPU."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, randn, seeded
from ptekit.tests.support.runners import on_each_runner

SMALL_TEXTURES = {"texture_limits": (2048, 2048, 2048)}


def fully_delegated(model, inputs, **options):
    lowered = ptekit.lower(model, inputs, options=options, require_full=True)
    assert len(lowered.report.partitions) == 1
    return lowered


def decode_boxes(x):
    y = x.sigmoid()
    y[..., 0:2] = y[..., 0:2] * 2 - 0.5
    return y


def box_distributions(m, x):
    return m.conv(x.view(1, 4, 16, 2100).transpose(2, 1).softmax(1))


PARTS = {
    "style transfer": lambda: (
        nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.InstanceNorm2d(8, affine=True)),
        (randn(1, 3, 720, 1280),),
        {},
    ),
    "a detector's head": lambda: (
        Function(
            lambda m, x: box_distributions(m, m.stem(x)), stem=nn.Conv2d(8, 64, 1), conv=nn.Conv2d(16, 1, 1)
        ),
        (randn(1, 8, 42, 50),),
        SMALL_TEXTURES,
    ),
    "warping": lambda: (
        Function(lambda x, grid: F.grid_sample(x, grid, align_corners=False)),
        (randn(1, 8, 9, 9), randn(1, 7, 6, 2)),
        {},
    ),
    "boxes written in place": lambda: (Function(decode_boxes), (randn(1, 3, 5, 9),), {}),
}


@on_each_runner
@pytest.mark.parametrize("name", PARTS)
def test_a_part(name, run):
    model, inputs, options = PARTS[name]()
    assert_matches_eager(run, fully_delegated(seeded(model), inputs, **options).buffer, model, inputs)


def test_a_wide_head_is_stored_in_fp16_within_small_textures():
    lowered = fully_delegated(
        nn.Linear(576, 49152).eval(), (randn(1, 576),), force_fp16=True, **SMALL_TEXTURES
    )
    assert len(lowered.buffer) < 576 * 49152 * 2.05


@on_each_runner
def test_a_tied_weight_is_stored_once_though_its_matmul_is_scaled(run):
    model = Function(
        lambda m, ids: F.linear(m.table(ids), m.table.weight) * 0.125, table=nn.Embedding(2000, 64)
    )
    inputs = (torch.tensor([[3, 1999, 0]]),)
    lowered = fully_delegated(seeded(model), inputs)
    assert len(lowered.buffer) < 2000 * 64 * 4 * 1.1
    assert_matches_eager(run, lowered.buffer, model, inputs)


def test_a_window_mask_is_made_at_export():
    def masked(x):
        regions = torch.zeros(x.shape[-2:])
        regions[:2, 1:], regions[2:, :3] = 1, 2
        differences = regions.unsqueeze(1) - regions.unsqueeze(2)
        return x + differences.masked_fill(differences != 0, -100.0)

    (partition,) = fully_delegated(Function(masked), (randn(4, 4, 4),)).report.partitions
    assert partition.operators == {"aten.add.Tensor": 1}
