"""A CTC model as one method, which gives the logits of each frame of a window."""

from dataclasses import asdict, dataclass
from itertools import chain, groupby, islice
from typing import Any

import torch
from torch.export import Dim

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.pte.files import PteFile
from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Outputs
from ptekit.frontend.records.processing.audio import CtcDecode, DecodeAudio
from ptekit.frontend.records.processing.speech import ExtractFeatures, OverlappingWindows
from ptekit.frontend.records.processing.step import Processing, Step
from ptekit.frontend.records.reader import Records
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.sources.models.tokenizer import NoTokenizer, load_tokenizer
from ptekit.frontend.tasks.base.prepared import PreparedTask, Reference, TaskMethod
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Session
from ptekit.frontend.tasks.base.task import Incomparable
from ptekit.frontend.tasks.speech import extractors
from ptekit.frontend.tasks.speech.ctc_labels import Labels, labels_of
from ptekit.frontend.tasks.speech.ctc_windows import (
    SHORTEST_FRAMES,
    Windows,
    extracted,
    inputs_for,
    takes_samples,
)

_USUAL_SECONDS = 30
# A frame's length is measured over so many samples, which every usual length divides.
_PROBED_SAMPLES = 20480
_EXAMPLE_FRAMES = 25
_MOST_CALIBRATION_WINDOWS = 64
# transformers' extractors add this to the variance of the samples.
_VARIANCE_EPSILON = 1e-7


class OnSamples(torch.nn.Module):
    """Normalizes samples as the model's extractor would, and runs the model."""

    def __init__(self, model: Any, normalizes: bool) -> None:
        super().__init__()
        self.model = model
        self.normalizes = normalizes

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        if self.normalizes:
            centred = samples - samples.mean(-1, keepdim=True)
            samples = centred * (centred.square().mean(-1, keepdim=True) + _VARIANCE_EPSILON).rsqrt()
        return self.model(samples).logits


