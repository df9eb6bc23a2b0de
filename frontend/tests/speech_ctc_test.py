"""CTC models, against transformers' pipeline."""

import json

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import ptekit
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.speech import ctc
from ptekit.frontend.tasks.speech.ctc_labels import labels_of
from ptekit.frontend.tasks.speech.ctc_windows import Windows
from ptekit.tests.support.commands import assert_refused, result_of
from ptekit.tests.support.runners import on_each_runner
from ptekit.tests.support.speech import LETTERS, TASK, ctc_folder, recording

# A window has 48 frames of 20 ms.
FRAMES = 48
SECONDS = 0.96


@pytest.fixture(autouse=True)
def interpreter(monkeypatch, request):
    if "run" not in request.fixturenames:
        monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


@pytest.fixture(scope="module", params=["wav2vec2", "wav2vec2-bert"])
def exported(request, tmp_path_factory):
    """Gives transformers' pipeline and the file, for a model of samples and for one of features."""
    folder = ctc_folder(request.param, tmp_path_factory.mktemp("ctc"))
    lowered = ptekit.lower(folder, task=TASK, context=FRAMES, require_full=True, options={"exact_gelu": True})
    files = lowered.save(tmp_path_factory.mktemp("file") / "m.pte")
    assert not [path for path in files if "tokenizer" in path.name]
    return transformers.pipeline(TASK, str(folder), device="cpu"), files[0]


@pytest.mark.parametrize("seconds", [0.51, SECONDS, 2.3])
def test_run_gives_the_pipelines_text(exported, seconds, tmp_path):
    pipeline, program = exported
    samples = recording(sound := tmp_path / "sound.wav", seconds)
    expected = pipeline(samples, chunk_length_s=SECONDS if seconds > SECONDS else 0)["text"]
    assert result_of("run", program, sound)["text"] == expected
    assert len(set(expected)) > 1


@on_each_runner
def test_the_file_gives_the_models_logits_from_its_shortest_input_to_its_longest(exported, run, tmp_path):
    pipeline, program = exported
    for seconds in (0.1, SECONDS):
        samples = recording(tmp_path / "sound.wav", seconds)
        given = pipeline.feature_extractor(samples, sampling_rate=16_000, return_tensors="pt")
        if "input_values" in given:
            inputs = (torch.from_numpy(samples)[None],)
        else:
            inputs = (given.input_features, given.attention_mask.long())
        ((logits,),) = run(program.read_bytes(), [inputs])
        torch.testing.assert_close(logits, pipeline.model(**given).logits, atol=1e-3, rtol=0)


def test_the_loss_on_recordings_is_against_the_pipeline(exported, tmp_path):
    pipeline, program = exported
    recording(sound := tmp_path / "sound.wav", 1.2)
    assert ptekit.verify(program, pipeline.model, on=sound, max_loss=0).passed
    other = transformers.AutoModelForCTC.from_config(pipeline.model.config).eval()
    assert not ptekit.verify(program, other, on=sound, max_loss=0).passed


def test_a_click_is_padded_and_a_language_is_refused(exported, tmp_path):
    _, program = exported
    recording(sound := tmp_path / "sound.wav", 0.001)
    assert len(result_of("run", program, sound)["tokens"]) <= 5
    assert_refused("takes no --language", "run", program, sound, "--language", "en")


def test_recordings_calibrate_window_by_window_and_a_runner_is_refused(tmp_path):
    source = TaskModel(ctc_folder("hubert", tmp_path))
    recording(sound := tmp_path / "sound.wav", 1.2)
    prepared = ctc.prepare(TaskRequest(TASK, source, FRAMES, calibration=[sound]))
    assert [samples.shape for (samples,) in prepared.calibration] == [(1, 15_360), (1, 8960)]
    with pytest.raises(UsageError, match="is for Whisper"):
        ptekit.lower(source, task=TASK, runner="executorch")


@pytest.mark.parametrize("length", [5, 11, 12, 13, 20, 21, 50])
def test_the_kept_frames_cover_a_recording_once(length):
    frames = np.arange(length)
    kept = [window.samples[window.kept] for window in Windows(12, samples_per_frame=1).of(frames)]
    assert np.concatenate(kept).tolist() == frames.tolist()


def letter_tokenizer(folder):
    (folder / "vocab.json").write_text(
        json.dumps({text: token for token, text in enumerate([*LETTERS, "."])})
    )
    settings = {"do_lower_case": True, "clean_up_tokenization_spaces": True}
    return transformers.Wav2Vec2CTCTokenizer(str(folder / "vocab.json"), **settings)


def piece_tokenizer(pieces, decoder):
    vocabulary = {piece: token for token, piece in enumerate([*pieces, "<pad>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.decoder = decoder
    return transformers.ParakeetTokenizer(tokenizer_object=backend, pad_token="<pad>")


@pytest.mark.parametrize(
    "make",
    [
        letter_tokenizer,
        lambda _: piece_tokenizer(["▁the", "▁", "s", "▁a", ","], tokenizers.decoders.Metaspace()),
        # The last two are the bytes of an "é".
        lambda _: piece_tokenizer(["a", "Ġb", "Ã", "©"], tokenizers.decoders.ByteLevel()),
    ],
)
def test_labels_give_the_tokenizers_text(make, tmp_path):
    tokenizer = make(tmp_path)
    labels = labels_of(tokenizer, len(tokenizer))
    for frames in np.random.default_rng(0).integers(len(tokenizer), size=(50, 12)).tolist():
        assert labels.decode(frames) == tokenizer.decode(frames).strip()
