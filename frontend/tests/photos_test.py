"""A photo, however it was saved, gives the input that the model's own processor gives for a clean one."""

import io
import json
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
import skimage.data
import timm
import torchvision
import transformers
from PIL import Image
from torch.testing import assert_close

from ptekit import PtekitError
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.image_steps import as_tensor
from ptekit.frontend.records.preprocessing import CROP_KEY, Preprocessing, as_named_data
from ptekit.frontend.sources.inputs import photos
from ptekit.frontend.sources.inputs.images import read_image
from ptekit.frontend.sources.inputs.photos import read_photo
from ptekit.frontend.sources.models.hub_cards import ImageSize, timm_card, torchvision_card
from ptekit.frontend.sources.models.image_processors import at_size, match_processor

CAT = Image.fromarray(skimage.data.chelsea())
GREY = CAT.convert("L")
LEVELS = np.asarray(GREY)
# Wide, tall, and smaller than any crop.
SHAPES = [CAT, Image.fromarray(skimage.data.astronaut()[:, 100:431]), CAT.resize((45, 38))]


def prepared(settings, photo, shape, folder):
    """Goes through the JSON that a file would hold."""
    photo.save(folder / "photo.bmp")
    (record,) = as_named_data(settings, None).values()
    return read_image(
        folder / "photo.bmp", Preprocessing.parse(json.loads(record)), Value("float32", list(shape))
    )


def assert_prepared_as(reference, settings, folder):
    for photo in SHAPES:
        expected = reference(photo)
        assert_close(prepared(settings, photo, expected.shape, folder), expected)


def pixel_values(processor):
    return lambda photo: processor(photo, return_tensors="pt").pixel_values.float()


def square(side):
    return {"height": side, "width": side}


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MobileViTImageProcessor", {}),
        ("BitImageProcessor", {"size": {"shortest_edge": 256}}),
        ("ViTImageProcessorPil", {"resample": 0}),
        ("ViTImageProcessor", {"do_rescale": False, "do_normalize": False}),
        ("DeiTImageProcessor", {}),
        ("ConvNextImageProcessor", {"size": {"shortest_edge": 224}}),
        ("LevitImageProcessor", {}),
        ("EfficientNetImageProcessor", {"rescale_offset": True, "resample": 0}),
        ("DINOv3ViTImageProcessor", {}),
        ("DetrImageProcessor", {"size": {"shortest_edge": 200, "longest_edge": 300}}),
        ("DPTImageProcessor", {"size": square(126), "keep_aspect_ratio": True, "ensure_multiple_of": 14}),
        ("SamImageProcessor", {"size": {"longest_edge": 128}, "pad_size": square(128)}),
    ],
)
def test_transformers_processors(tmp_path, name, settings):
    processor = getattr(transformers, name)(**settings)
    assert_prepared_as(
        pixel_values(processor), match_processor(processor, 3).preprocessing.as_json(), tmp_path
    )


def test_a_processor_at_another_size(tmp_path):
    own = match_processor(
        transformers.MobileViTImageProcessor(size={"shortest_edge": 72}, crop_size=square(64)), 3
    )
    larger = transformers.MobileViTImageProcessor(size={"shortest_edge": 108}, crop_size=square(96))
    settings = at_size(own.preprocessing, (96, 96), is_dynamic=False).as_json()
    assert_prepared_as(pixel_values(larger), settings, tmp_path)


@pytest.mark.parametrize(
    ("name", "settings", "step"),
    [
        ("NougatImageProcessor", {"size": square(64)}, "do_crop_margin"),
        ("Swin2SRImageProcessor", {}, "do_pad"),
        ("RTDetrImageProcessor", {"size": square(64), "do_pad": True, "pad_size": square(96)}, "pixel_mask"),
        (
            "DetrImageProcessor",
            {"size": {"shortest_edge": 64, "longest_edge": 99}},
            "shorter side to 64.*3x64x96",
        ),
    ],
)
def test_a_step_that_cannot_be_followed_is_named(tmp_path, name, settings, step):
    matched = match_processor(getattr(transformers, name)(**settings), 3)
    with pytest.raises(PtekitError, match=step):
        prepared(matched.preprocessing.as_json(), CAT, (3, *matched.size), tmp_path)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize(("size", "share"), [((224, 224), 0.95), ((96, 160), 0.875), ((65, 65), 1.15)])
def test_timms_crops(tmp_path, mode, size, share):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_mode": mode, "crop_pct": share})
    config = timm.data.resolve_model_data_config(model) | {"input_size": (3, *size)}
    settings = timm_card(timm, model, ImageSize(size)).preprocessing
    assert_prepared_as(timm.data.create_transform(**config), settings, tmp_path)


@pytest.mark.parametrize("name", ["resnet50", "efficientnet_b3", "fcn_resnet50"])
def test_torchvisions_transforms(tmp_path, name):
    weights = torchvision.models.get_model_weights(name).DEFAULT
    assert_prepared_as(weights.transforms(), torchvision_card(weights).preprocessing, tmp_path)


