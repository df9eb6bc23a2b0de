"""The tasks on photos give what transformers' pipelines give, on real photos."""

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image

import ptekit
from ptekit.frontend.export.tasks import trace_task
from ptekit.frontend.records.image_steps import sizes_through
from ptekit.frontend.records.processing.regions import Boxes
from ptekit.frontend.records.processing.scores import Sigmoid, Softmax
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks import load_task
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.images.boxes import find_scoring
from ptekit.frontend.tasks.images.feeding import Feed
from ptekit.tests.support import image_models
from ptekit.tests.support.commands import assert_refused, result_of

CLASSIFICATION = "image-classification"
DETECTION = "object-detection"
SEGMENTATION = "image-segmentation"
DEPTH = "depth-estimation"
ON_THE_CPU = ("--backend", "xnnpack")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """A folder with a wide photo and a tall one."""
    folder = tmp_path_factory.mktemp("photos")
    Image.fromarray(skimage.data.chelsea()[::2, ::2]).save(folder / "wide.png")
    Image.fromarray(skimage.data.astronaut()[::2, 100:400:2]).save(folder / "tall.png")
    return folder


def exported(folder, build, task, *flags, **settings):
    """Returns the file, and the pipeline of the model that it was exported from."""
    image_models.saved(folder, build, **settings)
    result_of("export", f"hf:{folder}", "--task", task, *flags, "-o", folder / "m.pte")
    return folder / "m.pte", transformers.pipeline(task, str(folder), device="cpu")


def loss_on(photos, program):
    return ptekit.verify(program, program.parent, on=photos, max_loss=1).accuracy.loss


def assert_same_objects(actual, expected):
    assert expected
    assert [found["label"] for found in actual] == [found["label"] for found in expected]
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours["score"] == pytest.approx(theirs["score"], abs=1e-3)
        assert ours["box"] == pytest.approx(theirs["box"], abs=1)


def assert_same_masks(program, pipeline, photo, *flags, **settings):
    expected = pipeline(str(photo), **settings)
    segments = result_of("run", program, photo, "-o", "masks.npz", *flags)["segments"]
    assert expected
    assert [segment["label"] for segment in segments] == [segment["label"] for segment in expected]
    for place, (ours, theirs) in enumerate(zip(segments, expected, strict=True)):
        mask = np.load("masks.npz")["segmentation"] == place
        assert (mask != (np.array(theirs["mask"]) > 0)).mean() < 1e-3
        assert ours["pixels"] == mask.sum()
        assert ours["score"] == pytest.approx(theirs["score"], abs=1e-4)


@pytest.fixture(scope="module")
def detector(tmp_path_factory):
    return exported(tmp_path_factory.mktemp("yolos"), image_models.yolos, DETECTION)


@pytest.mark.parametrize("problem", [None, "multi_label_classification"])
def test_labels_and_scores(problem, tmp_path, photos):
    program, pipeline = exported(tmp_path, image_models.resnet, CLASSIFICATION, problem_type=problem)
    expected = pipeline(str(photos / "tall.png"))
    assert result_of("run", program, photos / "tall.png")["labels"] == [
        pytest.approx(label, abs=1e-5) for label in expected
    ]
    verification = ptekit.verify(program, tmp_path, on=photos)
    assert verification.passed and len(verification.natural_trials) == 2
    assert verification.accuracy.loss < 1e-9


def test_a_model_in_memory_at_another_size_calibrated_on_photos(photos):
    model, processor = image_models.seeded(image_models.vit)
    settings = {"task": CLASSIFICATION, "backend": "xnnpack", "quantize": "int8", "calibration": photos}
    with pytest.raises(ptekit.PtekitError, match="has no image processor"):
        ptekit.lower(model, **settings)
    ptekit.lower(model, processor=processor, image_size=(48, 64), **settings).save("m.pte")
    pixels = processor(Image.open(photos / "wide.png"), size={"height": 48, "width": 64}, return_tensors="pt")
    expected = model(**pixels, interpolate_pos_encoding=True).logits.softmax(-1).max().item()
    assert result_of("run", "m.pte", photos / "wide.png")["labels"][0]["score"] == pytest.approx(
        expected, abs=0.03
    )
    assert ptekit.verify("m.pte", model, calibration=photos).passed


def test_one_file_detects_in_photos_of_any_proportions(detector, photos):
    program, pipeline = detector
    for photo in sorted(photos.iterdir()):
        assert_same_objects(result_of("run", program, photo)["objects"], pipeline(str(photo)))
    everything = result_of("run", program, photo, "--threshold", 0)["objects"]
    assert_same_objects(everything, pipeline(str(photo), threshold=0))
    assert loss_on(photos, program) == 0


def test_a_picture_replaces_only_a_file_that_was_named_for_it(detector, photos):
    program, _ = detector
    photo = photos / "wide.png"
    names = [result_of("run", program, photo)["picture"] for _ in range(2)]
    assert names == ["wide.object-detection.png", "wide.object-detection-2.png"]
    changed = (np.array(Image.open(names[0])) != np.array(Image.open(photo))).any(-1)
    assert 0 < changed.mean() < 0.5
    assert_refused("is an input too", "run", program, photo, "-o", photo)
    assert_refused("end it in .png", "run", program, photo, "-o", "boxes.txt")
    assert_refused("give it a photo", "run", program, "--prompt", "a cat")
    assert_refused("as an image", "run", program, program.parent / "config.json")


