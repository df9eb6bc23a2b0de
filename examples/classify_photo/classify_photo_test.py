"""The example gives the scores of `ptekit run`, from a program alone."""

import os
import subprocess

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import ExifTags, Image

import ptekit
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.image_steps import Crop, Pad, Resize, ReverseChannels
from ptekit.frontend.records.manifest.layout import SourceModel
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.records.processing.scores import Sigmoid
from ptekit.frontend.records.processing.step import Processing
from ptekit.frontend.sources.inputs.images import read_image
from ptekit.frontend.sources.models.descriptions import Description
from ptekit.tests.support.commands import result_of

HEIGHT = 20
WIDTH = 24
# One level's difference in one pixel moves the probe's scores some ten times as far.
TOLERANCE = 2e-5
PROBE = Description(
    SourceModel("hf", None, None, None, has_random_weights=True),
    "image-classification",
    Processing(after=[Sigmoid()]),
)


def classify(program, photo):
    return subprocess.run([os.environ["CLASSIFY_PHOTO"], program, photo], capture_output=True, text=True)


def scores(program, photo):
    result = classify(program, photo)
    assert result.returncode == 0, result.stderr
    rows = (line.split("  ", 1) for line in result.stdout.splitlines())
    return {label: float(score) for score, label in rows}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Returns a JPEG in each orientation, a PNG that is partly transparent, and one that must be enlarged."""
    folder = tmp_path_factory.mktemp("photos")
    cat = Image.fromarray(skimage.data.chelsea()[::3, ::3])
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        cat.save(folder / f"{orientation}.jpg", exif=exif)
    cat.resize((13, 17)).save(folder / "small.png")
    cat.putalpha(Image.fromarray(np.array(cat)[::-1, :, 0]))
    cat.save(folder / "transparent.png")
    return sorted(folder.iterdir())


def test_a_hubs_model_with_a_weights_file(photos, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    labels = {index: f'thé "{index}"' for index in range(7)}
    config = transformers.ViTConfig(**sizes, image_size=32, id2label=labels, initializer_range=0.3)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ConvNextImageProcessor(size={"shortest_edge": 32}).save_pretrained(tmp_path)
    program = tmp_path / "m.pte"
    flags = ["--task", "image-classification", "--backend", "xnnpack", "--weights-file"]
    result_of("export", f"hf:{tmp_path}", *flags, "-o", program)

    expected = {each["label"]: each["score"] for each in result_of("run", program, photos[0])["labels"]}
    actual = scores(program, photos[0])
    assert list(actual) == list(expected) and actual == pytest.approx(expected, abs=TOLERANCE)
    assert "cannot read the photo" in classify(program, tmp_path / "config.json").stderr
    assert "cannot read a manifest" in classify(photos[0], photos[0]).stderr


@pytest.mark.parametrize(
    ("channels", "steps"),
    [
        (3, [Resize(27, 27, "cover", interpolation="bicubic"), Crop(HEIGHT, WIDTH, "half-even")]),
        (3, [Resize(HEIGHT, WIDTH, resizer="torch"), ReverseChannels()]),
        (3, [Resize(HEIGHT, WIDTH, interpolation="bicubic", resizer="torch", antialias=False)]),
        (
            3,
            [
                Resize(HEIGHT, WIDTH, "within", "half-even", resizer="torch-float"),
                Pad(HEIGHT, WIDTH, [9, 8, 7]),
            ],
        ),
        (1, [Resize(21, 21, "within", interpolation="lanczos"), Crop(HEIGHT, WIDTH, fill=[99])]),
    ],
    ids=["pillow", "torch", "no antialiasing", "floats", "grey"],
)
def test_every_pixel_is_the_one_that_run_computes(channels, steps, photos, tmp_path):
    torch.manual_seed(0)
    shape = [1, channels, HEIGHT, WIDTH]
    probe = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(channels * HEIGHT * WIDTH, 16)).eval()
    preprocessing = Preprocessing(mean=[0.45], std=[0.1], steps=steps)
    settings = {"preprocessing": preprocessing.as_json(), "description": PROBE}
    ptekit.lower(probe, (torch.zeros(shape),), "xnnpack", **settings).save(tmp_path / "m.pte")
    for photo in photos:
        expected = probe(read_image(photo, preprocessing, Value("float32", shape)))[0].sigmoid()
        actual = list(scores(tmp_path / "m.pte", photo).values())
        assert actual == pytest.approx(expected.tolist(), abs=TOLERANCE), photo.name
