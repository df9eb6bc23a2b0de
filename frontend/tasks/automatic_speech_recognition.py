"""`automatic-speech-recognition`: an encoder of spectrograms, and a decoder that writes the transcript."""

import re
import unicodedata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Measure, Outputs
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.models.downloads import optional_file
from ptekit.frontend.sources.models.hubs import library_of, loading_from_hub
from ptekit.frontend.sources.models.task_model import TaskModel, position_limit
from ptekit.frontend.sources.models.transformers_calls import main_input
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Task
from ptekit.frontend.tasks.decoders import encoder_decoder
from ptekit.frontend.tasks.decoders.generation_config import GREEDY, stop_tokens
from ptekit.frontend.tasks.decoders.reply import Reply, ReplyWriter

_EXTRACTOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each of their characters is a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    transformers = library_of("hf")
    _require_whisper(source.config)
    if request.calibration_texts:
        raise UsageError(f"{request.task} is calibrated on spectrograms, and not on text")
    context = request.context_or(encoder_decoder.USUAL_CONTEXT, limit=position_limit(source.config))
    settings = {"features": _extractor_settings(source)} if request.wants_tokenizer else {}
    model = encoder_decoder.load_model(request, transformers.AutoModelForSpeechSeq2Seq)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        example = main_input(model)
    return encoder_decoder.prepare(
        request.task, model, example, context, settings=settings, calibration=request.calibration
    )


def run(session: Session) -> Reply:
    recording = session.query.recording
    if recording is None or session.query.prompt is not None:
        raise UsageError(f"{session.program} transcribes speech: give it a recording, and no --prompt")
    if not find_spec("av"):
        raise UsageError("reading a recording needs av: install ptekit with its `models` extra")

    # These import transformers, which `ptekit run` needs for tasks alone.
    from ptekit.frontend.tasks.decoders.file_backed import FileBackedWhisper
    from ptekit.frontend.tasks.decoders.generating import write_transcript

    features = session.record.settings["features"]
    model = FileBackedWhisper(session.call, session.record, features["nb_max_frames"])
    writer = ReplyWriter(session)
    write_transcript(model, session, spectrogram(recording, features), writer)
    return writer.reply


class _Evaluator:
    """Gives a recording's transcript from transformers' greedy `generate`, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        _require_whisper(source.config)
        self._tokenizer = source.tokenizer
        self._extractor_settings = _extractor_settings(source)
        self._model = source.model(library_of("hf").AutoModelForSpeechSeq2Seq)

    def __call__(self, session: Session) -> Outputs:
        assert session.query.recording
        features = spectrogram(session.query.recording, self._extractor_settings)
        config = self._model.generation_config
        is_long = features.shape[-1] > self._extractor_settings["nb_max_frames"]
        sequence = self._model.generate(
            features,
            temperature=0.0,
            logprob_threshold=getattr(config, "logprob_threshold", None),
            return_timestamps=True if is_long else None,
            **GREEDY,
        )[0].tolist()
        # The timestamps come after this token in the vocabulary.
        last_text_token = getattr(config, "no_timestamps_token_id", session.record.vocabulary)
        stops = stop_tokens(self._model)
        tokens = [token for token in sequence if token <= last_text_token and token not in stops]
        expected = self._tokenizer.decode(tokens, skip_special_tokens=True)
        return Outputs(expected.strip(), run(session).text.strip())


def words_of(transcript: str) -> list[str]:
    """Splits a transcript into words, without their case and punctuation."""
    text = unicodedata.normalize("NFKC", transcript).casefold()
    return _WORD.findall("".join(char for char in text if not unicodedata.category(char).startswith("P")))


def word_error_rate(expected: str, actual: str) -> float:
    """Returns the fewest words to replace, drop or add, over the number of words in the reference."""
    reference = words_of(expected)
    result = words_of(actual)
    # `edits[count]` turns the reference so far into the first `count` words of the result.
    edits = list(range(len(result) + 1))
    for word in reference:
        before = edits
        edits = [before[0] + 1]
        for count, other in enumerate(result):
            edits.append(min(before[count] + (word != other), before[count + 1] + 1, edits[count] + 1))
    return edits[-1] / max(len(reference), 1)


WORD_ERROR_RATE = Measure("word error rate", word_error_rate, lambda expected: len(words_of(expected)))
TASK = Task(prepare, run, takes=Kind.RECORDING, measure=WORD_ERROR_RATE, evaluator=_Evaluator)


def spectrogram(recording: Path, extractor_settings: dict[str, Any]) -> torch.Tensor:
    """Reads a recording as the encoder takes it. A short one is padded to the encoder's window."""
    from ptekit.frontend.sources.inputs.audio import read_mono

    extractor = library_of("hf").WhisperFeatureExtractor.from_dict(extractor_settings)
    samples = read_mono(recording, extractor.sampling_rate)
    return extractor(
        samples,
        sampling_rate=extractor.sampling_rate,
        truncation=False,
        padding="longest" if len(samples) > extractor.n_samples else "max_length",
        return_tensors="pt",
    ).input_features


def _require_whisper(config: Any) -> None:
    transformers = library_of("hf")
    is_suited = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    require(is_suited, "it is no encoder of speech with a decoder")
    require(
        isinstance(config, transformers.WhisperConfig),
        "it does not take spectrograms of one size, as Whisper does",
    )


def _extractor_settings(source: TaskModel) -> dict[str, Any]:
    """Returns the settings of the model's feature extractor, or Whisper's own if it comes with none."""
    with loading_from_hub("hf", source.name, pretrained=False) as transformers:
        if not (source.name and any(optional_file(source.name, file) for file in _EXTRACTOR_FILES)):
            return transformers.WhisperFeatureExtractor(source.config.num_mel_bins).to_dict()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(source.name, trust_remote_code=False)
    require(
        type(extractor) is transformers.WhisperFeatureExtractor,
        f"its spectrograms come from a {type(extractor).__name__}, and not from Whisper's own extractor",
    )
    return extractor.to_dict()
