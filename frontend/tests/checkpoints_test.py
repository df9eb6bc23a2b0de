"""A hub model has its checkpoint's weights, all of them and no others, or it is refused."""

import json

import pytest
import safetensors.torch
import timm
import torch
import transformers
from torch.testing import assert_close

from ptekit import PtekitError
from ptekit.frontend.sources.models.hubs import build_model, config_of, from_hub
from ptekit.tests.support.commands import invoke
from ptekit.tests.support.decoders import small

BASE = transformers.AutoModel
CAUSAL = transformers.AutoModelForCausalLM
MASKED = transformers.AutoModelForMaskedLM
CLASSIFIER = transformers.AutoModelForSequenceClassification
TAGGER = transformers.AutoModelForTokenClassification
ANSWERER = transformers.AutoModelForQuestionAnswering


def edit(folder, weights=None, **settings):
    """Passes the saved weights through a function, and changes the config."""
    if weights:
        file = folder / "model.safetensors"
        safetensors.torch.save_file(weights(safetensors.torch.load(file.read_bytes())), file)
    config = folder / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | settings))


def saved(folder, family, kind, weights=None, **settings):
    model = small(family, kind)
    model.save_pretrained(folder)
    edit(folder, weights, **settings)
    return model


def prefixed(prefix):
    return lambda weights: {prefix + name: weight for name, weight in weights.items()}


def without(part):
    return lambda weights: {name: weight for name, weight in weights.items() if part not in name}


def adding(*names):
    return lambda weights: weights | {name: torch.ones(2) for name in names}


def loaded(folder):
    return from_hub("hf", str(folder), True, torch.float32)[0].model


def assert_same(model, original):
    assert type(model) is type(original)
    assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "module._orig_mod.", "_orig_mod.module."])
@pytest.mark.parametrize(("family", "kind"), [("bert", CLASSIFIER), ("gpt2", CAUSAL), ("vit", BASE)])
def test_a_wrappers_prefix_is_taken_off(tmp_path, prefix, family, kind):
    original = saved(tmp_path, family, kind, prefixed(prefix))
    assert_same(loaded(tmp_path), original)


def test_layers_that_were_compiled_singly(tmp_path):
    def compiled(weights):
        return {name.replace(".mlp.", "._orig_mod.mlp."): weight for name, weight in weights.items()}

    original = saved(tmp_path, "llama", CAUSAL, compiled)
    assert_same(build_model(CAUSAL, str(tmp_path), config_of(str(tmp_path)), True, torch.float32), original)


@pytest.mark.parametrize(
    ("weights", "settings", "message"),
    [
        (prefixed("net."), {}, "no weights for bert.embeddings"),
        (without("classifier"), {}, "no weights for classifier.bias, classifier.weight"),
        (without("pooler"), {}, "no weights for bert.pooler.dense.bias"),
        (None, {"num_hidden_layers": 3}, r"no weights for bert.encoder.layer.2.* and 13 more"),
        (None, {"num_hidden_layers": 1}, "no place for bert.encoder.layer.1"),
        (None, {"vocab_size": 50}, r"word_embeddings.weight \(\[96, 32\], where the model has \[50, 32\]\)"),
        (adding("bert.encoder.layer.0.output.dense.lora_A.weight"), {}, "no place for .*lora_A"),
    ],
)
def test_weights_that_do_not_fit_are_named(tmp_path, weights, settings, message):
    saved(tmp_path, "bert", CLASSIFIER, weights, **settings)
    with pytest.raises(PtekitError, match=message):
        loaded(tmp_path)
    with pytest.raises(PtekitError, match=message):
        build_model(CLASSIFIER, str(tmp_path), config_of(str(tmp_path)), True, torch.float32)


@pytest.mark.parametrize(
    ("weights", "settings", "message"),
    [
        (adding("crf.transitions"), {}, "no place for crf.transitions"),
        (None, {"architectures": ["BertModel"]}, "no place for classifier.bias"),
        (None, {"architectures": ["MyTagger"]}, "MyTagger, which is not a class of transformers"),
    ],
)
def test_a_head_is_left_out_only_for_a_task(tmp_path, weights, settings, message):
    original = saved(tmp_path, "bert", CLASSIFIER, weights, **settings)
    with pytest.raises(PtekitError, match=message):
        loaded(tmp_path)
    assert_same(
        build_model(BASE, str(tmp_path), config_of(str(tmp_path)), True, torch.float32), original.bert
    )


