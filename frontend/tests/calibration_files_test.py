"""The files of `--calibrate`, and how their calls are matched with a model's inputs."""

import tracemalloc

import numpy as np
import pytest
import torch
from PIL import Image

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.quantization.calibration import samples_by_method
from ptekit.frontend.commands.model_flags import ModelFlags
from ptekit.frontend.sources.inputs.calibration import load_calibration
from ptekit.frontend.sources.inputs.text import read_text
from ptekit.frontend.sources.models.tokenizer import first_tokens
from ptekit.tests.support.decoders import tokenizer

TEXT = "“The café’s naïve résumé” costs €5…\nSão Paulo, à 20°C\n"  # noqa: RUF001
LEFT = np.full((3, 2), 0.5, np.float32)
RIGHT = np.ones((3, 2), np.float32)
TOKENS = np.arange(6).reshape(3, 2)


class Pair(torch.nn.Module):
    def forward(self, left, right, tokens):
        return left - right + tokens


class Batch(torch.nn.Module):
    def forward(self, batch):
        return batch["left"] - batch["right"]


@pytest.fixture(scope="module")
def pair():
    return torch.export.export(Pair(), (torch.ones(1, 2), torch.ones(1, 2), torch.ones(1, 2).long()))


def samples_from(program, folder, *arrays, **named):
    np.savez(folder / "calls.npz", *arrays, **named)
    return samples_by_method(load_calibration(folder / "calls.npz"), {"forward": program})["forward"]


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ([LEFT, RIGHT, TOKENS], {}),
        ([], {"tokens": TOKENS, "right": RIGHT, "left": LEFT}),
        ([LEFT], {"tokens": TOKENS, "right": RIGHT}),
        # Only one input is left for each of these other names.
        ([], {"ids": TOKENS, "right": RIGHT, "x": LEFT}),
        # The labels would need a pickle, so they cannot have been read.
        ([], {"labels": np.array([None] * 3), "right": RIGHT, "left": LEFT, "tokens": TOKENS}),
        ([LEFT.astype(">f8"), RIGHT.astype(np.float16), TOKENS.astype(np.int32)], {}),
        ([np.asfortranarray(LEFT), RIGHT.astype(bool), TOKENS.astype(np.float64)], {}),
    ],
)
def test_arrays_reach_the_right_inputs(pair, arrays, named, tmp_path):
    expected = [[torch.from_numpy(array[[row]]) for array in (LEFT, RIGHT, TOKENS)] for row in range(3)]
    torch.testing.assert_close(samples_from(pair, tmp_path, *arrays, **named), expected)


@pytest.mark.parametrize(
    ("cause", "named"),
    [
        ("named left, right, tokens, and it is not clear how b, a, tokens", {"b": RIGHT, "a": LEFT}),
        ("it is not clear", {"left": LEFT}),
        ("cannot hold these float64 values", {"left": LEFT + np.float64(1e300), "right": RIGHT}),
        ("cannot hold these float64 values", {"left": LEFT, "right": RIGHT, "tokens": TOKENS / 2}),
        (r"as input 0, not uint8", {"left": TOKENS.astype(np.uint8), "right": RIGHT}),
        ("one array has 3 calls along its first axis, and another has 2", {"left": LEFT, "right": RIGHT[:2]}),
    ],
)
def test_arrays_that_could_be_misread_are_refused(pair, cause, named, tmp_path):
    with pytest.raises(UsageError, match=cause):
        samples_from(pair, tmp_path, **named | {"tokens": named.get("tokens", TOKENS)})


def test_a_dict_is_matched_by_its_keys(tmp_path):
    program = torch.export.export(Batch(), ({"left": torch.ones(2), "right": torch.ones(2)},))
    expected = [torch.full((2,), 0.5), torch.ones(2)]
    swapped = {"right": expected[1], "left": expected[0]}
    found = samples_by_method([swapped, (swapped,)], {"forward": program})["forward"]
    torch.testing.assert_close(
        [*found, samples_from(program, tmp_path, right=RIGHT, left=LEFT)[0]], [expected] * 3
    )


