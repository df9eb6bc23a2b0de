"""A file from an `hf:` model takes that model's inputs, and gives all of its outputs."""

import numpy as np
import pytest
import skimage.data
import torch
import transformers
from PIL import Image
from torch.testing import assert_close

import ptekit
from ptekit.frontend.sources.models.input_specs import InputSpec, parse_inputs
from ptekit.frontend.sources.models.loading import load_model
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.decoders import small

SMALL = {"num_hidden_layers": 1, "hidden_act": "relu"}
CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def text_inputs(batch, length):
    ids = torch.randint(3, 90, (batch, length), generator=torch.Generator().manual_seed(0))
    mask = torch.ones_like(ids)
    mask[-1, -1] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


def test_every_output_by_its_name_with_ranges_that_have_none(tmp_path):
    model = small("bert", transformers.AutoModelForQuestionAnswering, **SMALL)
    model.save_pretrained(tmp_path)
    result_of("export", f"hf:{tmp_path}", *["--input", "1..4x2..16:int64"] * 3, "-o", tmp_path / "m.pte")
    with ptekit.load(tmp_path / "m.pte") as program:
        for inputs in (text_inputs(1, 5), text_inputs(3, 16)):
            assert_close(dict(program(**inputs)), dict(model(**inputs)), **CLOSE)
        assert_close(program(*inputs.values())[0], model(**inputs).start_logits, **CLOSE)
        with pytest.raises(ptekit.PtekitError, match="attention_mask"):
            program(**inputs | {"attention_mask": inputs["attention_mask"][:2]})
    files = [tmp_path / f"{name}.npy" for name in inputs]
    for file, tensor in zip(files, inputs.values(), strict=True):
        np.save(file, tensor.numpy())
    outputs = result_of("run", tmp_path / "m.pte", *files)["calls"][0]["outputs"]
    assert [each["name"] for each in outputs] == ["output['start_logits']", "output['end_logits']"]


def test_a_classifier_of_photos(tmp_path):
    labels = dict(enumerate("abcdefg"))
    kind = transformers.AutoModelForImageClassification
    model = small("dinov2", kind, image_size=70, patch_size=14, id2label=labels, **SMALL)
    processor = transformers.MobileViTImageProcessor(size={"shortest_edge": 32}, crop_size=28)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    (photo := Image.fromarray(skimage.data.coffee())).save(tmp_path / "photo.bmp")
    pixels = processor(photo, return_tensors="pt").pixel_values
    expected = model(pixels).logits

    result_of("export", f"hf:{tmp_path}", "-o", tmp_path / "m.pte")
    (output,) = result_of("run", tmp_path / "m.pte", tmp_path / "photo.bmp")["calls"][0]["outputs"]
    shares, places = expected[0].softmax(0).topk(5)
    assert [label for label, _ in output["classes"]] == [labels[place] for place in places.tolist()]
    assert [share for _, share in output["classes"]] == pytest.approx(shares.tolist(), abs=1e-4)
    with ptekit.load(tmp_path / "m.pte") as program:
        assert_close(program(pixels), expected, **CLOSE)


def test_a_damaged_processor_is_not_taken_for_none(tmp_path):
    small("vit", transformers.AutoModel, image_size=32, **SMALL).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{")
    assert "could not be loaded" in load_model(f"hf:{tmp_path}").card.preprocessing["refusal"]


def test_a_decoders_cache_is_no_output(tmp_path):
    small("gpt2", return_dict=False).save_pretrained(tmp_path)
    loaded = load_model(f"hf:{tmp_path}")
    assert loaded.source(*loaded.example_inputs).shape == (1, 32, 96)
    assert_refused("up to these inputs", "explain", f"hf:{tmp_path}", *["--input", "1x4:int64"] * 4)


MODELS = """
import torch

class Gathering(torch.nn.Module):
    def forward(self, x, mask, other):
        return x * mask[torch.arange(x.shape[0])] + other.sum(0)

def gathering():
    return Gathering(), ()
"""


@pytest.mark.parametrize(
    ("texts", "other_is_free"),
    [(["1..8x3"] * 3, True), (["n=1..8x3", "nx3", "m=1..8x3"], True), (["n=1..8x3", "n,3", "nx3"], False)],
)
def test_axes_are_tied_by_name_or_by_need(tmp_path, texts, other_is_free):
    (tmp_path / "models.py").write_text(MODELS)
    model = load_model(f"{tmp_path}/models.py:gathering", parse_inputs(texts))
    program = torch.export.export(model.source, model.example_inputs, dynamic_shapes=model.dynamic_shapes)
    x, mask, other = (str(node.meta["val"].shape[0]) for node in program.graph.find_nodes(op="placeholder"))
    assert x == mask and (other != x) == other_is_free


def test_names_may_hold_an_x():
    first, second = parse_inputs(["ctx=1..4xctx2=2..9x3:int64", "ctx2xctx"])
    assert first == InputSpec((4, 9, 3), torch.int64, {0: 1, 1: 2}, {0: "ctx", 1: "ctx2"})
    assert second == InputSpec((9, 4), torch.float32, {0: 2, 1: 1}, {0: "ctx2", 1: "ctx"})


@pytest.mark.parametrize(
    ("texts", "cause"),
    [(["n=1..4", "n=1..5"], "another range"), (["nx3"], "first use of a name"), (["n=4x3"], "needs a range")],
)
def test_bad_names(texts, cause):
    with pytest.raises(ptekit.PtekitError, match=cause):
        parse_inputs(texts)
