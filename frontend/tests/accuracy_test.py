"""`ptekit verify --on DATA --max-loss X`, against figures from the models' own libraries."""

import copy
import json
import math
import wave

import numpy as np
import pytest
import skimage.data
import timm
import tokenizers
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer
from torch import nn

import ptekit
from ptekit.exir_ext.channels import announce
from ptekit.frontend.execution.measures import COSINE, TOP_1_AGREEMENT, mean_loss
from ptekit.frontend.sources.models.hub_cards import timm_card
from ptekit.frontend.tasks import load_task
from ptekit.tests.support.commands import assert_refused, invoke, result_of
from ptekit.tests.support.decoders import WORDS, saved, small, tokenizer
from ptekit.tests.support.models import Function, randn, seeded

TEXTS = ["w1 w2 w3", "w9", "w40 w41 w7 w7 w12 w80"]
ONE_LAYER = {"num_hidden_layers": 1}
SMALL_DECODER = {
    "decoder_layers": 1,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
}


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """Uses the interpreter, since starting the real runtime would take most of each test's time."""
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


def perturbed(model, scale=0.1):
    """Returns a copy with other weights, against which a file has a loss that eager can compute."""
    other = copy.deepcopy(model)
    for seed, weight in enumerate(other.parameters()):
        weight.data += randn(*weight.shape, seed=seed) * scale
    return other


def task_file(model, task, folder, context=12, **settings):
    settings = {"tokenizer": tokenizer(), "options": {"exact_gelu": True}} | settings
    return ptekit.lower(model, task=task, context=context, **settings).save(folder / "m.pte")[0]


def losses(result):
    return [each.loss for each in result.accuracy.inputs]


def cosine_distances(one, other):
    return (1 - torch.cosine_similarity(one, other, -1)).tolist()


def kl_divergences(expected, actual):
    distributions = (torch.distributions.Categorical(logits=logits) for logits in (expected, actual))
    return torch.distributions.kl_divergence(*distributions).detach().flatten()


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """Returns a file, and the folders of its own model and of another."""
    folder = tmp_path_factory.mktemp("embedder")
    model = small("bert", transformers.AutoModel, **ONE_LAYER)
    words = tokenizer()
    words.chat_template = None
    for name, each in (("own", model), ("other", perturbed(model))):
        each.save_pretrained(folder / name)
        words.save_pretrained(folder / name)
    return (
        task_file(folder / "own", "feature-extraction", folder, tokenizer=None),
        folder / "own",
        folder / "other",
    )


def test_an_embedders_loss_is_1_minus_the_cosine_to_encode(embedder, tmp_path):
    program, own, other = embedder
    (first := tmp_path / "notepad.txt").write_text(f"{TEXTS[0]} \r\n\r\n{TEXTS[1]}", "utf-16", newline="")
    (second := tmp_path / "more").write_text(f"{TEXTS[2]}\n")
    vectors = (SentenceTransformer(str(name)).encode(TEXTS, convert_to_tensor=True) for name in (own, other))
    expected = cosine_distances(*vectors)
    mean = sum(expected) / 3
    arguments = ("verify", program, f"hf:{other}", "--on", first, "--on", second, "--max-loss")

    found = result_of(*arguments, mean * 1.01)["accuracy"]
    assert (found["measure"], found["value"]) == ("cosine", pytest.approx(1 - mean, abs=1e-5))
    assert [each["input"] for each in found["inputs"]] == [f"{first}:1", f"{first}:3", f"{second}:1"]
    assert [each["loss"] for each in found["inputs"]] == pytest.approx(expected, abs=1e-5)
    worst = TEXTS[np.argmax(expected)]
    assert found["worst"][0]["text"] == worst

    failed = invoke(*arguments, mean * 0.99)
    assert failed.exit_code == 1 and "above the limit" in failed.stderr
    assert worst in next(line for line in failed.stdout.splitlines() if line.startswith("worst"))