def test_a_large_array_that_does_not_fit_is_refused_unread(pair, tmp_path):
    np.save(tmp_path / "tokens.npy", np.zeros(2_000_000, np.int64))
    tracemalloc.start()
    try:
        with pytest.raises(UsageError, match="call 0 does not fit"):
            samples_by_method(load_calibration(tmp_path / "tokens.npy"), {"forward": pair})
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_text_from_windows_is_the_same_text(encoding, tmp_path):
    (path := tmp_path / "text.txt").write_bytes((TEXT * 9).replace("\n", "\r\n").encode(encoding))
    assert load_calibration(path, may_be_text=True) == [TEXT * 9]
    for size in range(200, 212):
        start = read_text(path, size)
        assert len(start) > 60 and (TEXT * 9).startswith(start)


@pytest.mark.parametrize("contents", [bytes(range(256)), "no mark".encode("utf-16-le")])
def test_what_is_no_text_is_refused(contents, tmp_path):
    (path := tmp_path / "text.txt").write_bytes(contents)
    with pytest.raises(UsageError, match=r"UTF-16 with (a|no) byte order mark"):
        load_calibration(path, may_be_text=True)


def test_only_the_start_of_a_long_text_is_read_and_tokenized(tmp_path):
    (path := tmp_path / "text.txt").write_text(("w1" + " " * 40 + "w22 ") * 200_000)
    (text,) = load_calibration(path, may_be_text=True)
    assert len(text) <= 4 << 20
    lengths = []

    def counting(piece, **settings):
        lengths.append(len(piece))
        return tokenizer()(piece, **settings)

    assert first_tokens(counting, text, 100) == [9, 30] * 50
    assert sum(lengths) < 20_000


def test_an_array_whose_bytes_end_as_a_zip_file_does_is_an_array(tmp_path):
    calls = np.zeros((2, 40), np.uint8)
    calls[1, 10:14] = list(b"PK\x05\x06")
    np.save(tmp_path / "calls.npy", calls)
    assert load_calibration(tmp_path / "calls.npy")[1][0].tolist() == calls[1].tolist()


def test_an_archive_is_read_after_its_path_has_gone(tmp_path):
    np.savez(tmp_path / "calls.npz", x=np.arange(6.0).reshape(2, 3))
    calls = load_calibration(tmp_path / "calls.npz")
    (tmp_path / "calls.npz").unlink()
    assert calls[1]["x"].tolist() == [3, 4, 5]


def calls_from(folder, model, *inputs):
    flags = ModelFlags(model, inputs, model.startswith("timm:"), dtype=None, calibrate=folder, tokenizer=None)
    return flags.load_with_calibration(for_task=False)


@pytest.fixture
def photos(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for name, level in (("a.png", 0), ("b.png", 255)):
        Image.new("RGB", (50, 40), (level,) * 3).save(folder / name)
    (folder / "notes.txt").touch()
    return folder


@pytest.mark.parametrize(("spec", "batch"), [("1x3x32x32:float32", 1), ("2x3x32x32:float32", 2)])
def test_a_folder_of_photos_is_prepared_as_the_model_asks(spec, batch, photos):
    loaded, (black, white) = calls_from(photos, "timm:test_resnet", spec)
    mean, std = (torch.tensor(loaded.source.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    torch.testing.assert_close(black, (-mean / std).expand(batch, 3, 32, 32))
    torch.testing.assert_close(white, ((1 - mean) / std).expand(batch, 3, 32, 32))


def test_photos_that_cannot_calibrate_say_why(photos, tmp_path):
    (tmp_path / "m.py").write_text(
        "import torch\nmodel = lambda: (torch.nn.ReLU(), (torch.ones(1, 3, 8, 8),))"
    )
    model = f"{tmp_path}/m.py:model"
    with pytest.raises(UsageError, match="does not say how its photos are prepared"):
        calls_from(photos, model)
    with pytest.raises(UsageError, match="whose one input is an image"):
        calls_from(photos, model, "1x8:float32")
    assert calls_from(photos, model, "1x3x8x8:uint8")[1][1].unique().tolist() == [255]
    (empty := tmp_path / "empty").mkdir()
    with pytest.raises(UsageError, match="holds no photos"):
        calls_from(empty, "timm:no_such_model")
