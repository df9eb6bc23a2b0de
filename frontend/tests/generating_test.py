"""`ptekit run` under a model's generation config, against transformers' `generate` on the model itself."""

import json
import wave
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import ptekit
from ptekit.exir_ext.pte.files import PteFile
from ptekit.frontend.records.reader import Records
from ptekit.frontend.tasks.decoders.generation_config import generation_settings
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.decoders import saved, small, tokenizer

ONE_LAYER = {"num_hidden_layers": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
NARROW = {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48}
PROMPT = [9, 10, 11]


def exported(model, task, folder, context):
    lowered = ptekit.lower(model, task=task, context=context, tokenizer=tokenizer())
    return lowered.save(folder / "m.pte")[0]


@pytest.fixture(autouse=True)
def interpreter(monkeypatch):
    """Uses the interpreter, since starting the real runtime would take most of each test's time."""
    monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


@pytest.fixture
def configure(monkeypatch):
    """Changes a model's generation config, and the file's record of it as a new export would."""

    def change(model, program, settings):
        config = transformers.GenerationConfig(**model.generation_config.to_diff_dict() | settings)
        monkeypatch.setattr(model, "generation_config", config)
        record = Records(PteFile.open(program)).task
        changed = replace(record, settings=record.settings | {"generation": generation_settings(model)})
        monkeypatch.setattr(Records, "task", changed)

    return change


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    model = small("llama", num_hidden_layers=1)
    model.generation_config.suppress_tokens = list(range(3, 80))
    return model, exported(model, "text-generation", tmp_path_factory.mktemp("llama"), 24)


def library_reply(model, **settings):
    sequence = model.generate(torch.tensor([PROMPT]), do_sample=False, num_beams=1, **settings)[0].tolist()
    return [token for token in sequence[1 if model.config.is_encoder_decoder else 3 :] if token != 2]


def reply(program, *flags):
    return result_of("run", program, "--raw", "--prompt", "w1 w2 w3", *flags)


def test_an_export_records_the_generation_config(llama):
    model, program = llama
    assert reply(program, "--max-tokens", 12)["tokens"] == library_reply(model, max_new_tokens=12)


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 3.0, "num_beams": 4, "do_sample": True},
        {"no_repeat_ngram_size": 1},
        {"sequence_bias": {(2,): 50.0}, "min_new_tokens": 4},
        {"guidance_scale": 3.0},
        {"forced_eos_token_id": 2},
    ],
    ids=str,
)
def test_a_setting_that_changes_greedy_decoding_is_followed(llama, settings, configure):
    model, program = llama
    plain = library_reply(model, max_new_tokens=12)
    configure(model, program, settings)
    assert reply(program, "--max-tokens", 12)["tokens"] == library_reply(model, max_new_tokens=12) != plain


def test_a_reply_ends_at_the_models_own_length(llama, configure):
    model, program = llama
    configure(model, program, {"max_length": 8})
    found = reply(program)
    assert (found["tokens"], found["stopped_by"]) == (library_reply(model), "max-length")


def test_sampling_keeps_to_the_models_top_k(llama, configure):
    model, program = llama
    torch.manual_seed(0)
    greedy = reply(program, "--max-tokens", 8)["tokens"]
    assert reply(program, "--max-tokens", 8, "--temperature", 100)["tokens"] != greedy
    configure(model, program, {"do_sample": True, "top_k": 1})
    assert reply(program, "--max-tokens", 8, "--temperature", 100)["tokens"] == greedy


def test_a_decoder_with_an_encoder_follows_its_settings(tmp_path):
    model = small("bart", transformers.AutoModelForSeq2SeqLM, **ONE_LAYER, **NARROW)
    model.generation_config.update(forced_bos_token_id=1, no_repeat_ngram_size=2, min_length=6, max_length=9)
    found = reply(exported(model, "text2text-generation", tmp_path, 12))
    assert found["tokens"] == library_reply(model)