def test_without_a_limit_the_usual_comparison_decides(embedder):
    program, own, other = embedder
    steps = []
    with announce.listening(steps.append):
        right = ptekit.verify(program, own, on=TEXTS)
    assert right.passed and right.trials and right.accuracy.loss < 1e-6
    assert any(step.startswith("measuring input 3 of 3") for step in steps)
    assert not ptekit.verify(program, other, on=TEXTS).passed


def test_bad_data_is_refused_before_the_model_is_loaded(embedder, tmp_path):
    files = {
        "long.txt": ("w1\n" + "w2 " * 13, "long.txt:2: the prompt has 13 tokens"),
        "blank.txt": (" \n\n", "blank.txt holds no text"),
        "binary.txt": ("\0\1\2", "as text"),
        "photo.JPG": ("", "the model takes text, not photos"),
        "tokens.npy": ("", "the model takes text, not arrays"),
        "table.csv": ("id,text", "is not plain text"),
    }
    arguments = ("verify", embedder[0], f"hf:{tmp_path}/no-model")
    assert_refused("holds no text", *arguments, "--on", tmp_path)
    for name, (contents, cause) in files.items():
        (tmp_path / name).write_text(contents)
        assert_refused(cause, *arguments, "--on", tmp_path / name)
    assert_refused("there is no file or folder", *arguments, "--on", tmp_path / "absent.txt")
    assert_refused("give that with --on", *arguments, "--max-loss", 0.1)
    for limit in ("nan", "inf", "-1"):
        assert_refused("finite number", *arguments, "--on", tmp_path, "--max-loss", limit)
    for data, cause in (
        ([], "no inputs"),
        (["w1", "absent.txt"], "there is no file"),
        (3, "a path or a list"),
    ):
        with pytest.raises(ptekit.PtekitError, match=cause):
            ptekit.verify(embedder[0], embedder[1], on=data)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = small("llama", **ONE_LAYER)
    return model, task_file(model, "text-generation", tmp_path_factory.mktemp("llama"))


def test_a_decoders_loss_is_the_kl_divergence_per_token(llama):
    model, program = llama
    other = perturbed(model)
    rows = [torch.tensor([tokenizer().encode(text)]) for text in TEXTS]
    expected = [kl_divergences(other(row).logits, model(row).logits) for row in rows]
    result = ptekit.verify(program, other, on=TEXTS, max_loss=1e-3)
    assert losses(result) == pytest.approx([float(each.mean()) for each in expected], rel=1e-3)
    assert result.accuracy.loss == pytest.approx(float(torch.cat(expected).mean()), rel=1e-3)
    assert (result.accuracy.measure, result.passed) == ("KL divergence", False)


def test_a_long_text_is_measured_at_tokens_that_are_spread_over_it(llama, monkeypatch):
    monkeypatch.setattr("ptekit.frontend.tasks.text_generation.MOST_POSITIONS", 3)
    model, program = llama
    other = perturbed(model)
    row = torch.tensor([tokenizer().encode(TEXTS[2] + " w5")])
    expected = kl_divergences(other(row).logits, model(row).logits)[[0, 3, 6]]
    result = ptekit.verify(program, other, on=[TEXTS[2] + " w5"], max_loss=1)
    assert result.accuracy.loss == pytest.approx(float(expected.mean()), rel=1e-3)


def test_another_tokenizer_beside_the_file_fails_it(llama, tmp_path):
    model, program = llama
    saved(model, tmp_path)
    path = tmp_path / "tokenizer.json"
    path.write_text(path.read_text().replace('"w9"', '"w9_"'))
    result = ptekit.verify(program, tmp_path, on=TEXTS, max_loss=1)
    assert [loss < 1e-6 for loss in losses(result)] == [True, False, True]
    assert "other tokens" in str(result.error)