def test_leftovers_of_pretraining_and_of_old_versions_do_not_matter(tmp_path):
    leftovers = adding("cls.predictions.bias", "bert.pooler.dense.bias", "bert.embeddings.position_ids")
    original = saved(tmp_path, "bert", TAGGER, leftovers)
    assert_same(loaded(tmp_path), original)


def test_a_pooler_without_weights_gives_no_output(tmp_path):
    original = saved(tmp_path, "bert", BASE, without("pooler"))
    ids = torch.tensor([[3, 4, 5]])
    assert_close(dict(loaded(tmp_path)(ids)), {"last_hidden_state": original(ids).last_hidden_state})


def test_a_base_model_whose_config_names_its_pretraining_class(tmp_path):
    original = saved(tmp_path, "bert", BASE, architectures=["BertForMaskedLM"])
    assert_same(loaded(tmp_path), original)


@pytest.mark.parametrize(
    ("family", "kind"),
    [*(("bert", kind) for kind in (BASE, MASKED, CLASSIFIER, TAGGER, ANSWERER)), ("llama", CAUSAL)],
)
def test_without_architectures_the_weights_choose_the_class(tmp_path, family, kind):
    original = saved(tmp_path, family, kind, architectures=None)
    assert_same(loaded(tmp_path), original)


@pytest.mark.parametrize("family", ["llama", "a_new_family"])
def test_custom_code_is_refused_without_a_prompt(tmp_path, monkeypatch, family):
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it prompted"))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    saved(tmp_path, "llama", CAUSAL, model_type=family, auto_map=classes)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    result = invoke("explain", f"hf:{tmp_path}")
    assert result.exit_code == 2 and "is built by custom code (own.OwnConfig)" in result.stderr
    assert "trust_remote_code" not in result.output and not (tmp_path / "ran").exists()


def test_code_that_transformers_includes_is_not_needed(tmp_path):
    original = saved(tmp_path, "llama", CAUSAL, auto_map={"AutoModelForCausalLM": "own.LlamaForCausalLM"})
    assert_same(loaded(tmp_path), original)


def test_an_adapter_is_not_left_out(tmp_path):
    saved(tmp_path, "llama", CAUSAL)
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(PtekitError, match="PEFT adapter"):
        loaded(tmp_path)


def test_a_quantized_checkpoint_is_not_taken_for_floats(tmp_path):
    saved(tmp_path, "llama", CAUSAL, quantization_config={"quant_method": "novel"})
    with pytest.raises(PtekitError, match="quantized by novel"):
        loaded(tmp_path)


def timm_folder(folder, name, weights=None, **settings):
    model = timm.create_model(name, num_classes=5)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=True)
    edit(folder, weights, **settings)
    return model


def test_timm_loads_a_compiled_models_weights(tmp_path):
    original = timm_folder(tmp_path, "test_resnet", prefixed("_orig_mod."))
    assert_same(from_hub("timm", f"local-dir:{tmp_path}", True, torch.float32)[0], original)


@pytest.mark.parametrize(
    ("name", "weights", "settings", "message"),
    [
        ("test_resnet", None, {"model_args": {"num_classes": 7}}, "no weights for fc.weight, fc.bias"),
        ("test_resnet", None, {"num_classes": 7, "model_args": {}}, "another shape for fc.weight"),
        # timm never loads this family strictly.
        ("dla46x_c", without("level2."), {}, "no weights for level2"),
        ("dla46x_c", adding("extra.weight"), {}, "no place for extra.weight"),
    ],
)
def test_timm_weights_that_do_not_fit_are_named(tmp_path, name, weights, settings, message):
    timm_folder(tmp_path, name, weights, **settings)
    with pytest.raises(PtekitError, match=message):
        from_hub("timm", f"local-dir:{tmp_path}", True, torch.float32)