class OnFeatures(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(features, attention_mask=mask).logits


class _WithExtractor(OnFeatures):
    """Takes the calls of `OnSamples`, and has transformers' extractor prepare them."""

    def __init__(self, model: Any, extractor: Any) -> None:
        super().__init__(model)
        self.extractor = extractor

    def forward(self, samples: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        values, mask = extracted(samples[0].float().numpy(), self.extractor)
        return super().forward(values.to(samples.dtype), mask)


@dataclass
class Transcript:
    runner: str
    text: str
    # The tokens of the text, with no repeats or blanks.
    tokens: list[int]

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    def summary(self) -> str:
        return f"{self.text}\n\nran on          {self.runner}"


@torch.no_grad()
def prepare(request: TaskRequest) -> PreparedTask:
    source = request.source
    require(
        request.runner is None, f"the speech runner of {request.runner} is for Whisper: leave out the runner"
    )
    # A missing tokenizer shows before the weights are downloaded.
    tokenizer = _tokenizer(source) if request.wants_tokenizer else None
    model = source.model(library_of("hf").AutoModelForCTC)
    require(
        isinstance(model, library_of("hf").MODEL_FOR_CTC_MAPPING[type(model.config)]), "it has no CTC head"
    )
    extractor = _extractor(source, model, request.recorded)
    if takes_samples(extractor):
        module: torch.nn.Module = OnSamples(model, getattr(extractor, "do_normalize", False)).eval()
        reference = Reference(_WithExtractor(model, extractor).eval())
    else:
        module = OnFeatures(model).eval()
        reference = Reference(module)

    def inputs_of(length: int) -> tuple[torch.Tensor, ...]:
        return inputs_for(extractors.noise(length), extractor)

    once, twice = (module(*inputs_of(count * _PROBED_SAMPLES)) for count in (1, 2))
    samples_per_frame = round(_PROBED_SAMPLES / (twice.shape[1] - once.shape[1]))
    usual_frames = round(_USUAL_SECONDS * extractor.sampling_rate / samples_per_frame)
    windows = Windows(request.context_or(usual_frames, limit=None), samples_per_frame)
    if windows.frames < 2 * SHORTEST_FRAMES:
        raise UsageError(
            f"a CTC model's context is {2 * SHORTEST_FRAMES} frames or more, not {windows.frames}"
        )
    ends = zip(inputs_of(windows.shortest), inputs_of(windows.longest), strict=True)
    method = TaskMethod(
        module,
        example=inputs_of(min(_EXAMPLE_FRAMES, windows.frames - 1) * samples_per_frame),
        reference=reference,
        dynamic_shapes=[{1: Dim.DYNAMIC(min=least.shape[1], max=most.shape[1])} for least, most in ends],
    )

    settings = {"features": extractors.settings_of(extractor), "samples_per_frame": samples_per_frame}
    record = TaskRecord(request.task, windows.frames, windows.frames, settings=settings)
    calibration = _calibration(request, windows, extractor)
    if tokenizer is None:
        return PreparedTask({"forward": method}, record, calibration=calibration)
    labels = labels_of(tokenizer, once.shape[-1])
    settings |= {"blank": tokenizer.pad_token_id, "cleans_up_spaces": labels.cleans_up_spaces}
    return PreparedTask(
        {"forward": method},
        record,
        calibration=calibration,
        labels=labels.texts,
        processing=_processing(windows, extractor, tokenizer.pad_token_id),
    )


def is_ctc(record: TaskRecord) -> bool:
    return "samples_per_frame" in record.settings


def run(session: Session) -> Transcript:
    query = session.query
    assert query.recording
    if query.language or query.temperature:
        raise UsageError(f"{session.program} is a CTC model, which takes no --language or --temperature")
    settings = session.record.settings
    extractor = extractors.recorded_extractor(settings["features"])
    windows = list(_windows(session.record).of(extractors.read_samples(query.recording, extractor)))
    frames: list[int] = []
    for number, window in enumerate(windows):
        announce(f"transcribing, {number / len(windows):.0%} done")
        logits = session.call("forward", *inputs_for(window.samples, extractor))[0, window.kept]
        if not logits.isfinite().all():
            raise Incomparable("the program gives logits that are not finite")
        frames += logits.argmax(-1).tolist()
    tokens = [token for token, _ in groupby(frames) if token != settings["blank"]][: query.max_tokens]
    # A blank after each token keeps equal neighbours apart.
    text = _labels(session).decode(frame for token in tokens for frame in (token, settings["blank"]))
    return Transcript(session.runs_on, text, tokens)


class Evaluator:
    """Gives a recording's transcript from transformers' pipeline, and from the file."""

    def __init__(self, source: TaskModel) -> None:
        self._source = source
        self._model = source.model(library_of("hf").AutoModelForCTC)
        try:
            self._tokenizer = _tokenizer(source)
        except NoTokenizer:
            # The model was given its tokenizer at export, and the file's labels are all that is left of it.
            self._tokenizer = None

    def __call__(self, session: Session) -> Outputs:
        assert session.query.recording
        extractor = _extractor(self._source, self._model, session.record)
        pipeline = library_of("hf").AutomaticSpeechRecognitionPipeline(
            self._model, extractor, self._tokenizer or _labels(session), device="cpu"
        )
        windows = _windows(session.record)
        samples = extractors.read_samples(session.query.recording, extractor)
        if len(samples) <= windows.longest:
            samples = next(windows.of(samples)).samples
        chunking = {}
        # The pipeline can join windows only if the config says how long a frame is.
        if getattr(self._model.config, "inputs_to_logits_ratio", None) == windows.samples_per_frame:
            chunking["chunk_length_s"] = windows.longest / extractor.sampling_rate
            chunking["stride_length_s"] = (windows.longest - windows.step) / 2 / extractor.sampling_rate
        return Outputs(pipeline(samples, **chunking)["text"].strip(), run(session).text)


def _tokenizer(source: TaskModel) -> Any:
    return load_tokenizer(source.given_tokenizer or source.name, source.label, needs_json=False)


def _extractor(source: TaskModel, model: Any, recorded: TaskRecord | None) -> Any:
    def default() -> Any:
        if recorded and is_ctc(recorded):
            return extractors.recorded_extractor(recorded.settings["features"])
        require(
            model.main_input_name == "input_values",
            "it takes features, and has no feature extractor: save the two in one folder, and give that",
        )
        return library_of("hf").Wav2Vec2FeatureExtractor()

    extractor = extractors.load_extractor(source, default)
    require(
        extractor.model_input_names[0] == model.main_input_name,
        f"it takes {model.main_input_name}, which its {type(extractor).__name__} does not give",
    )
    return extractor


def _windows(record: TaskRecord) -> Windows:
    return Windows(record.context, record.settings["samples_per_frame"])


def _labels(session: Session) -> Labels:
    return Labels(Records(PteFile.open(session.program)).labels, session.record.settings["cleans_up_spaces"])


def _calibration(request: TaskRequest, windows: Windows, extractor: Any) -> Any:
    if not request.calibration_files:
        return request.calibration
    recordings = (extractors.read_samples(path, extractor) for path in request.calibration_files)
    chosen = islice(chain.from_iterable(map(windows.of, recordings)), _MOST_CALIBRATION_WINDOWS)
    return [inputs_for(window.samples, extractor) for window in chosen]


def _processing(windows: Windows, extractor: Any, blank: int) -> Processing:
    before: list[Step] = [
        DecodeAudio(extractor.sampling_rate),
        OverlappingWindows(
            shortest=windows.shortest,
            longest=windows.longest,
            stride=windows.step,
            first_frame=windows.dropped_frames,
            end_frame=windows.frames - windows.dropped_frames,
        ),
    ]
    if not takes_samples(extractor):
        before.append(ExtractFeatures(extractors.settings_of(extractor)))
    return Processing(before, [CtcDecode(blank)])
