"""`ptekit.load`, and `ptekit run` on files."""

import os
import signal
from collections import namedtuple
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torch import nn

import ptekit
from ptekit.frontend.records.contents import Value
from ptekit.frontend.records.preprocessing import Preprocessing
from ptekit.frontend.sources.inputs.images import read_image
from ptekit.frontend.sources.models.hub_cards import timm_card
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.models import Function, export, randn, seeded

Pair = namedtuple("Pair", "low high")
X = randn(3, 4)


@dataclass
class Scores:
    total: torch.Tensor
    spare: torch.Tensor | None = None


torch.export.register_dataclass(Scores)


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(4))

    def forward(self, image, extras, *, power):
        y = image * extras["mask"] + extras["rest"][0] + self.count.add_(1)
        return {"pair": Pair(y.sin(), y**power), "scores": [Scores(y.sum(0))]}


def saved(folder, *arguments, **settings):
    return ptekit.lower(*arguments, **settings).save(folder / "m.pte")[0]


def arguments(rows=3, **changes):
    extras = {"mask": randn(rows, 4, seed=1), "rest": (randn(4),)}
    return {"image": randn(rows, 4), "extras": extras, "power": 2} | changes


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    rows = {0: torch.export.Dim("rows", min=3, max=8)}
    shapes = {"image": rows, "extras": {"mask": rows, "rest": (None,)}, "power": None}
    with ptekit.load(
        saved(tmp_path_factory.mktemp("nested"), Nested().eval(), arguments(4), dynamic_shapes=shapes)
    ) as program:
        yield program


def test_structure_and_state(nested):
    for _ in range(2):
        model = Nested()
        for rows in (3, 8):
            given = arguments(rows)
            result = nested(given["image"].numpy(), dict(reversed(given["extras"].items())), power=2)
            assert (type(result["pair"]), type(result["scores"][0])) == (Pair, Scores)
            assert_close(result, model(**given))
        nested.reset()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (arguments(image=X.double()), r"input image is float64\[3, 4\], and must be float32"),
        (arguments(image=randn(3, 5)), "input image .* axis 1 must be 4"),
        (arguments(9), "input image .* axis 0 must be from 1 to 8"),
        (arguments(2), "axis 0 of input image is 2, and must be from 3 to 8"),
        (
            arguments(image=randn(5, 4)),
            r"extras\['mask'\] is 3, and must be 5 to match axis 0 of input image",
        ),
        (arguments(extras={"mask": X}), "input extras must be a dict with the keys"),
        (arguments(image=[1.0]), "input image must be a tensor"),
        (arguments(power=3), "input power is fixed at 2"),
        ({"image": X}, r"takes \(image, extras, power\)"),
    ],
)
def test_a_wrong_input_is_named(nested, given, cause):
    with pytest.raises(ptekit.PtekitError, match=cause):
        nested(**given)


def test_methods_and_an_input_that_is_written_to(tmp_path):
    methods = {
        "double": export(Function(lambda x, y: y.mul_(2) + x), X, X.clone()),
        "flip": export(Function(torch.neg), X),
    }
    with ptekit.load(saved(tmp_path, methods, constant_methods={"width": 4})) as program:
        assert_close([program.method("double")(X, y := X.clone()), y], [3 * X, 2 * X])
        assert_close([program.method("flip")(X), program.method("width")()], [-X, 4])
        with pytest.raises(ptekit.PtekitError, match="unknown method 'forward'"):
            program(X)
    with pytest.raises(ptekit.PtekitError, match="is closed"):
        program.method("flip")(X)


def children():
    return {
        int(each)
        for task in Path("/proc/self/task").iterdir()
        for each in (task / "children").read_text().split()
    }


def test_a_crash_is_an_error_and_a_reset_recovers(tmp_path):
    earlier = children()
    with ptekit.load(saved(tmp_path, Function(torch.atan), (X,))) as program:
        program(X)
        (child,) = children() - earlier
        os.kill(child, signal.SIGABRT)
        for cause in ("crashed with signal SIGABRT", "state went with it"):
            with pytest.raises(ptekit.PtekitError, match=cause):
                program(X)
        program.reset()
        assert_close(program(X), X.atan())


