"""`automatic-speech-recognition`: the transcript of a recording, from Whisper or from a CTC model."""

import re
import unicodedata
from typing import Any

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import require
from ptekit.frontend.execution.measures import Measure
from ptekit.frontend.sources.inputs.datasets import Kind
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import TaskModel
from ptekit.frontend.tasks import RUNNERS
from ptekit.frontend.tasks.base.prepared import PreparedTask
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.base.session import Answer, Session
from ptekit.frontend.tasks.base.task import Evaluator, Task
from ptekit.frontend.tasks.speech import ctc, whisper

# Thai, Lao, Burmese, Khmer, Japanese and Chinese have no spaces, so each of their characters is a word.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def prepare(request: TaskRequest) -> PreparedTask:
    family = whisper if _is_whisper(request.source.config) else ctc
    if request.calibration_texts:
        raise UsageError(f"{request.task} is calibrated on recordings, and not on text")
    return family.prepare(request)


def run(session: Session) -> Answer:
    if session.query.recording is None or session.query.prompt is not None:
        raise UsageError(f"{session.program} transcribes speech: give it a recording, and no --prompt")
    return ctc.run(session) if ctc.is_ctc(session.record) else whisper.run(session)


def _evaluator(source: TaskModel) -> Evaluator:
    return whisper.Evaluator(source) if _is_whisper(source.config) else ctc.Evaluator(source)


def _is_whisper(config: Any) -> bool:
    """Tells Whisper from a CTC model, and refuses any other."""
    transformers = library_of("hf")
    if type(config) in transformers.MODEL_FOR_CTC_MAPPING:
        return False
    has_decoder = type(config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    require(has_decoder, "it is no encoder of speech with a decoder or a CTC head")
    require(
        isinstance(config, transformers.WhisperConfig),
        "it does not take spectrograms of one size, as Whisper does",
    )
    return True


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
TASK = Task(
    prepare, run, takes=Kind.RECORDING, runners=RUNNERS, measure=WORD_ERROR_RATE, evaluator=_evaluator
)
