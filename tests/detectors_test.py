"""torchvision's detectors give the library's own detections, and a long `topk` stays on the GPU."""

import json
from collections import OrderedDict

import pytest
import torch
from PIL import Image
from skimage import data
from torch import nn
from torchvision.models import detection
from torchvision.models.detection.anchor_utils import AnchorGenerator, DefaultBoxGenerator

import ptekit
from ptekit.frontend.execution.detections import DETECTION_AGREEMENT, in_order_of
from ptekit.frontend.execution.results import run_on_files
from ptekit.frontend.sources.models.detector_weights import scale_like_trained
from ptekit.frontend.sources.models.loading import load_model
from ptekit.tests.support.compare import assert_close, assert_matches_eager
from ptekit.tests.support.detectors import photo
from ptekit.tests.support.models import Function, export, randn
from ptekit.tests.support.runners import on_each_runner

SIZE = (60, 90)
PHOTOS = [photo(name, SIZE) for name in ("astronaut", "coffee")]


class Pyramid(nn.Module):
    out_channels = 32

    def __init__(self):
        super().__init__()
        self.fine = nn.Conv2d(3, 32, 4, stride=4)
        self.coarse = nn.Conv2d(32, 32, 3, stride=2, padding=1)

    def forward(self, x):
        fine = self.fine(x).tanh()
        return OrderedDict(fine=fine, coarse=self.coarse(fine).tanh())


def small(family):
    torch.manual_seed(0)
    settings = {"num_classes": 7, "detections_per_img": 100, "topk_candidates": 150}
    if family == "ssd":
        backbone = Pyramid()
        backbone.out_channels = [32, 32]
        model = detection.ssd.SSD(backbone, DefaultBoxGenerator([[2], [2]]), (48, 48), **settings)
    else:
        sizes = ((16, 20), (32, 40)) if family == "retinanet" else ((4,), (8,))
        settings |= {
            "anchor_generator": AnchorGenerator(sizes, ((1.0,),) * 2),
            "min_size": 50,
            "max_size": 80,
        }
        model = (detection.RetinaNet if family == "retinanet" else detection.FCOS)(Pyramid(), **settings)
    scale_like_trained(model)
    return model


def from_library(model, image):
    with torch.no_grad():
        (found,) = model(list(image))
    return [found[key][None] for key in ("boxes", "scores", "labels")]


@on_each_runner
@pytest.mark.parametrize("family", ["ssd", "retinanet", "fcos"])
def test_detections_are_the_librarys(family, run):
    model = small(family)
    lowered = ptekit.lower(model, (PHOTOS[0],))
    assert len(lowered.report.partitions) == 1
    assert all("CPU" in operator.reason for operator in lowered.report.cpu_operators)
    for image, outputs in zip(PHOTOS, run(lowered.buffer, [[image] for image in PHOTOS]), strict=True):
        expected = from_library(model, image)
        count = expected[1].shape[1]
        assert_close(in_order_of(expected, [output[:, :count] for output in outputs]), expected, 1e-4)
        boxes, scores, labels = (output[:, count:] for output in outputs)
        assert not boxes.any() and not scores.any() and (labels == -1).all()
    # Suppression matters on these photos.
    model.nms_thresh = 1.0
    assert not from_library(model, image)[1].equal(expected[1])


def test_run_and_verify_take_a_photo(tmp_path):
    model = small("ssd")
    model.score_thresh = 0.7
    Image.fromarray(data.coffee()).save(tmp_path / "coffee.png")
    example = (photo("astronaut", (48, 48)),)
    resize = {"step": "resize", "height": 48, "width": 48, "resizer": "torch-float", "antialias": False}
    lowered = ptekit.lower(model, example, preprocessing={"steps": [resize]}, labels=list("-abcdef"))
    lowered.save(tmp_path / "m.pte")

    with ptekit.load(tmp_path / "m.pte") as program:
        results = run_on_files(program, None, [tmp_path / "coffee.png"])
    found = json.loads(json.dumps(results.as_dict()))["calls"][0]["detections"]
    boxes, _, labels = from_library(model, photo("coffee"))
    assert 0 < len(found) < model.detections_per_img
    assert [each["label"] for each in found] == ["-abcdef"[label] for label in labels[0]]
    assert_close(torch.tensor([each["box"] for each in found]), boxes[0], 1e-4)

    result = ptekit.verify(tmp_path / "m.pte", model, example, on=tmp_path / "coffee.png")
    assert result.passed and (result.accuracy.measure, result.accuracy.loss) == ("detection agreement", 0)
    model.nms_thresh = 0.05
    assert not ptekit.verify(tmp_path / "m.pte", model, example).passed