def test_a_generation_config_that_cannot_be_parsed_is_an_error(llama, tmp_path):
    name = saved(llama[0], tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps({"repetition_penalty": 2.0})[:-1])
    arguments = ("export", name, "--task", "text-generation", "-o", tmp_path / "m.pte")
    assert_refused("cannot read generation_config.json", *arguments)


# The timestamps are the tokens after it.
NO_TIMESTAMPS = 60
MARKS = {
    "lang_to_id": {"<|en|>": 5, "<|de|>": 6},
    "task_to_id": {"transcribe": 7, "translate": 8},
    "no_timestamps_token_id": NO_TIMESTAMPS,
    "prev_sot_token_id": 4,
    "suppress_tokens": [0, 2],
    "begin_suppress_tokens": [],
}
# Its window is one second long.
EXTRACTOR = transformers.WhisperFeatureExtractor(8, chunk_length=1)


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    sizes = {"num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 12}
    model = small(
        "whisper",
        transformers.AutoModelForSpeechSeq2Seq,
        **sizes,
        **ONE_LAYER,
        **NARROW,
        decoder_start_token_id=1,
    )
    model.generation_config = transformers.GenerationConfig(
        decoder_start_token_id=1, eos_token_id=2, pad_token_id=0, max_length=12, **MARKS
    )
    EXTRACTOR.save_pretrained(folder)
    saved(model, folder)
    return model, exported(folder, "automatic-speech-recognition", folder, None)


def recording(path, seconds):
    """Writes noise, and gives its spectrogram as transformers' pipeline makes it."""
    samples = np.random.default_rng(0).integers(-9000, 9000, int(16_000 * seconds), dtype="<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, 16_000, 0, "NONE", ""))
        file.writeframes(samples.tobytes())
    whole = {"truncation": False, "padding": "longest"} if seconds > 1 else {}
    return EXTRACTOR(samples / 2**15, sampling_rate=16_000, return_tensors="pt", **whole).input_features


def words(sequences):
    return [token for token in sequences[0].tolist() if token <= NO_TIMESTAMPS]


def test_whisper_follows_its_language_and_task(whisper, configure, tmp_path):
    model, program = whisper
    features = recording(sound := tmp_path / "sound.wav", 0.5)
    transcripts = set()
    for settings in (
        {},
        {"forced_decoder_ids": [[1, 5], [2, 7]]},
        {"language": "german"},
        {"language": "german", "task": "translate"},
    ):
        configure(model, program, settings)
        found = result_of("run", program, sound)["tokens"]
        assert found == words(model.generate(features)), settings
        transcripts.add(tuple(found))
    assert len(transcripts) > 2
    found = result_of("run", program, sound, "--language", "en", "--max-tokens", 3)
    assert found["tokens"] == words(model.generate(features, language="en"))[:3]
    assert_refused("unknown language 'fr'", "run", program, sound, "--language", "fr")


@pytest.mark.parametrize(
    "settings",
    [{}, {"condition_on_prev_tokens": True, "no_speech_threshold": 0.5, "logprob_threshold": -1.0}],
)
def test_a_long_recording_is_transcribed_as_transformers_does(whisper, settings, configure, tmp_path):
    model, program = whisper
    configure(model, program, settings)
    features = recording(sound := tmp_path / "sound.wav", 2.1)
    expected = words(model.generate(features, return_timestamps=True, temperature=0.0, **settings))
    assert result_of("run", program, sound)["tokens"] == expected != []


def test_an_earlier_files_settings_still_work(whisper, monkeypatch, tmp_path):
    model, program = whisper
    features = recording(sound := tmp_path / "sound.wav", 0.5)
    settings = {
        "features": EXTRACTOR.to_dict(),
        "decoder_start_token_id": 1,
        "forced_bos_token_id": None,
        **MARKS,
    }
    record = replace(Records(PteFile.open(program)).task, settings=settings)
    monkeypatch.setattr(Records, "task", record)
    assert result_of("run", program, sound)["tokens"] == words(model.generate(features, task="transcribe"))
