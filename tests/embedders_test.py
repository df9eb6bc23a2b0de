"""Embedders, against `SentenceTransformer.encode`."""

import json
import shutil

import httpx2
import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from safetensors.torch import load_file, save_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import ptekit
from ptekit.frontend.records.samples import read_samples
from ptekit.frontend.tasks.embedders import embedder
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.compare import assert_close
from ptekit.tests.support.decoders import small, tokenizer
from ptekit.tests.support.payloads import cpu_kernels
from ptekit.tests.support.runners import on_each_runner

TASK = "feature-extraction"
LONG_TEXT = " ".join(f"W{number}" for number in range(30))


def backbone(folder, family="bert", *, has_chat_template=False, **settings):
    small(family, transformers.AutoModel, num_hidden_layers=1).save_pretrained(folder)
    words = tokenizer()
    words.chat_template = words.chat_template if has_chat_template else None
    words.save_pretrained(folder)
    return modules.Transformer(str(folder), **settings)


def exported(model, folder, **settings):
    lowered = ptekit.lower(model, task=TASK, **settings)
    assert (len(lowered.report.partitions), cpu_kernels(lowered.buffer)) == (1, []), lowered.report
    return lowered.save(folder / "m.pte")[0]


def assert_runs_as_encode(program, model, text):
    found = result_of("run", program, "--prompt", text)
    assert_close(torch.tensor(found["embedding"]), model.encode(text, convert_to_tensor=True), 1e-3)
    return found


@pytest.fixture(scope="module")
def elaborate(tmp_path_factory):
    """Returns a folder with many settings, the library's model from it, and its file."""
    folder = tmp_path_factory.mktemp("elaborate")
    steps = [
        backbone(folder / "backbone", max_seq_length=20, do_lower_case=True),
        modules.Pooling(32, modules.Pooling.POOLING_MODES, include_prompt=False),
        modules.Dense(192, 32, use_residual=True),
        modules.Dropout(),
        modules.LayerNorm(32),
        modules.Normalize(),
    ]
    prompts = {"prompts": {"query": "w7 w8 "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=steps, truncate_dim=16, **prompts).save(
        str(folder / "model"), create_model_card=False
    )
    return (
        folder / "model",
        SentenceTransformer(str(folder / "model")).eval(),
        exported(folder / "model", folder),
    )


def test_run_gives_what_encode_gives(elaborate):
    _, model, program = elaborate
    assert len(assert_runs_as_encode(program, model, "W1 w2 </s> w3")["embedding"]) == 16
    assert assert_runs_as_encode(program, model, LONG_TEXT)["truncated_tokens"] == 12


@on_each_runner
@pytest.mark.parametrize("side", ["right", "left"])
def test_padding_is_left_out_as_in_a_batch(elaborate, side, run):
    _, model, program = elaborate
    texts = ["w1", LONG_TEXT]
    options = {"processing_kwargs": {"text": {"padding_side": side}}}
    batch = model.preprocess(texts, prompt="w7 w8 ", **options)
    calls = list(zip(batch["input_ids"][:, None], batch["attention_mask"][:, None], strict=True))
    assert batch["attention_mask"][0, 0] == (side == "right")
    expected = model.encode(texts, convert_to_tensor=True, **options)
    assert_close(run(program.read_bytes(), calls), list(expected[:, None]), 1e-3)


def test_verify_and_samples_ask_the_library_and_not_the_trace(elaborate, tmp_path, monkeypatch):
    folder, model, program = elaborate
    assert ptekit.verify(program, folder).passed

    # A fault of ptekit's that shows only in a long text, which the export's own check does not try.
    forward = embedder.Embedder.forward
    monkeypatch.setattr(
        embedder.Embedder, "forward", lambda self, x, mask: forward(self, x, mask) + (mask.sum() > 15)
    )
    result_of(
        "export", f"hf:{folder}", "--task", TASK, "-o", tmp_path / "m.pte", "--samples", tmp_path / "s.ptd"
    )
    assert not ptekit.verify(tmp_path / "m.pte", folder).passed
    (tokens, mask), (sample,) = read_samples(tmp_path / "s.ptd")["forward"][-1]
    features = model({"input_ids": tokens, "attention_mask": mask, "prompt_length": 2})
    assert tokens.shape == (1, 20)
    torch.testing.assert_close(sample, features["sentence_embedding"][:, :16])


def test_a_router_takes_its_default_route(tmp_path):
    query = [modules.StaticEmbedding(tokenizer(), embedding_dim=32)]
    document = [backbone(tmp_path / "backbone", "mpnet"), modules.Pooling(32, "cls")]
    model = SentenceTransformer(modules=[modules.Router.for_query_document(query, document)])
    model.save(str(tmp_path / "model"), create_model_card=False)
    assert_runs_as_encode(exported(tmp_path / "model", tmp_path, context=16), model, "w1 w2 w3")


def test_a_static_embedder_is_exported_as_an_object(tmp_path):
    model = SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer(), embedding_dim=32)])
    program = exported(model, tmp_path)
    assert_runs_as_encode(program, model, "w1 w2 w3")
    assert ptekit.verify(program, model).passed


