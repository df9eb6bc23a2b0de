"""Divides a model into the three methods of ExecuTorch's runner, and checks them against the whole model."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import Refusal, require
from ptekit.frontend.sources.models.processors import rebuilt_copy
from ptekit.frontend.sources.models.task_model import shallow_copy
from ptekit.frontend.tasks.base.prepared import Forward, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.causal_checks import DecoderChecks
from ptekit.frontend.tasks.decoders.references import last_logits
from ptekit.frontend.tasks.vision_language.decoder import TextDecoder, UncachedRows
from ptekit.frontend.tasks.vision_language.encoders import ModelsImageRows, TokenEmbedding, record_encoder
from ptekit.frontend.tasks.vision_language.prompts import Prompt, asking
from ptekit.frontend.tasks.vision_language.views import Viewing, sample_photo

TOKEN_EMBEDDING = "token_embedding"
VISION_ENCODER = "vision_encoder"
TEXT_DECODER = "text_decoder"
# The runner cuts no text into chunks, so one call takes more than it does for text alone.
_WANTED_CHUNK = 256
_CHECKED_PROMPT = "What is this?"


class _OnAPrompt(torch.nn.Module):
    """The model on its own inputs for one prompt."""

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.model = model
        self._inputs = dict(inputs)

    def forward(self) -> torch.Tensor:
        inputs = dict(self._inputs)
        return last_logits(self.model, inputs.pop("input_ids"), **inputs)


class Parts:
    """The three methods of one model. `pixel_dtype` is the dtype in which the encoder takes its levels."""

    @torch.no_grad()
    def __init__(self, model: Any, viewing: Viewing, context: int, pixel_dtype: torch.dtype) -> None:
        # The other implementations leave out soft-capping, and may make no masks.
        use_attention(model.get_decoder(), "eager")
        self.viewing = viewing
        self._pixel_dtype = pixel_dtype
        prompter = viewing.prompter
        self._sample = sample_photo(prompter.view.size)
        self._photo = sample_photo(viewing.checked_size).flip(2)
        as_in_the_file = replace(prompter, processor=rebuilt_copy(prompter.processor))
        self._prompt = as_in_the_file.prompt(asking(_CHECKED_PROMPT), self._photo)
        if len(self._prompt.tokens) > context:
            raise UsageError(
                f"a short prompt with a photo has {len(self._prompt.tokens)} tokens, and the context is "
                f"{context}: give a larger --context"
            )

        # Some models remember a prompt's positions, so those that see an image have a copy of their own.
        self.model = shallow_copy(model)
        announce("recording the vision encoder")
        self.encoder = record_encoder(self.model, prompter.processor, prompter.view, self._sample)
        self.columns = self.encoder.columns
        self.embedding = TokenEmbedding(model, self.columns)
        self.decoder = TextDecoder(shallow_copy(model), context, self.columns)
        most = self.decoder.rescaled_beyond
        require(
            not most, f"its rotary angles change beyond {most} tokens, so give a context of {most} or less"
        )
        self.checks = DecoderChecks(
            model, self.decoder, context, _WANTED_CHUNK, least_chunk=self.encoder.row_count
        )

    @torch.no_grad()
    def methods(self) -> dict[str, TaskMethod]:
        return {
            TOKEN_EMBEDDING: self._embedding_method(),
            VISION_ENCODER: self._encoder_method(),
            TEXT_DECODER: self._decoder_method(),
        }

    @torch.no_grad()
    def rows(self, prompt: Prompt) -> Iterator[torch.Tensor]:
        """Yields the rows of each part of a prompt."""
        for part in prompt.parts(self.checks.chunk, range(len(prompt.tokens))):
            if part in prompt.images:
                yield self.encoder(prompt.images[part])
            else:
                yield self.embedding(torch.tensor([prompt.tokens[part.start : part.stop]]))

    def _embedding_method(self) -> TaskMethod:
        calls = [*self.checks.short_calls()[:2], self.checks.whole_chunk()]
        calls = [TestCall(purpose, inputs[:1]) for purpose, inputs in calls]
        return TaskMethod(
            module=self.embedding,
            example=calls[0].inputs,
            reference=Reference(self.embedding, calls, has_independent_calls=True),
            max_lengths={0: self.checks.chunk},
            output_names=["embeddings"],
        )

    def _encoder_method(self) -> TaskMethod:
        prompter = self.viewing.prompter
        # The encoder was recorded on the sample, so this image shows whether that has left a trace in it.
        image = (255 - self._sample.flip(1))[None].to(self._pixel_dtype)
        reference = Reference(
            ModelsImageRows(self.model, prompter.processor, prompter.view, self.columns),
            [TestCall("given an image", (image,))],
            has_independent_calls=True,
        )
        return TaskMethod(self.encoder, (image,), reference, output_names=["embeddings"])

    def _decoder_method(self) -> TaskMethod:
        calls = [
            TestCall(purpose, (self.embedding(tokens), position))
            for purpose, (tokens, position) in [*self.checks.short_calls(), *self.checks.long_calls()]
        ]
        return TaskMethod(
            module=self.decoder,
            example=calls[0].inputs,
            reference=Reference(UncachedRows(self.checks.uncached.model, self.columns), calls),
            max_lengths={0: self.checks.chunk},
            check_decoder=self._check_trace,
            has_opaque_cache=self.columns.looks_ahead,
            can_rewind=self.decoder.can_rewind,
        )

    def _check_trace(self, forward: Forward) -> None:
        def on_tokens(tokens: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
            return forward(self.embedding(tokens), position)

        self.checks.compare(on_tokens)
        self._check_with_photo(forward)
        self.decoder.clear()

    def _check_with_photo(self, forward: Forward) -> None:
        """Refuses a model whose own forward pass on a prompt with a photo differs from the runner's calls."""
        announce("comparing the methods with the whole model, on a photo")

        def in_parts() -> torch.Tensor:
            position = 0
            for rows in self.rows(self._prompt):
                logits = forward(rows, torch.tensor([position]))
                position += rows.shape[1]
            return logits

        inputs = self.viewing.prompter.inputs(asking(_CHECKED_PROMPT), self._photo)
        whole = Reference(_OnAPrompt(self.model, inputs), [TestCall("given a prompt with a photo", ())])
        if difference := whole.first_difference(in_parts):
            raise Refusal(
                f"its logits are {difference} in parts, as the runner gives it: "
                "it does more with an image than to put its features among the tokens"
            )
