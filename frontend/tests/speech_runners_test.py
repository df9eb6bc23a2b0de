"""Whisper under the calls of ExecuTorch's speech runner and of react-native-executorch."""

import json

import pytest
import torch
from executorch.runtime import Runtime

import ptekit
from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.speech import whisper
from ptekit.frontend.tasks.speech.spectrogram import spectrogram_of
from ptekit.frontend.tasks.speech.steering import prompt_of
from ptekit.tests.support.commands import result_of
from ptekit.tests.support.runners import loaded_on, on_each_runner, simulate
from ptekit.tests.support.speech import NO_TIMESTAMPS, TASK, recording, whisper_folder

START = 1
CONTEXT = 12


@pytest.fixture(autouse=True)
def interpreter(monkeypatch, request):
    if "run" not in request.fixturenames:
        monkeypatch.delenv("PTEKIT_VULKAN_RUNTIME", raising=False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("whisper")


@pytest.fixture(scope="module")
def model_and_extractor(folder):
    return whisper_folder(folder)


@pytest.fixture(scope="module")
def files(folder, model_and_extractor):
    return {
        runner: ptekit.lower(folder, task=TASK, runner=runner, require_full=True).save(
            folder / f"{runner}.pte"
        )[0]
        for runner in ("executorch", "react-native")
    }


def greedy(decode, prompt):
    """Feeds a prompt and then each largest logit's token, as both runners do. Returns the whole sequence."""
    tokens = list(prompt)
    for position in range(CONTEXT - 1):
        (logits,) = decode(torch.tensor([[tokens[position]]]), torch.tensor([position]))
        assert logits.shape[:2] == (1, 1)
        if position == len(tokens) - 1:
            tokens.append(int(logits.argmax()))
    return tokens


def generated(model, features, **settings):
    return model.generate(features, force_unique_generate_call=True, **settings)[0].tolist()[:CONTEXT]


@on_each_runner
def test_executorchs_runner_gets_the_librarys_tokens_from_the_start_token(
    files, model_and_extractor, run, tmp_path
):
    model, extractor = model_and_extractor
    buffer = files["executorch"].read_bytes()
    spectrogram = (
        Runtime.get().load_program(files["executorch"].with_suffix(".spectrogram.pte")).load_method("forward")
    )
    for seconds in (0.02, 1):
        samples = recording(tmp_path / "sound.wav", seconds)
        (features,) = spectrogram.execute([torch.from_numpy(samples)])
        torch.testing.assert_close(features, spectrogram_of(samples, extractor), atol=1e-4, rtol=0)
    ((encoded,),) = run(buffer, [(features,)], "encoder")
    with loaded_on(run, buffer, "text_decoder") as decode:
        tokens = greedy(lambda token, position: decode(token, encoded, position), [START])
    assert tokens == generated(model, features)
    assert simulate(buffer, [()], "get_eos_ids") == [[2]]


@on_each_runner
def test_react_native_gets_the_librarys_tokens_from_samples(files, model_and_extractor, run, tmp_path):
    model, extractor = model_and_extractor
    buffer = files["react-native"].read_bytes()
    recordings = [recording(tmp_path / "sound.wav", seconds) for seconds in (1, 0.02)]
    outputs = run(buffer, [(torch.from_numpy(samples),) for samples in recordings], "encode")
    # The second recording starts again at position 0, with no reset.
    with loaded_on(run, buffer, "decode") as decode:
        for samples, (encoded,) in zip(recordings, outputs, strict=True):
            tokens = greedy(lambda *inputs, rows=encoded: decode(*inputs, rows), [START, 6, 7, NO_TIMESTAMPS])
            assert tokens == generated(model, spectrogram_of(samples, extractor), language="de")
    ((schema,),) = simulate(buffer, [()], "get_model_schema")
    (axis,) = json.loads(schema)["encode"]["inputs"][0]["shape"]
    assert axis["range"]["min"] <= 201 and axis["range"]["max"] == extractor.n_samples


def test_a_long_recording_is_transcribed_as_transformers_does(files, model_and_extractor, tmp_path):
    model, extractor = model_and_extractor
    features = spectrogram_of(recording(sound := tmp_path / "sound.wav", 2.1), extractor)
    sequence = model.generate(features, return_timestamps=True, temperature=0.0)[0].tolist()
    expected = [token for token in sequence if token <= NO_TIMESTAMPS]
    assert result_of("run", files["executorch"], sound)["tokens"] == expected != []


def test_run_gives_react_natives_encoder_the_samples(files, model_and_extractor, tmp_path):
    model, extractor = model_and_extractor
    features = spectrogram_of(recording(sound := tmp_path / "sound.wav", 0.5), extractor)
    expected = [token for token in model.generate(features)[0].tolist() if token <= NO_TIMESTAMPS]
    assert result_of("run", files["react-native"], sound)["tokens"] == expected != []


def test_load_follows_a_position_that_comes_after_the_encoders_output(files):
    inputs = (torch.tensor([[START]]), torch.zeros(1, 50, 32))
    with ptekit.load(files["executorch"]) as program:
        program.method("text_decoder")(*inputs, torch.tensor([0]))
        with pytest.raises(UsageError, match="the cache holds 1 token"):
            program.method("text_decoder")(*inputs, torch.tensor([2]))


@pytest.mark.parametrize(
    ("settings", "prompt"),
    [
        ({}, [[1], [5, 6], [7], [NO_TIMESTAMPS]]),
        ({"forced_decoder_ids": [[1, 5], [2, 8]]}, [[1], [5], [8], [NO_TIMESTAMPS]]),
        ({"language": "german", "task": "translate"}, [[1], [6], [8], [NO_TIMESTAMPS]]),
    ],
)
def test_the_prompt_follows_the_generation_config(settings, prompt, tmp_path):
    model, _ = whisper_folder(tmp_path, **settings)
    assert prompt_of(model, torch.zeros(1, 50, 32)) == prompt


def test_recordings_calibrate_window_by_window(folder, model_and_extractor, tmp_path):
    recording(sound := tmp_path / "sound.wav", 1.5)
    for runner, shapes in ((None, [(1, 8, 100)] * 2), ("react-native", [(16_000,), (8000,)])):
        prepared = whisper.prepare(TaskRequest(TASK, TaskModel(folder), calibration=[sound], runner=runner))
        assert [call[0].shape for call in prepared.calibration if len(call) == 1] == shapes