def test_only_ties_may_change_places():
    boxes = torch.arange(12.0).view(1, 3, 4)
    expected = [boxes, torch.tensor([[0.9, 0.5, 0.5]]), torch.tensor([[1, 2, 3]])]
    assert_close(in_order_of(expected, [each[:, [0, 2, 1]] for each in expected]), expected)
    misscored = [boxes[:, [1, 0, 2]], expected[1], expected[2][:, [1, 0, 2]]]
    assert_close(in_order_of(expected, misscored), misscored)
    one_missing = [boxes, expected[1], torch.tensor([[1, 2, -1]])]
    assert DETECTION_AGREEMENT.score(expected, one_missing).loss == pytest.approx(1 / 5)


def test_a_detector_by_name_has_its_size_and_its_classes():
    loaded = load_model("torchvision:ssdlite320_mobilenet_v3_large", pretrained=False)
    assert loaded.example_inputs[0].shape == (1, 3, 320, 320)
    assert loaded.card.preprocessing["steps"][0]["height"] == 320


def test_what_is_not_exported_says_so():
    anchors = AnchorGenerator(((16,), (32,)), ((1.0,),) * 2)
    two_stages = detection.FasterRCNN(Pyramid(), 3, rpn_anchor_generator=anchors).eval()
    with pytest.raises(ptekit.PtekitError, match="FasterRCNN is a two-stage detector"):
        ptekit.lower(two_stages, (PHOTOS[0],))
    with pytest.raises(ptekit.PtekitError, match="need a fixed input"):
        ptekit.lower(small("ssd"), (PHOTOS[0],), dynamic_shapes=({2: torch.export.Dim("h", max=99)},))


def yolo_head(boxes, scores):
    """Picks the best 300 boxes, and then their best 300 classes, as YOLOv10 does."""
    chosen = scores.amax(-1).topk(300).indices[..., None]
    boxes = boxes.gather(1, chosen.expand(-1, -1, 4))
    best, pairs = scores.gather(1, chosen.expand(-1, -1, 80)).flatten(1).topk(300)
    return boxes.gather(1, (pairs // 80)[..., None].expand(-1, -1, 4)), best, pairs % 80


def distinct(*shape):
    count = torch.Size(shape).numel()
    return torch.randperm(count, generator=torch.Generator().manual_seed(0)).view(shape) / count


@on_each_runner
def test_a_yolo_head_stays_on_the_gpu(run):
    model = Function(lambda boxes, scores: (yolo_head(boxes, scores), scores.flatten(1).topk(300)[1]))
    inputs = (randn(1, 8400, 4), distinct(1, 8400, 80))
    assert_matches_eager(run, ptekit.lower(model, inputs, require_full=True).buffer, model, inputs)


@on_each_runner
@pytest.mark.parametrize("largest", [True, False])
def test_a_long_topk_is_stable_at_any_length(largest, run):
    x = (randn(2, 5003) * 3).round()
    x[0, 100:] = -torch.inf if largest else torch.inf
    program = export(Function(lambda x: tuple(x.topk(120, largest=largest))), x, dynamic=[{1: 6000}])
    calls = [[x], [x[:, :130].contiguous()]]
    for (given,), outputs in zip(
        calls, run(ptekit.lower(program, require_full=True).buffer, calls), strict=True
    ):
        assert_close(outputs, [each[:, :120] for each in given.sort(descending=largest, stable=True)])