def test_an_encoder_decoder_follows_the_models_own_reply(tmp_path):
    model = small("bart", transformers.AutoModelForSeq2SeqLM, **ONE_LAYER, **SMALL_DECODER)
    other = perturbed(model)
    row = torch.tensor([tokenizer().encode(TEXTS[0])])
    reply = other.generate(row, max_new_tokens=6, do_sample=False, num_beams=1)[:, :-1]
    expected = kl_divergences(*(each(row, decoder_input_ids=reply).logits for each in (other, model)))
    program = task_file(model, "text2text-generation", tmp_path, context=6)
    result = ptekit.verify(program, other, on=TEXTS[:1], max_loss=100)
    assert result.passed and result.accuracy.loss == pytest.approx(float(expected.mean()), rel=1e-3)


def test_a_file_that_is_wrong_only_on_real_words_fails_with_no_data(tmp_path):
    """The file overflows on one common word, as a T5 did in fp16, and random tokens miss that word."""
    vocabulary = {word: number for number, word in enumerate([*WORDS, "the", *map(str, range(4000))])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    own = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    model = small("llama", vocab_size=len(vocabulary), **ONE_LAYER)
    overflowing = copy.deepcopy(model)
    overflowing.model.embed_tokens.weight.data[vocabulary["the"]] = math.inf
    program = task_file(overflowing, "text-generation", tmp_path, tokenizer=own)

    result = ptekit.verify(program, model)
    assert result.trials and not any(trial.mismatch for trial in result.trials)
    assert "on natural inputs" in str(result.error)
    gated = ptekit.verify(program, model, on=["w1 w2", "w1 the"], max_loss=1e9)
    assert losses(gated) == [pytest.approx(0, abs=1e-6), math.inf] and not gated.passed


def test_speech_is_measured_by_its_word_error_rate(tmp_path):
    sizes = {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 8}
    kind = transformers.AutoModelForSpeechSeq2Seq
    model = small("whisper", kind, **sizes, **ONE_LAYER, **SMALL_DECODER, decoder_start_token_id=1)
    settings = {"decoder_start_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "max_length": 8}
    model.generation_config = transformers.GenerationConfig(**settings, suppress_tokens=list(range(8)))
    extractor = transformers.WhisperFeatureExtractor(8, chunk_length=1)
    other = perturbed(model)
    for name, each in (("own", model), ("other", other)):
        saved(each, tmp_path / name)
        extractor.save_pretrained(tmp_path / name)
    program = task_file(tmp_path / "own", "automatic-speech-recognition", tmp_path, context=None)
    samples = np.random.default_rng(0).integers(-9000, 9000, 8000, dtype="<i2")
    (folder := tmp_path / "sounds").mkdir()
    with wave.open(str(folder / "a.wav"), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    features = extractor(samples / 2**15, sampling_rate=16_000, return_tensors="pt").input_features
    transcripts = [tokenizer().decode(each.generate(features)[0]) for each in (other, model)]

    right = ptekit.verify(program, tmp_path / "own", on=folder)
    assert right.passed and right.accuracy.loss == 0
    assert {trial.method for trial in right.natural_trials} == {"encoder", "decoder"}
    wrong = ptekit.verify(program, tmp_path / "other", on=folder, max_loss=0.05)
    (worst,) = wrong.accuracy.worst
    assert ([worst.expected, worst.actual], wrong.passed) == (transcripts, False)


@pytest.mark.parametrize(
    ("expected", "actual", "rate"),
    [
        ("Hello, world!", " hello world", 0),
        ("a b c d", "a x c d e", 2 / 4),
        ("a b c d", "b c d", 1 / 4),
        ("a b", "", 1),
        ("", "a b", 2),
        ("今日は晴れ。", "今日は雨れ", 1 / 5),
    ],
)
def test_word_error_rate(expected, actual, rate):
    assert load_task("automatic-speech-recognition").measure.score(expected, actual).loss == rate


def test_the_word_error_rate_of_a_set_counts_words_and_not_recordings():
    measure = load_task("automatic-speech-recognition").measure
    assert mean_loss([measure.score("a", "b"), measure.score("a b c", "a b c")]) == 1 / 4


@pytest.mark.parametrize("measure", [COSINE, TOP_1_AGREEMENT, load_task("text-generation").measure])
def test_a_nan_or_a_wrong_shape_is_the_worst_loss(measure):
    right = torch.tensor([[3.0, 1.0, -math.inf]])
    assert measure.score(right, right.clone()).loss == 0
    for wrong in ([[math.nan, 1, -math.inf]], [[math.inf, 1, -math.inf]], [[3, 1.0]]):
        assert measure.score(right, torch.tensor(wrong)).loss == math.inf
        assert measure.score(torch.tensor(wrong), right).loss == math.inf


def test_the_cosine_is_not_fooled_by_zeros_masks_or_indices():
    assert COSINE.score(torch.ones(2), torch.zeros(2)).loss == 1
    assert COSINE.score(torch.tensor([1, 0, -3e38]), torch.tensor([0, 1, -3e38])).loss == 1
    assert (
        COSINE.score([torch.ones(2), torch.tensor([3, 6])], [torch.ones(2), torch.tensor([4, 8])]).loss == 1
    )


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    (folder / "pets").mkdir()
    names = ["astronaut.png", "coffee.JPG", "pets/chelsea.jpeg", "rocket.bmp"]
    for name in names:
        Image.fromarray(getattr(skimage.data, (folder / name).stem)()[::4, ::4]).save(folder / name)
    for stray in (".DS_Store", "._coffee.JPG", "Thumbs.db", "pets/labels.txt"):
        (folder / stray).write_bytes(b"\0\0")
    return folder, [Image.open(folder / name) for name in names]


def test_a_classifier_gets_photos_from_its_librarys_transform(photos, tmp_path):
    folder, images = photos
    config = {"input_size": (3, 32, 32), "test_input_size": (3, 32, 32)}
    model = seeded(timm.create_model("test_resnet", num_classes=50, pretrained_cfg_overlay=config))
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    pixels = torch.stack([transform(image) for image in images])
    # With logits that are centred on these photos, each photo has a class of its own.
    model.fc.bias.data -= model(pixels).mean(0)
    recorded = timm_card(timm, model).preprocessing

    def verified(preprocessing):
        lowered = ptekit.lower(model, (pixels[:1],), preprocessing=preprocessing)
        return ptekit.verify(lowered.save(tmp_path / "m.pte")[0], model, (pixels[:1],), on=folder, max_loss=0)

    right = verified(recorded)
    assert (right.passed, right.accuracy.measure, right.accuracy.value) == (True, "top-1 agreement", 1)
    assert [each.expected for each in right.accuracy.inputs] == [
        f"class {n}" for n in model(pixels).argmax(1)
    ]
    assert right.unchecked == [f"2 files of another kind, such as {folder / 'Thumbs.db'}"]
    # A file whose record is wrong gives an app the wrong classes, though its graph is right.
    wrong = verified(recorded | {"std": [-std for std in recorded["std"]]})
    flips = model(-pixels).argmax(1) != model(pixels).argmax(1)
    assert losses(wrong) == flips.tolist() and not wrong.passed
    assert verified(None).notes == ["both got the photos as timm's transform prepares them"]


def test_a_classifier_of_text_needs_no_task(tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    model = small("bert", kind, num_labels=9, hidden_act="relu", **ONE_LAYER)
    model.classifier.bias.data[:] = 0
    name = saved(model, tmp_path / "model")
    flags = ["--input", "1x8:int64"] * 2
    result_of("export", name, *flags, "-o", tmp_path / "m.pte")
    (texts := tmp_path / "texts.txt").write_text("\n".join(TEXTS))
    arguments = ("verify", tmp_path / "m.pte", name, *flags, "--on", texts, "--max-loss", 0)
    classes = [int(model(torch.tensor([tokenizer().encode(text)])).logits.argmax()) for text in TEXTS]
    found = result_of(*arguments)["accuracy"]
    assert [each["actual"] for each in found["inputs"]] == [f"class {number}" for number in classes]
    texts.write_text("w1 " * 9)
    assert_refused("texts.txt:1: input input_ids has the shape [1, 9]", *arguments)


def test_arrays_hold_one_call_or_many(tmp_path):
    model = seeded(Function(lambda m, x, y: m.layer(x) + y, layer=nn.Linear(8, 4)))
    other = perturbed(model)
    x, y = randn(3, 8), randn(3, 4, seed=1)
    example = (x[:1], y[:1])
    (program,) = ptekit.lower(model, example).save(tmp_path / "m.pte")
    calls = list(zip(x[:, None], y[:, None], strict=True))
    np.savez(tmp_path / "batch.npz", x.double(), y)
    np.savez(tmp_path / "stack.npz", x[:, None], y[:, None])
    torch.save(calls, tmp_path / "calls.pt")
    ptekit.save_samples(tmp_path / "samples.ptd", {"forward": [(call, ()) for call in calls]})
    files = [tmp_path / name for name in ("batch.npz", "stack.npz", "calls.pt", "samples.ptd")]
    for data in (*files, calls):
        result = ptekit.verify(program, other, example, on=data, max_loss=1)
        assert losses(result) == pytest.approx(cosine_distances(model(x, y), other(x, y)), abs=1e-5), data

    for data, cause in (
        ([(x, y[:2])], "holds 2 calls, and another 3"),
        (x, "holds 1 array"),
        ([(y, y)], "axis 1"),
    ):
        with pytest.raises(ptekit.PtekitError, match=cause):
            ptekit.verify(program, model, example, on=data)


def test_one_nan_fails_any_limit_and_is_shown_first(tmp_path):
    (tmp_path / "model.py").write_text(
        "import torch\n"
        "class Root(torch.nn.Module):\n"
        "    def __init__(self, floor): super().__init__(); self.floor = floor\n"
        "    def forward(self, x): return x.clamp(min=self.floor).sqrt()\n"
        "def safe(): return Root(0.0), (torch.ones(1, 4),)\n"
        "def unsafe(): return Root(-9.0), (torch.ones(1, 4),)\n"
    )
    result_of("export", f"{tmp_path}/model.py:unsafe", "-o", program := tmp_path / "m.pte")
    np.save(data := tmp_path / "x.npy", np.float32([[1, 2, 3, 4], [1, 2, -3, 4]]))
    result = invoke("verify", program, f"{tmp_path}/model.py:safe", "--on", data, "--max-loss", 1e9, "--json")
    found = json.loads(result.stdout)
    assert (result.exit_code, found["passed"], found["accuracy"]["loss"]) == (1, False, "Infinity")
    assert found["accuracy"]["worst"][0]["input"] == f"call 1 of {data}"


def test_state_is_carried_from_input_to_input_and_then_restored(tmp_path):
    model = Function(lambda m, x: m.total.add_(x) * 1, total=torch.zeros(1, 4))
    (program,) = ptekit.lower(model, (randn(1, 4),)).save(tmp_path / "m.pte")
    assert ptekit.verify(program, model, (randn(1, 4),), on=randn(5, 4), max_loss=1e-6).passed
    assert not model.total.any()


def test_a_task_with_no_evaluator_is_measured_on_its_calls(embedder, monkeypatch):
    program, _, other = embedder
    expected = losses(ptekit.verify(program, other, on=TEXTS, max_loss=1))
    task = load_task("feature-extraction")
    monkeypatch.setattr("ptekit.frontend.tasks.feature_extraction.TASK", type(task)(task.prepare, task.run))
    assert losses(ptekit.verify(program, other, on=TEXTS, max_loss=1)) == pytest.approx(expected, abs=1e-5)