@pytest.fixture(scope="module")
def colours(tmp_path_factory):
    """It names the strongest colour in the upper half of an image."""
    model = Function(lambda x: x[:, :, :4].mean((2, 3)))
    settings = {
        "preprocessing": {"mean": [0.5] * 3, "std": [0.1] * 3, "crop": 1},
        "labels": ["red", "green", "<b>blue"],
    }
    return saved(tmp_path_factory.mktemp("colours"), model, (randn(1, 3, 8, 8),), **settings)


def test_photos_as_users_save_them(colours, tmp_path):
    upright = Image.new("RGB", (32, 32), "red")
    upright.paste("blue", (0, 0, 32, 16))
    (exif := Image.Exif())[0x0112] = 3
    upright.rotate(180).save(tmp_path / "turned.JPG", exif=exif)
    upright.convert("CMYK").save(tmp_path / "print.jpg")
    upright.convert("RGBA").save(tmp_path / "clear.png")
    upright.convert("P").save(tmp_path / "a photo.gif")
    calls = result_of("run", colours, *tmp_path.iterdir())["calls"]
    assert [call["outputs"][0]["classes"][0][0] for call in calls] == ["<b>blue"] * 4


def test_sixteen_bits_are_scaled(tmp_path):
    Image.fromarray(np.full((4, 4), 128 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert read_image(
        tmp_path / "deep.png", Preprocessing(), Value("uint8", [1, 1, 2, 2])
    ).unique().tolist() == [128]


def test_a_hub_models_preprocessing_is_its_librarys(tmp_path):
    model = timm.create_model("resnet18.a1_in1k")
    card, photo = timm_card(timm, model), Image.fromarray((randn(301, 457, 3) * 99).byte().numpy())
    photo.save(tmp_path / "photo.png")
    expected = timm.data.create_transform(**timm.data.resolve_model_data_config(model))(photo)
    assert_close(
        read_image(
            tmp_path / "photo.png", Preprocessing.parse(card.preprocessing), Value("float32", [3, 224, 224])
        ),
        expected,
    )
    assert card.labels[285] == "Egyptian cat"


def test_arrays_and_samples(tmp_path):
    model = seeded(Function(lambda m, x, y: m.layer(x) + y, layer=nn.Linear(4, 4)))
    path, files = saved(tmp_path, model, (X, X.cos())), [tmp_path / "x.npy", tmp_path / "y.npy"]
    np.save(files[0], np.asfortranarray(X.numpy().astype(">f4")))
    np.save(files[1], X.cos().numpy())
    assert invoke("run", path, *files, "-o", tmp_path / "out.npz").exit_code == 0
    expected = model(X, X.cos()).detach()
    assert_close(torch.from_numpy(np.load(tmp_path / "out.npz")["output_0"]), expected)
    samples = ptekit.save_samples(
        tmp_path / "s.ptd", {"forward": [((X, X.cos()), each) for each in (expected, 2 * expected)]}
    )
    errors = [call["outputs"][0]["error"] for call in result_of("run", path, samples)["calls"]]
    assert errors == pytest.approx([0, 0.5], abs=1e-5)


def test_bad_files(colours, tmp_path):
    np.save(tmp_path / "wide.npy", np.full((1, 3, 8, 8), 1e39))
    np.save(tmp_path / "objects.npy", np.array([{}]))
    for name in ("text.png", "text.ptd"):
        (tmp_path / name).write_text("hello")
    causes = {
        "wide.npy": "holds 1e+39 at [0, 0, 0, 0], which does not fit",
        "objects.npy": "as an array",
        "text.png": "as an image",
        "text.ptd": "as a samples file",
        "absent.png": "there is no file",
    }
    for name, cause in causes.items():
        assert_refused(cause, "run", colours, tmp_path / name)
    assert_refused("It was given 0 files", "run", colours)
