"""An export of a task or of a hub's model has a manifest, in the program and beside it."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from executorch.runtime import Runtime

import ptekit
from ptekit.frontend.records.manifest.layout import SourceModel
from ptekit.frontend.records.manifest.schema import manifest_schema
from ptekit.frontend.sources.models.descriptions import Description, hugging_face_source
from ptekit.frontend.sources.models.hubs import from_hub
from ptekit.frontend.tests.json_schema import violations
from ptekit.frontend.verification.manifests import manifest_mismatch
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.decoders import WORDS, saved, small

CONTEXT = 512
LABELS = ["thé", 'say "a"', "猫🐈"]
OWN_MODEL = Description(SourceModel("hf", None, None, None, has_random_weights=True))
LINEAR = torch.nn.Linear(4, 2).eval()
X = (torch.ones(1, 4),)


def manifest_beside(program):
    manifest = json.loads(program.with_suffix(".manifest.json").read_text(encoding="ascii"))
    assert violations(manifest, manifest_schema()) == []
    return manifest


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    name = saved(small("llama", num_hidden_layers=1), folder / "private-model")
    flags = ["--task", "text-generation", "--context", CONTEXT, "--quantize", "int8", "--weights-file"]
    result_of("export", name, *flags, "-o", folder / "chat.pte")
    return folder / "chat.pte"


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """Returns the name of a classifier of photos that has several labels at once, and its program."""
    folder = tmp_path_factory.mktemp("classifier")
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1], "layer_type": "basic"}
    config = transformers.ResNetConfig(
        **sizes, id2label=dict(enumerate(LABELS)), problem_type="multi_label_classification"
    )
    transformers.ResNetForImageClassification(config).save_pretrained(folder / "model")
    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 24}, image_std=[0.5, 0.25, 1])
    processor.save_pretrained(folder / "model")
    result_of("export", f"hf:{folder / 'model'}", "-o", folder / "m.pte")
    return f"hf:{folder / 'model'}", folder / "m.pte"


@pytest.fixture
def linear(tmp_path):
    ptekit.lower(LINEAR, X, description=OWN_MODEL, weights_file=True).save(tmp_path / "m.pte")
    return tmp_path / "m.pte"


def test_a_language_models_methods_tokenizer_and_needs(chat):
    manifest = manifest_beside(chat)
    assert (manifest["task"], list(manifest["methods"])) == ("text-generation", ["forward"])
    tokens, position = manifest["methods"]["forward"]["inputs"]
    assert (tokens["name"], tokens["dtype"], position["shape"]) == ("tokens", "int64", [1])
    assert tokens["dynamic_axes"] == [{"axis": 1, "min": 1, "max": 128, "step": 1, "symbol": 0}]
    assert [output["name"] for output in manifest["methods"]["forward"]["outputs"]] == ["logits"]
    assert manifest["constants"]["get_max_context_len"] == CONTEXT
    tokenizer = manifest["tokenizer"]
    assert (tokenizer["vocabulary"], tokenizer["stop_tokens"]) == (len(WORDS), [2])
    assert tokenizer["special_tokens"]["bos"] == {"text": "<s>", "id": 1}
    assert "it has no WordLevel model" in tokenizer["cpp"]["problem"]
    assert manifest["precision"]["quantize"] == "int8" and manifest["precision"]["weight_encodings"]["int8"]
    assert [backend["id"] for backend in manifest["requires"]["backends"]] == ["VulkanBackend"]
    assert manifest["requires"]["cpu_kernels"] == ["aten::index_select.out"]


def test_memory_counts_the_kv_cache(chat):
    # Keys and values each have two heads of eight float32 numbers.
    cache_bytes = 2 * CONTEXT * 2 * 8 * 4
    beyond_activations = manifest_beside(chat)["memory"]["working_bytes"]
    beyond_activations -= ptekit.inspect(chat).method().allocated_bytes
    assert cache_bytes <= beyond_activations <= 1.5 * cache_bytes


def test_each_file_has_its_size_and_digest(chat):
    files = manifest_beside(chat)["files"]
    assert list(files) == [".pte", ".ptd", ".tokenizer.json", ".chat_template.jinja"]
    for suffix, entry in files.items():
        data = chat.with_suffix(suffix).read_bytes()
        assert entry == {"bytes": len(data), "sha256": hashlib.sha256(data).hexdigest()}


def test_the_runtime_gives_the_same_but_for_the_programs_own_digest(chat, classifier):
    """It needs neither the weights file nor the program's backend for that."""
    for program in (chat, classifier[1]):
        (text,) = Runtime.get().load_program(program).load_method("get_manifest").execute([])
        expected = manifest_beside(program)
        expected["files"][".pte"] = {"bytes": None, "sha256": None}
        assert json.loads(text) == expected
        assert invoke("manifest", program).stdout == program.with_suffix(".manifest.json").read_text()


def test_a_hub_classifiers_steps_and_labels(classifier):
    manifest = manifest_beside(classifier[1])
    decode, resize, normalize, given = manifest["preprocessing"]
    assert (decode["channels"], resize["height"], resize["width"]) == (3, 16, 24)
    assert (normalize["std"], given["input"]) == ([0.5, 0.25, 1], "pixel_values")
    assert [step["step"] for step in manifest["postprocessing"]] == ["sigmoid", "top_k"]
    assert (manifest["task"], manifest["labels"]) == ("image-classification", LABELS)