def test_boxes_for_react_native_are_scored_in_the_file(tmp_path, photos):
    flags = ("--runner", "react-native", "--image-size", "64x96")
    program, pipeline = exported(tmp_path, image_models.yolos, DETECTION, *flags)
    outputs = ptekit.inspect(program).method("forward").outputs
    assert [(output.type, output.shape) for output in outputs] == [
        ("float32", [6, 4]),
        *[("float32", [6])] * 2,
    ]
    photo = photos / "wide.png"
    assert_same_objects(result_of("run", program, photo)["objects"], pipeline(str(photo)))
    # The tall photo is stretched, and the measure must notice.
    assert loss_on(photos, program) > 0


@pytest.mark.parametrize(
    ("processor", "steps"),
    [
        ("DetrImageProcessor", [Softmax(), Boxes("pred_boxes", no_object_class=4)]),
        ("ConditionalDetrImageProcessor", [Sigmoid(), Boxes("pred_boxes", top_k=100)]),
        ("RTDetrImageProcessor", [Sigmoid(), Boxes("pred_boxes", top_k=30)]),
    ],
)
def test_a_processors_scoring_is_found(processor, steps):
    outputs = {"logits": torch.empty(1, 30, 5), "pred_boxes": torch.empty(1, 30, 4)}
    assert find_scoring(getattr(transformers, processor)(), outputs).steps(5, 0.5) == steps


def test_semantic_masks(tmp_path, photos):
    program, pipeline = exported(tmp_path, image_models.segformer, SEGMENTATION, *ON_THE_CPU)
    assert_same_masks(program, pipeline, photos / "tall.png")
    assert Image.open(result_of("run", program, photos / "tall.png")["picture"]).size == (150, 256)
    assert loss_on(photos, program) < 1e-3


def test_react_native_gets_a_map_at_the_inputs_size():
    model, processor = image_models.seeded(image_models.segformer)
    request = TaskRequest(SEGMENTATION, TaskModel(model, given_processor=processor), runner="react-native")
    method = load_task(SEGMENTATION).prepare(request).methods["forward"]
    (expected,) = processor.post_process_semantic_segmentation(model(*method.example), [(64, 64)])
    assert method.module(*method.example).argmax(1)[0].equal(expected)


def test_panoptic_masks(tmp_path, photos):
    flags = ("--image-size", "64x96")
    program, pipeline = exported(tmp_path, image_models.panoptic_detr, SEGMENTATION, *flags)
    assert_same_masks(program, pipeline, photos / "wide.png", "--threshold", 0, threshold=0)


def test_depth(tmp_path, photos):
    program, pipeline = exported(tmp_path, image_models.depth_anything, DEPTH, "--image-size", "56x84")
    expected = pipeline(str(photos / "wide.png"))
    result_of("run", program, photos / "wide.png", "-o", "depth.npz")
    assert np.allclose(np.load("depth.npz")["predicted_depth"], expected["predicted_depth"], atol=1e-3)
    picture = Image.open(result_of("run", program, photos / "wide.png")["picture"])
    assert np.abs(np.array(picture, int) - np.array(expected["depth"])).max() <= 1


@pytest.mark.parametrize("fixes_size", [False, True])
@pytest.mark.extended
def test_int_leaves_a_size_dynamic_and_a_model_that_fixes_it_gets_one_size(fixes_size):
    model, processor = image_models.seeded(image_models.depth_anything)
    if fixes_size:
        model.head.register_forward_hook(lambda _module, _inputs, depth: depth / len(depth[0]))
    prepared = trace_task(TaskRequest(DEPTH, TaskModel(model, given_processor=processor))).prepared
    assert prepared.record.settings["size"]["side_range"] == (None if fixes_size else [28, 98])
    assert ["takes 56x70 alone" in warning for warning in prepared.warnings] == [True] * fixes_size


@pytest.mark.parametrize(
    ("processor", "side_range", "panorama"),
    [
        (lambda: transformers.DetrImageProcessor(), (64, 1333), (267, 1333)),
        (
            lambda: transformers.DPTImageProcessor(size=518, keep_aspect_ratio=True, ensure_multiple_of=14),
            (70, 924),
            (182, 924),
        ),
    ],
)
def test_the_range_holds_a_phones_photos_and_a_panorama_is_fitted(processor, side_range, panorama):
    feed = Feed.of_processor(processor(), TaskModel(image_models.resnet()[0]))
    assert feed.size.side_range == side_range
    for height, width in ((1920, 1080), (303, 404)):
        expected = feed.processor()(Image.new("RGB", (width, height)), return_tensors="pt").pixel_values
        assert sizes_through(feed.preprocessing.steps, (height, width))[-1] == expected.shape[-2:]
    assert sizes_through(feed.preprocessing.steps, (1000, 5000))[-1] == panorama


@pytest.mark.parametrize(
    ("cause", "task", "flags"),
    [
        ("no AutoModelForObjectDetection", DETECTION, []),
        ("cannot read the image size", CLASSIFICATION, ["--image-size", "large"]),
        ("give a size, and no range", CLASSIFICATION, ["--image-size", "32..64"]),
        ("has no tokens", CLASSIFICATION, ["--context", "8"]),
        ("has no runner", DEPTH, ["--runner", "react-native"]),
    ],
)
def test_refusals(cause, task, flags, tmp_path):
    image_models.saved(tmp_path, image_models.resnet)
    assert_refused(cause, "export", f"hf:{tmp_path}", "--task", task, *flags, "-o", "m.pte")
