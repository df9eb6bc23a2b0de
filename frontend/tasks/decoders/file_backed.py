"""Transformers models whose forward pass calls a task's file, so that the library's `generate` can drive it.

`generate` runs with no cache of its own, and passes the whole sequence at each step. The file is given only
the tokens that its KV cache does not hold yet.
"""

import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from transformers import GenerationMixin, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutput, Seq2SeqLMOutput
from transformers.models.whisper.generation_whisper import WhisperGenerationMixin

from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.tasks.base.task import Incomparable

# A function from a method's name and its inputs to its first output.
Call = Callable[..., torch.Tensor]
# Whisper's encoder gives one row for each two frames of its spectrogram.
_FRAMES_PER_ROW = 2


class FileBackedModel(PreTrainedModel, GenerationMixin):
    """The base of these models. It tracks which tokens the file's KV cache holds."""

    def __init__(self, call: Call, record: TaskRecord, **settings: Any) -> None:
        super().__init__(PreTrainedConfig(vocab_size=record.vocabulary, **settings))
        # transformers finds a model's device and dtype from its parameters.
        self.placeholder = torch.nn.Parameter(torch.empty(0))
        # The time of each call that added one token to the sequence.
        self.step_seconds: list[float] = []
        self.longest_sequence = 0
        self._call = call
        self._chunk = record.chunk
        self._can_rewind = record.can_rewind
        self._cached: list[int] = []

    def _feed(self, tokens: list[int], position: int) -> torch.Tensor:
        """Gives tokens to the file, and returns the logits after the last one, with a batch axis."""
        raise NotImplementedError

    def _logits(self, sequence: torch.Tensor, count: int) -> torch.Tensor:
        """Returns the logits after each of the last `count` tokens. `count` is 1 unless the chunk is 1."""
        tokens = sequence[0].tolist()
        reused = 0
        for old, new in zip(self._cached, tokens[:-count], strict=False):
            if old != new:
                break
            reused += 1
        if reused < len(self._cached) and not self._can_rewind:
            reused = 0
        start = time.perf_counter()
        positions = range(reused, len(tokens), self._chunk)
        rows = [self._feed(tokens[position : position + self._chunk], position) for position in positions]
        is_decoding_step = reused > 0 and reused == len(self._cached) == len(tokens) - 1
        if is_decoding_step:
            self.step_seconds.append(time.perf_counter() - start)
        self._cached = tokens
        self.longest_sequence = max(self.longest_sequence, len(tokens))
        logits = torch.stack(rows[-count:], 1)
        if not logits.max().isfinite():
            raise Incomparable("the program gives logits that are not finite")
        return logits


class FileBackedLanguageModel(FileBackedModel):
    def forward(self, input_ids: torch.Tensor, attention_mask: Any = None, **_: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self._logits(input_ids, 1))

    def _feed(self, tokens: list[int], position: int) -> torch.Tensor:
        return self._call("forward", [tokens], [position])


class _Encoder(torch.nn.Module):
    """Calls the file's `encoder`.

    It caches its last result, since Whisper encodes its first window twice to find the language.
    """

    def __init__(self, call: Call, input_name: str) -> None:
        super().__init__()
        self._call = call
        self.main_input_name = input_name
        self._last_input: torch.Tensor | None = None
        self._last_output: torch.Tensor | None = None

    def forward(self, **inputs: Any) -> BaseModelOutput:
        given = inputs[self.main_input_name].contiguous()
        if self._last_input is None or not self._last_input.equal(given):
            self._last_output = self._call("encoder", given)
            self._last_input = given
        return BaseModelOutput(last_hidden_state=self._last_output)


class FileBackedEncoderDecoder(FileBackedModel):
    def __init__(self, call: Call, record: TaskRecord, **settings: Any) -> None:
        super().__init__(call, record, is_encoder_decoder=True, **settings)
        self.encoder = _Encoder(call, self.main_input_name)
        self._encoded = torch.empty(0)

    def get_encoder(self, *_: Any, **__: Any) -> _Encoder:
        return self.encoder

    def forward(
        self,
        decoder_input_ids: torch.Tensor,
        encoder_outputs: BaseModelOutput | None = None,
        attention_mask: Any = None,
        decoder_attention_mask: Any = None,
        logits_to_keep: int = 0,
        **inputs: Any,
    ) -> Seq2SeqLMOutput:
        encoded = (encoder_outputs or self.encoder(**inputs)).last_hidden_state
        if not encoded.equal(self._encoded):
            self._encoded = encoded
            self._cached = []
        count = logits_to_keep or decoder_input_ids.shape[1]
        return Seq2SeqLMOutput(logits=self._logits(decoder_input_ids, count))

    def _feed(self, tokens: list[int], position: int) -> torch.Tensor:
        """Calls the decoder with the encoder's whole output at position 0, and later with its last row."""
        start = self._encoded.shape[1] - 1 if position else 0
        return self._call("decoder", [tokens], [position], self._encoded[:, start:].clone(), [start])


class FileBackedWhisper(WhisperGenerationMixin, FileBackedEncoderDecoder):
    main_input_name = "input_features"

    def __init__(self, call: Call, record: TaskRecord, window_frames: int) -> None:
        super().__init__(
            call,
            record,
            # For any other type, `generate` puts a start token before a prompt of earlier text.
            model_type="whisper",
            max_source_positions=window_frames // _FRAMES_PER_ROW,
            max_target_positions=record.context,
        )
        # `generate` reads the strides of these two convolutions.
        strides = {"conv1": SimpleNamespace(stride=(1,)), "conv2": SimpleNamespace(stride=(_FRAMES_PER_ROW,))}
        self.model = SimpleNamespace(encoder=SimpleNamespace(**strides))