def test_the_bytes_hold_no_path_and_depend_on_none(chat, classifier, tmp_path):
    name, program = classifier
    shutil.copytree(name.removeprefix("hf:"), tmp_path / "moved")
    result_of("export", f"hf:{tmp_path / 'moved'}", "-o", tmp_path / "other.pte")
    for suffix in (".pte", ".manifest.json"):
        assert (tmp_path / f"other{suffix}").read_bytes() == program.with_suffix(suffix).read_bytes()
    assert "private-model" not in json.dumps(manifest_beside(chat))


def test_a_hubs_model_has_its_name_and_revision(tmp_path, monkeypatch):
    repository = tmp_path / "models--acme--net"
    for path, text in {"refs/main": "abc123", "snapshots/abc123/config.json": "{}"}.items():
        (repository / path).parent.mkdir(parents=True)
        (repository / path).write_text(text)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    source = hugging_face_source("acme/net", transformers.ResNetConfig(), pretrained=True)
    assert source == SourceModel("hf", "acme/net", "abc123", "resnet", has_random_weights=False)
    for folder in ("", "a/deleted/folder", "deleted/folder", "/home/me/net"):
        assert hugging_face_source(folder, None, pretrained=True).name is None


@pytest.mark.parametrize(
    ("hub", "name", "task"),
    [
        ("timm", "test_resnet", "image-classification"),
        ("torchvision", "squeezenet1_1", "image-classification"),
        ("torchvision", "lraspp_mobilenet_v3_large", "image-segmentation"),
    ],
)
def test_the_other_hubs_say_what_a_model_is_for(hub, name, task):
    description = from_hub(hub, name, pretrained=False, dtype=torch.float16)[2].description
    assert (description.task, description.dtype) == (task, "float16")
    assert (description.source.architecture, description.source.has_random_weights) == (name, True)


def test_the_schema_refuses_what_is_no_manifest(classifier):
    schema = result_of("manifest", "--schema")
    manifest = manifest_beside(classifier[1])
    assert violations(manifest, schema) == []
    for change in ({"version": 2}, {"labels": [1]}, {"postprocessing": [{"step": "top_k"}]}, {"memory": {}}):
        assert violations(manifest | change, schema)


def test_verify_and_run_pass_over_the_manifests_method(linear):
    result = ptekit.verify(linear, LINEAR, X)
    assert result.passed and result.unchecked == []
    with ptekit.load(linear) as program:
        torch.testing.assert_close(program(*X), LINEAR(*X))


@pytest.mark.parametrize(
    ("suffix", "edit", "cause"),
    [
        (".manifest.json", lambda data: data.replace(b'"labels": null', b'"labels": []'), "differ in labels"),
        (".manifest.json", lambda data: data[:100], "it is not JSON"),
        (".pte", lambda data: data + b"\0", "differ in files"),
        (".ptd", lambda data: data + b"\0", "m.ptd does not match the manifest"),
    ],
)
def test_a_file_that_has_changed_is_noticed(linear, suffix, edit, cause):
    path = linear.with_suffix(suffix)
    path.write_bytes(edit(path.read_bytes()))
    assert cause in manifest_mismatch(linear, None, [])


def test_a_manifest_may_be_reformatted_or_missing(linear):
    path = linear.with_suffix(".manifest.json")
    path.write_text(json.dumps(manifest_beside(linear) | {"ours": 1}, sort_keys=True))
    unchecked = []
    assert (manifest_mismatch(linear, None, unchecked), unchecked) == (None, [])
    path.unlink()
    assert manifest_mismatch(linear, None, unchecked) is None and "there is no" in unchecked[0]


def test_a_program_with_no_manifest_keeps_no_earlier_one(linear):
    path = linear.with_suffix(".manifest.json")
    earlier = path.read_bytes()
    assert ptekit.lower(LINEAR, X).save(linear) == [linear] and not path.exists()
    assert_refused("has no manifest", "manifest", linear)
    path.write_bytes(earlier)
    assert "from another export" in ptekit.verify(linear, LINEAR, X).failure


def test_the_users_own_file_of_that_name_is_spared(classifier, tmp_path):
    Path(tmp_path, "m.manifest.json").write_text('{"mine": true}')
    assert_refused("which is not one of ptekit's", "export", classifier[0], "-o", tmp_path / "m.pte")
    ptekit.lower(LINEAR, X).save(tmp_path / "m.pte")
    assert manifest_mismatch(tmp_path / "m.pte", None, []) is None
    assert contents(tmp_path)["m.manifest.json"] == b'{"mine": true}'


def test_the_manifest_is_written_with_the_other_files_or_not_at_all(linear):
    before = contents(linear.parent)
    lowered = ptekit.lower(torch.nn.Linear(4, 3).eval(), X, description=OWN_MODEL, weights_file=True)

    def fill_the_disk(_):
        raise OSError("no space")

    with pytest.raises(ptekit.PtekitError, match="no space"):
        lowered.save(linear, beside={linear.with_name("last"): fill_the_disk})
    assert contents(linear.parent) == before
    lowered.save(linear)
    assert manifest_beside(linear) == lowered.manifest


def test_the_name_of_the_manifests_method_is_taken():
    with pytest.raises(ptekit.PtekitError, match="choose another name"):
        ptekit.lower(LINEAR, X, constant_methods={"get_manifest": 1}, description=OWN_MODEL)
