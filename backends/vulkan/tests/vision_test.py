"""Deformable convolution, RoI align, antialiased resizing, dynamic padding, and assignment through a mask."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision import ops
from torchvision.models.swin_transformer import SwinTransformerBlock
from torchvision.transforms import v2

import ptekit
from ptekit.backends.vulkan.tests.decompositions_test import lower_fully, written
from ptekit.backends.vulkan.tests.operators_test import as_module
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function, export, randn, seeded
from ptekit.tests.support.runners import (
    cross_checked_runtime,
    needs_vulkan_runtime,
    on_each_runner,
    real_runtime,
)

IMAGES = randn(2, 4, 9, 11)
# Some of these leave the image, miss it, have no area, are reversed, or have samples on its limits.
BOXES = torch.tensor(
    [
        [0, 1.3, 0.7, 7.9, 6.2],
        [1, 0, 0, 12, 6],
        [1, -4, -3, 5, 30],
        [0, -90, -70, 120, 150],
        [0, 20, 20, 25, 25],
        [1, 3, 3, 3, 3],
        [0, 6, 5, 2, 1],
        [1, -2, -2, 4, 10],
        [0, 8, 6, 14, 14],
    ]
)
TOKENS = randn(2, 5, 3)
MASK = torch.tensor([[True, False, False, True, True], [False, False, True, False, False]])


def antialiased(mode, **settings):
    return lambda x: F.interpolate(x, mode=mode, antialias=True, **settings)


def resizes(x):
    settings = [
        {"size": (4, 17)},
        {"size": (9, 3), "align_corners": True},
        {"scale_factor": (1.7, 0.45)},
    ]
    return [antialiased(mode, **each)(x) for mode in ("bilinear", "bicubic") for each in settings]


def aligned_boxes(x, boxes):
    return (
        ops.roi_align(x, boxes, (2, 3)),
        ops.roi_align(x, boxes, 3, 0.5, aligned=True),
        ops.roi_align(x, boxes, (2, 3), sampling_ratio=2, aligned=True),
    )


def assign_rows(y, mask, rows):
    y[mask] = rows


def add_rows(y, mask, rows):
    y[mask] += rows


def update_selected(y, mask):
    y[mask] += 1
    y[y > 1] = y[y > 1].sqrt() * 3
    y[:, mask[0]] = y.cos()[:, mask[0]] - y[:, mask[0]]
    y[~mask] = y[0, 0] + 0
    y[mask[:, 0]] *= 0.5
    y[mask] = F.linear(y[mask].tanh(), y.new_ones(3, 3).triu())


# name: (a module or a function, its inputs). No runtime has a kernel for these.
WITHOUT_KERNELS = {
    "deformable convolution, with a mask": (
        seeded(ops.DeformConv2d(4, 6, 3, padding=1)),
        IMAGES[:1],
        randn(1, 18, 9, 11) * 3,
        randn(1, 9, 9, 11).sigmoid(),
    ),
    "deformable convolution, in groups": (
        seeded(ops.DeformConv2d(4, 6, (2, 3), (2, 1), (0, 2), (1, 2), groups=2, bias=False)),
        IMAGES,
        (randn(2, 48, 4, 11) * 8).round() / 2,
    ),
    "RoI align": (aligned_boxes, IMAGES, BOXES),
    "RoI align, lists of boxes on wide images": (
        lambda x, one, other: ops.roi_align(x, [one, other], (3, 2), sampling_ratio=2),
        randn(2, 3, 9, 80),
        BOXES[:4, 1:].clone(),
        BOXES[4:, 1:] * torch.tensor([6, 1, 6, 1]),
    ),
    "antialiased resizing": (resizes, IMAGES),
}
CASES = {
    **WITHOUT_KERNELS,
    "Resize, of a long axis": (nn.Sequential(v2.Resize((5, 200)), nn.Conv2d(3, 2, 3)), randn(1, 3, 8, 700)),
    "rows through a mask": (written(assign_rows), TOKENS, MASK, randn(4, 3)),
    "elements through a mask": (written(add_rows), TOKENS[..., 0].clone(), MASK, randn(4)),
    "updates through masks": (written(update_selected), TOKENS, MASK),
    "masked_scatter": (
        lambda x, mask, rows: (
            x.masked_scatter(mask[..., None].expand_as(x), rows),
            x.masked_scatter(x > 1, rows),
        ),
        TOKENS,
        MASK,
        randn(5, 3),
    ),
}


@on_each_runner
@pytest.mark.parametrize("name", CASES)
def test_operator(name, run):
    model, *inputs = CASES[name]
    model = as_module(model)
    assert_matches_eager(run, lower_fully(model, *inputs), model, inputs)


@pytest.mark.parametrize("name", WITHOUT_KERNELS)
def test_the_cpu_runs_what_it_has_no_kernel_for(name):
    model, *inputs = CASES[name]
    model = as_module(model)
    lowered = ptekit.lower(export(model, *inputs), options={"operator_allowlist": []})
    assert_matches_eager(real_runtime, lowered.buffer, model, inputs)


def to_multiple(x, mode):
    height, width = x.shape[-2:]
    extra = (8 - width % 8) % 8
    return F.pad(x, (extra // 2, extra - extra // 2, 0, -height % 4), mode)


def same_padding(x):
    total = torch.sym_max((math.ceil(x.shape[-1] / 2) - 1) * 2 + 3 - x.shape[-1], 0)
    return F.max_pool2d(F.pad(x.sin(), (total // 2, total - total // 2), value=-2.0), (1, 3), (1, 2))


DYNAMIC = {
    "constant padding": lambda x: F.avg_pool2d(to_multiple(x.sin(), "constant"), (4, 8)),
    "reflection, and a crop": lambda x: to_multiple(x, "reflect").cumsum(-1)[..., : x.shape[2], :],
    "replication": lambda x: to_multiple(x, "replicate") + 1,
    "TensorFlow's padding": same_padding,
    "padding to a fixed size": lambda x: F.pad(x.long(), (0, 20 - x.shape[3]), value=7),
    "rolls": lambda x: (x.roll((x.shape[2] // 2, -x.shape[2]), (2, 3)), x.roll(-11, 2), x.roll(3)),
    "computed sizes as terms": lambda x: x * (9 - x.shape[2]) + x.shape[2] * x.shape[3] * -30_000,
    "resizing": lambda x: (
        F.interpolate(x, scale_factor=2, mode="bilinear", align_corners=True),
        F.interpolate(x, (4, x.shape[2]), mode="bilinear"),
        F.interpolate(x, (x.shape[3], 6), mode="bicubic"),
    ),
    "a resized mask": lambda x: (
        x[..., :3, :] * F.interpolate(torch.ones(1, 1, *x.shape[2:]), (3, x.shape[3]))
    ),
    "antialiased resizing": lambda x: (
        antialiased("bicubic", size=(7, 4))(x),
        antialiased("bilinear", scale_factor=0.6)(x),
    ),
}


@on_each_runner
@pytest.mark.parametrize("name", DYNAMIC)
def test_dynamic_height_and_width(name, run):
    model = Function(DYNAMIC[name])
    shapes = [{2: torch.export.Dim.DYNAMIC(min=5, max=14), 3: torch.export.Dim.DYNAMIC(min=8, max=19)}]
    lowered = ptekit.lower(model, (IMAGES,), dynamic_shapes=[tuple(shapes)], require_full=True)
    assert len(lowered.report.partitions) == 1
    calls = ([randn(2, 4, 5 + number % 10, 8 + number * 5 % 12) * 3] for number in range(12))
    assert_matches_eager(run, lowered.buffer, model, *calls, [randn(2, 4, 14, 19)])


@on_each_runner
def test_windows_of_a_sequence_that_may_be_shorter_than_one(run):
    model = Function(lambda x: F.pad(x, (0, 0, 0, (8 - x.shape[1] % 8) % 8)).view(1, -1, 32).cumsum(2))
    shapes = [({1: torch.export.Dim("length", min=1, max=40)},)]
    lowered = ptekit.lower(model, (randn(1, 13, 4),), dynamic_shapes=shapes, require_full=True)
    assert_matches_eager(run, lowered.buffer, model, *([randn(1, length, 4)] for length in (1, 8, 9, 40)))


@needs_vulkan_runtime
@pytest.mark.real_vulkan
def test_shifted_windows_of_a_dynamic_image():
    """Runs only with the real runtime, since PyTorch takes many seconds to trace such sizes."""
    model = seeded(SwinTransformerBlock(8, 2, [4, 4], [2, 2]))
    shapes = [{1: torch.export.Dim.DYNAMIC(min=5, max=14), 2: torch.export.Dim.DYNAMIC(min=5, max=13)}]
    lowered = ptekit.lower(
        model, (randn(1, 9, 10, 8),), dynamic_shapes=shapes, require_full=True, options={"exact_gelu": True}
    )
    assert len(lowered.report.partitions) == 1
    calls = ([randn(1, height, width, 8)] for height, width in ((9, 10), (8, 12), (5, 13), (14, 5), (12, 7)))
    assert_matches_eager(cross_checked_runtime, lowered.buffer, model, *calls)


@on_each_runner
def test_sampling_with_dynamic_sizes(run):
    def forward(self, x, boxes):
        features = self.layer(x, self.offsets(x))
        return ops.roi_align(features, boxes, 2), ops.roi_align(features, boxes, 1, sampling_ratio=1)

    layers = {"layer": ops.DeformConv2d(4, 3, 2), "offsets": nn.Conv2d(4, 8, 2)}
    model = seeded(Function(forward, **layers))
    buffer = lower_fully(model, IMAGES, BOXES, dynamic=[{2: 12, 3: 16}, {0: 12}])
    assert_matches_eager(run, buffer, model, [IMAGES, BOXES], [randn(2, 4, 5, 16), BOXES[:3]])


@on_each_runner
def test_a_mask_must_choose_a_position_for_each_row(run):
    model = Function(written(assign_rows))
    buffer = lower_fully(model, TOKENS, MASK, randn(4, 3), dynamic=[{1: 8}, {1: 8}, {0: 9}])
    assert_matches_eager(run, buffer, model, [TOKENS, ~MASK, randn(6, 3)], [TOKENS, MASK, randn(1, 3)])
    with pytest.raises((RuntimeError, ptekit.PtekitError)):
        run(buffer, [[TOKENS, MASK, randn(5, 3)]])


def test_a_layer_beyond_the_limit_is_refused_with_its_line():
    model = Function(lambda self, x, boxes: self.pool(x, boxes), pool=ops.RoIAlign(7, 1.0, -1))
    with pytest.raises(ptekit.PtekitError, match=r"(?s)roi_align.*pool.*the limit is 2\*\*28"):
        ptekit.lower(model, (torch.zeros(1, 256, 2, 400), torch.zeros(1000, 5)))
