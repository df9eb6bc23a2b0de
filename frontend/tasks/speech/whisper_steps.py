"""What an app does around the calls of a Whisper file, for its manifest."""

from typing import Any

from ptekit.frontend.records.processing.audio import DecodeAudio, LogMel
from ptekit.frontend.records.processing.calls import Call, Generate
from ptekit.frontend.records.processing.speech import SequentialWindows, StartTokens
from ptekit.frontend.records.processing.step import Processing, Step
from ptekit.frontend.records.processing.text import Detokenize
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.speech.runner_methods import INTERFACES
from ptekit.frontend.tasks.speech.steering import Prompt

# A timestamp counts rows of the encoder's output, each of which stands for two frames of the spectrogram.
_FRAMES_PER_TIMESTAMP = 2
_TOKEN_INPUTS = {"token": "the last token", "position": "the number of tokens before it"}


def processing(runner: str | None, record: TaskRecord, extractor: Any, prompt: Prompt) -> Processing:
    interface = INTERFACES[runner] if runner else None
    before: list[Step] = [
        DecodeAudio(extractor.sampling_rate),
        SequentialWindows(
            longest=extractor.n_samples,
            no_timestamps=record.generation.get("no_timestamps_token_id"),
            samples_per_timestamp=_FRAMES_PER_TIMESTAMP * extractor.hop_length,
        ),
    ]
    if interface and interface.takes_samples:
        encoder_inputs = {"samples": "the window's samples"}
    else:
        name = "features" if interface else "x"
        sizes = (extractor.n_samples, extractor.n_fft, extractor.hop_length, extractor.feature_size)
        before.append(LogMel(name, *sizes))
        encoder_inputs = {name: "the spectrogram"}
    if interface:
        encoded_inputs = {"encoded": "the encoder's whole output"}
    else:
        encoded_inputs = {
            "encoded": "the encoder's whole output at position 0, and later only its last row",
            "encoded_position": "the index of the first row of encoded in the encoder's output",
        }
    generate = Generate(
        interface.decoder if interface else "decoder",
        record.context,
        record.chunk,
        inputs=_TOKEN_INPUTS | encoded_inputs,
        config=record.generation,
    )
    encode = Call(interface.encoder if interface else "encoder", encoder_inputs)
    return Processing(
        before, [encode, StartTokens(prompt, is_built_in=bool(interface)), generate, Detokenize()]
    )