def test_the_documented_keys_keep_their_record():
    record = b'{"mean":[0.5],"std":[0.25],"crop":0.875,"interpolation":"bicubic"}'
    assert as_named_data(json.loads(record), None) == {CROP_KEY: record}


def drawing(mode):
    """Returns a drawing in black ink, whose opacity is the photo's darkness."""
    return Image.merge("LA", [Image.new("L", GREY.size), Image.fromarray(255 - LEVELS)]).convert(mode)


def turned(image, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    undo = {6: Image.Transpose.ROTATE_90, 7: Image.Transpose.TRANSVERSE}[orientation]
    return image.transpose(undo), {"exif": exif.tobytes()}


DEEP = LEVELS.astype(np.uint16) * 257
SAVED = {
    "deep.pgm": (Image.fromarray(DEEP), {}, GREY),
    "deep.png": (Image.fromarray(DEEP), {}, GREY),
    "deep.tif": (Image.fromarray(DEEP.astype(">u2")), {}, GREY),
    "float.tif": (Image.fromarray(LEVELS.astype(np.float32) / 255), {}, GREY),
    "drawing.png": (drawing("RGBA"), {}, GREY),
    "grey drawing.png": (drawing("LA"), {}, GREY),
    "keyed.gif": (
        GREY.point(lambda level: level // 128),
        {"transparency": 1},
        GREY.point([0] * 128 + [255] * 128),
    ),
    "palette.png": (CAT.quantize(), {}, CAT.quantize()),
    "inks.tif": (CAT.convert("CMYK"), {}, CAT),
    "turned.png": (*turned(CAT, 6), CAT),
    "turned.tif": (*turned(CAT, 7), CAT),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_photo_as_it_was_saved(tmp_path, name):
    image, options, clean = SAVED[name]
    image.save(tmp_path / name, **options)
    for channels, mode in ((3, "RGB"), (1, "L")):
        photo = read_photo(tmp_path / name, channels)
        assert photo.pixels.equal(as_tensor(clean.convert(mode))) and photo.size == (CAT.height, CAT.width)


def test_a_pgm_of_twelve_bits(tmp_path):
    levels = (LEVELS * (4095 / 255)).round().astype(">u2")
    (tmp_path / "a.pgm").write_bytes(b"P5 %d %d 4095\n" % GREY.size + levels.tobytes())
    assert read_photo(tmp_path / "a.pgm", 1).pixels.equal(as_tensor(GREY))


def test_a_phones_heic(tmp_path):
    small = CAT.resize((96, 64))
    image, options = turned(small, 6)
    pillow_heif.from_pillow(image).save(tmp_path / "IMG.HEIC", quality=-1, chroma=444, **options)
    assert_close(read_photo(tmp_path / "IMG.HEIC", 3).pixels, as_tensor(small), rtol=0, atol=2)


@pytest.mark.parametrize("suffix", ["jpg", "bmp"])
def test_a_large_photo_is_decoded_smaller(tmp_path, monkeypatch, suffix):
    image, options = turned(CAT.resize((1807, 1203)), 6)
    image.save(path := tmp_path / f"large.{suffix}", **options)
    preprocessing, value = Preprocessing(crop=0.875), Value("uint8", [3, 56, 56])
    whole, expected = read_photo(path, 3), read_image(path, preprocessing, value)
    monkeypatch.setattr(photos, "_LARGE_PIXELS", 10**6)
    reduced = read_photo(path, 3, enough=128)
    assert reduced.size == whole.size and reduced.pixels.numel() < whole.pixels.numel() / 15
    assert (read_image(path, preprocessing, value).float() - expected).abs().mean() < 1


def png_that_claims(width, height):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "PNG")
    header = b"IHDR" + struct.pack(">II", width, height) + file.getvalue()[24:29]
    return file.getvalue()[:12] + header + struct.pack(">I", zlib.crc32(header)) + file.getvalue()[33:]


def encoded(image, file_format):
    image.save(file := io.BytesIO(), file_format)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (png_that_claims(20_000, 13_000), "more than 250 megapixels"),
        (png_that_claims(10**6, 10**6), "more than 250 megapixels"),
        (encoded(Image.new("L", (30_000, 1)), "PNG"), "resizing it would pass the limit"),
        (encoded(CAT, "JPEG")[:5000], "truncated"),
        (encoded(GREY.convert("F"), "TIFF"), "must be from 0 to 1"),
        (encoded(GREY.convert("I"), "TIFF"), "do not say what white is"),
        # Pillow would run it in Ghostscript.
        (encoded(CAT, "EPS"), "does not know its format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_photo_that_cannot_be_read(tmp_path, contents, cause):
    (tmp_path / "photo").write_bytes(contents)
    with pytest.raises(PtekitError, match=cause):
        read_image(tmp_path / "photo", Preprocessing(crop=0.875), Value("float32", [3, 224, 224]))
