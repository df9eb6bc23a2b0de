"""Non-maximum suppression gives torchvision's answer, with ExecuTorch's own kernels."""

import pytest
import torch
from torchvision.ops import batched_nms, nms

import ptekit
from ptekit.tests.support.compare import assert_matches_eager
from ptekit.tests.support.models import Function
from ptekit.tests.support.runners import on_each_runner, real_runtime

pytestmark = pytest.mark.filterwarnings("ignore:`create_unbacked_symint`")


def scattered(count, seed=0):
    """Returns boxes of which many overlap, scores of which many are equal, and classes."""
    generator = torch.Generator().manual_seed(seed)
    corners = torch.rand(count, 2, generator=generator) * 100 - 10
    boxes = torch.cat([corners, corners + torch.rand(count, 2, generator=generator) * 40], 1)
    scores = torch.randint(50, (count,), generator=generator) / 50
    return boxes, scores, torch.randint(3, (count,), generator=generator)


def chain(count):
    """Returns boxes that each overlap only their neighbours, so that the first decides on the last."""
    left = torch.arange(count) * 4.0
    return torch.stack([left, left * 0, left + 10, left * 0 + 10], 1), -left


@on_each_runner
@pytest.mark.parametrize("is_traced_already", [False, True])
def test_every_kind_of_box(is_traced_already, run):
    model = Function(lambda boxes, scores: nms(boxes, scores, 0.3))
    boxes, scores, _ = scattered(300)
    odd_scores = scores.clone()
    odd_scores[:6] = torch.tensor([torch.nan, -torch.inf, torch.inf, -torch.inf, torch.nan, -1e30])
    # The overlap of the first two is 0.3 as float32 rounds it, which is above 0.3.
    at_threshold = torch.cat([torch.tensor([[0.0, 0, 10, 1], [0, 0, 3, 1]]), boxes[2:] + 100])
    calls = [
        (boxes, scores),
        chain(300),
        (boxes, odd_scores),
        (at_threshold, scores),
        (boxes[:1].expand(300, 4).contiguous(), scores),
        (boxes * 0, scores),
    ]
    source = [torch.export.export(model, calls[0])] if is_traced_already else [model, calls[0]]
    assert_matches_eager(run, ptekit.lower(*source).buffer, model, *calls)


def detect(boxes, scores, classes):
    confident = scores > 0.5
    boxes, scores, classes = boxes[confident], scores[confident], classes[confident]
    kept = batched_nms(boxes, scores, classes, 0.4)[:50]
    return boxes[kept] / 2, scores[kept], classes[kept]


@on_each_runner
def test_classes_after_a_threshold(run):
    boxes, scores, classes = scattered(1200)
    # Above 1,000 boxes torchvision takes another path, which promises no order among equal scores.
    distinct = 1 + torch.randperm(1200, generator=torch.Generator().manual_seed(0)) / 1200
    only_one = (scores * 0).index_fill(0, torch.tensor([7]), 1)
    calls = [(boxes, each, classes) for each in (scores * 0.55, scores * 0, only_one, distinct)]
    model = Function(detect)
    assert_matches_eager(run, ptekit.lower(model, calls[0]).buffer, model, *calls)


def test_too_many_boxes_are_refused():
    boxes, scores, _ = scattered(70_000)
    program = torch.export.export(Function(lambda *inputs: nms(*inputs, 0.5)), (boxes, scores))
    with pytest.raises(ptekit.PtekitError, match=r"up to 65,536 boxes, and .* may get 70,000"):
        ptekit.lower(program)


def test_no_boxes_at_all():
    model, inputs = Function(lambda boxes, scores: nms(boxes, scores, 0.3)), scattered(0)[:2]
    assert_matches_eager(real_runtime, ptekit.lower(model, inputs).buffer, model, inputs)
