"""Whisper: an encoder of spectrograms, and a decoder that writes the transcript."""

from dataclasses import replace
from itertools import islice
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel, position_limit
from ptekit.frontend.sources.models.transformers_calls import main_input
from ptekit.frontend.tasks import REACT_NATIVE
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.decoders import encoder_decoder
from ptekit.frontend.tasks.decoders.generation_config import GREEDY, stop_tokens
from ptekit.frontend.tasks.decoders.reply import Reply, ReplyWriter
from ptekit.frontend.tasks.speech import extractors, runner_methods, whisper_steps
from ptekit.frontend.tasks.speech.runner_methods import INTERFACES
from ptekit.frontend.tasks.speech.spectrogram import spectrogram_of
from ptekit.frontend.tasks.speech.steering import prompt_of

_ROWS_PER_SECOND = 50
_MOST_CALIBRATION_WINDOWS = 32
# react-native-executorch decodes up to this many tokens, whatever the file says.
_REACT_NATIVE_TOKENS = 128


@torch.no_grad()
def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    limit = position_limit(source.config)
    context = request.context_or(encoder_decoder.USUAL_CONTEXT, limit=limit)
    if request.runner == REACT_NATIVE and context < min(_REACT_NATIVE_TOKENS, limit or context):
        raise UsageError(
            f"{REACT_NATIVE} decodes up to {_REACT_NATIVE_TOKENS} tokens: give at least that context"
        )
    extractor = _extractor(source, request.recorded)
    model = encoder_decoder.load_model(request, library_of("hf").AutoModelForSpeechSeq2Seq)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        features = main_input(model)
    encoded = model.get_encoder()(features)[0]
    prompt = prompt_of(model, encoded)
    settings = {"features": extractors.settings_of(extractor)}
    if request.runner is None:
        prepared = encoder_decoder.prepare(
            request.task, model, features, context, settings=settings, calibration=None
        )
    else:
        require(
            features.shape[1:] == (extractor.feature_size, extractor.nb_max_frames),
            "its feature extractor makes spectrograms of another size than its encoder takes",
        )
        margin = runner_methods.steering_margin(model, prompt[0][0], encoded)
        settings["steering"] = {"prompt": prompt, "margin": margin}
        record = encoder_decoder.task_record(request.task, model, context, settings)
        prepared = runner_methods.prepare(
            INTERFACES[request.runner], model, extractor, record, (features, encoded)
        )
    return replace(
        prepared,
        calibration=_calibration(request, extractor),
        processing=whisper_steps.processing(request.runner, prepared.record, extractor, prompt),
    )


def run(session: Session) -> Reply:
    # These import transformers, which `ptekit run` needs for tasks alone.
    from ptekit.frontend.tasks.decoders.file_backed import FileBackedWhisper
    from ptekit.frontend.tasks.decoders.generating import write_transcript
    from ptekit.frontend.tasks.speech.runner_backed import RunnerBackedWhisper, folded

    assert session.query.recording
    record = session.record
    extractor = extractors.recorded_extractor(record.settings["features"])
    samples = extractors.read_samples(session.query.recording, extractor)
    frames = extractor.nb_max_frames
    if record.runner is None:
        model = FileBackedWhisper(session.call, record, frames)
    else:
        model = RunnerBackedWhisper(session.call, record, frames, INTERFACES[record.runner])
    if _takes_samples(record.runner):
        columns = folded(samples, extractor.hop_length, frames)
    else:
        columns = spectrogram_of(samples, extractor)
    writer = ReplyWriter(session)
    write_transcript(model, session, columns, writer)
    return writer.reply


class Evaluator:
    """Gives a recording's transcript from transformers' greedy `generate`, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._tokenizer = source.tokenizer
        self._source = source
        self._model = source.model(library_of("hf").AutoModelForSpeechSeq2Seq)

    def __call__(self, session: Session) -> Outputs:
        assert session.query.recording
        extractor = _extractor(self._source, session.record)
        features = spectrogram_of(extractors.read_samples(session.query.recording, extractor), extractor)
        config = self._model.generation_config
        sequence = self._model.generate(
            features,
            temperature=0.0,
            logprob_threshold=getattr(config, "logprob_threshold", None),
            return_timestamps=True if features.shape[-1] > extractor.nb_max_frames else None,
            **GREEDY,
        )[0].tolist()
        # The timestamps come after this token in the vocabulary.
        last_text_token = getattr(config, "no_timestamps_token_id", session.record.vocabulary)
        stops = stop_tokens(self._model)
        tokens = [token for token in sequence if token <= last_text_token and token not in stops]
        expected = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return Outputs(expected.strip(), run(session).text.strip())


def _takes_samples(runner: str | None) -> bool:
    return runner is not None and INTERFACES[runner].takes_samples


def _extractor(source: TaskModel, recorded: TaskRecord | None) -> Any:
    """Returns the model's feature extractor, or else the file's, or else Whisper's own."""
    kind = library_of("hf").WhisperFeatureExtractor

    def default() -> Any:
        if recorded:
            return extractors.recorded_extractor(recorded.settings["features"])
        seconds = max(source.config.max_source_positions // _ROWS_PER_SECOND, 1)
        return kind(source.config.num_mel_bins, chunk_length=seconds)

    extractor = extractors.load_extractor(source, default)
    require(
        type(extractor) is kind,
        f"its spectrograms come from a {type(extractor).__name__}, and not from Whisper's own extractor",
    )
    return extractor


def _calibration(request: TaskRequest, extractor: Any) -> Any:
    """Returns a call of the encoder for each window of the user's recordings."""
    if not request.calibration_files:
        return request.calibration
    recordings = (extractors.read_samples(path, extractor) for path in request.calibration_files)
    length = extractor.n_samples
    windows = (
        samples[start : start + length] for samples in recordings for start in range(0, len(samples), length)
    )
    chosen = islice(windows, _MOST_CALIBRATION_WINDOWS)
    if _takes_samples(request.runner):
        return [(torch.from_numpy(window),) for window in chosen]
    return [(spectrogram_of(window, extractor),) for window in chosen]