def test_a_language_model_gets_the_librarys_pooling_and_chat_template(tmp_path):
    small("llama", num_hidden_layers=1).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    program = exported(tmp_path / "model", tmp_path, context=16)
    assert_runs_as_encode(program, SentenceTransformer(str(tmp_path / "model")), 'w1 "w2"\nw3')


def edit_json(path, change):
    contents = json.loads(path.read_text())
    change(contents)
    path.write_text(json.dumps(contents))


def drop_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["encoder.layer.0.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


def break_link(path):
    path.unlink()
    path.symlink_to("gone")


DAMAGES = {
    "no weights for encoder.layer.0.output.dense.weight": drop_a_weight,
    "modules.json: it is a folder or a broken link": lambda folder: break_link(folder / "modules.json"),
    "its module my.Pooling is custom code": lambda folder: edit_json(
        folder / "modules.json", lambda entries: entries[1].update(type="my.Pooling")
    ),
    "the activation my.Swish": lambda folder: edit_json(
        folder / "2_Dense/config.json", lambda config: config.update(activation_function="my.Swish")
    ),
    "it is a SparseEncoder": lambda folder: edit_json(
        folder / "config_sentence_transformers.json", lambda config: config.update(model_type="SparseEncoder")
    ),
    "is custom code (my.Words)": lambda folder: edit_json(
        folder / "tokenizer_config.json",
        lambda config: config.update(auto_map={"AutoTokenizer": ["my.Words", None]}),
    ),
}


@pytest.mark.parametrize("cause", DAMAGES)
def test_a_folder_that_would_give_another_model_is_refused(elaborate, cause, tmp_path):
    DAMAGES[cause](folder := shutil.copytree(elaborate[0], tmp_path / "model"))
    assert_refused(cause, "export", f"hf:{folder}", "--task", TASK, "-o", tmp_path / "m.pte")


@pytest.mark.parametrize(
    "file", ["modules.json", "config_sentence_transformers.json", "5_Normalize/config.json"]
)
def test_a_file_that_cannot_be_fetched_is_not_taken_for_absent(elaborate, file, monkeypatch, tmp_path):
    """The hub is a mock, which serves the folder but fails on one file."""
    folder = elaborate[0]

    def download(_, name):
        if name != file and (folder / name).exists():
            return str(folder / name)
        response = httpx2.Response(503 if name == file else 404, request=httpx2.Request("HEAD", "/"))
        raise LocalEntryNotFoundError("not in the cache") from HfHubHTTPError("failed", response=response)

    def from_the_folder(load):
        return lambda _, **settings: load(folder, **settings)

    model = transformers.AutoModel.from_pretrained(folder)
    model.name_or_path = "someone/embedder"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    for kind in (
        transformers.AutoConfig,
        transformers.AutoTokenizer,
        transformers.AutoProcessor,
        transformers.AutoModel,
    ):
        monkeypatch.setattr(kind, "from_pretrained", from_the_folder(kind.from_pretrained))
    monkeypatch.setattr(
        transformers.PreTrainedConfig, "get_config_dict", lambda *_, **rest: (model.config.to_dict(), {})
    )
    with pytest.raises(ptekit.PtekitError, match=f"cannot tell whether hf:someone/embedder has a {file}"):
        ptekit.lower(model, task=TASK)
