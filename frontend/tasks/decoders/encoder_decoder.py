"""A model with an encoder as two methods: `encoder`, and a `decoder` that keeps its KV caches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.verdict import require
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.sources.models.task_model import shallow_copy
from ptekit.frontend.tasks.base.prepared import Forward, PreparedTask, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.base.request import TaskRequest
from ptekit.frontend.tasks.decoders.attention import use_attention
from ptekit.frontend.tasks.decoders.cache_checks import (
    LibraryCache,
    check_cached,
    check_late_positions,
    clear_caches,
)
from ptekit.frontend.tasks.decoders.cached import CachedDecoder, Position
from ptekit.frontend.tasks.decoders.generation_config import generation_settings, stop_tokens
from ptekit.frontend.tasks.decoders.static_cache import cache_keyword

USUAL_CONTEXT = 512
# The position of `encoded` among the decoder's inputs.
_ENCODED_INPUT = 2


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x)[0]


class Decoder(CachedDecoder):
    """Takes one token, and rows of the encoder's output for its cross-attention caches.

    The rows of `encoded` are written at `encoded_position`, and are the last that it attends to. So a first
    call gives all of them at 0, and each later call gives only the last row again.
    """

    def __init__(self, model: Any, context: int, encoded: torch.Tensor, encoded_length: int) -> None:
        super().__init__(
            model, lambda tokens: last_logits(model, tokens, encoded[:, :3]), context, encoded_length
        )

    def forward(
        self,
        token: torch.Tensor,
        position: torch.Tensor,
        encoded: torch.Tensor,
        encoded_position: torch.Tensor,
    ) -> torch.Tensor:
        inputs: dict[str, Any] = {
            cache_keyword(self.model): Position(position),
            "decoder_attention_mask": torch.ones_like(token),
        }
        return self.cached(
            lambda: last_logits(self.model, token, encoded, **inputs), position, encoded_position
        )


class Uncached(torch.nn.Module):
    """Takes a Decoder's calls, and runs the model itself on all that they have given so far."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model
        self.tokens: list[int] = []
        self.rows: list[torch.Tensor] = []
        use_attention(model, "eager")

    def forward(
        self,
        token: torch.Tensor,
        position: torch.Tensor,
        encoded: torch.Tensor,
        encoded_position: torch.Tensor,
    ) -> torch.Tensor:
        self.tokens = [*self.tokens[: int(position)], int(token)]
        self.rows = [*self.rows[: int(encoded_position)], *encoded[0]]
        return last_logits(self.model, torch.tensor([self.tokens]), torch.stack(self.rows)[None])


def load_model(request: TaskRequest, auto_class: Any) -> Any:
    if request.wants_tokenizer:
        # A missing tokenizer shows before the weights are downloaded.
        request.source.tokenizer_files()
    model = request.source.model(auto_class)
    require(model.get_output_embeddings() is not None, "it has no head that gives logits")
    return model


@torch.no_grad()
def prepare(
    task: str, model: Any, example: torch.Tensor, context: int, *, settings: dict[str, Any], calibration: Any
) -> PreparedTask:
    """Arranges the model. `example` is an input of the encoder: tokens, or features of a fixed size."""
    encoder = Encoder(model)
    encoded = encoder(example)
    takes_text = not example.is_floating_point()
    encoded_length = context if takes_text else encoded.shape[1]
    record = task_record(task, model, context, settings)
    methods = {
        "encoder": TaskMethod(
            encoder,
            (example,),
            Reference(encoder),
            max_lengths={0: context} if takes_text else {},
            output_names=["encoded"],
        ),
        "decoder": _decoder_method(model, context, record.vocabulary, encoded, encoded_length),
    }
    return PreparedTask(methods, record, {"get_max_context_len": context}, calibration)


def task_record(task: str, model: Any, context: int, settings: dict[str, Any]) -> TaskRecord:
    return TaskRecord(
        task=task,
        context=context,
        chunk=1,
        vocabulary=model.get_output_embeddings().out_features,
        stops=stop_tokens(model),
        settings=settings | {"generation": generation_settings(model)},
    )


def _decoder_method(
    model: Any, context: int, vocabulary: int, encoded: torch.Tensor, encoded_length: int
) -> TaskMethod:
    decoder = Decoder(shallow_copy(model), context, encoded, encoded_length)
    uncached = Uncached(shallow_copy(model))
    reference = Reference(uncached, list(_test_calls(vocabulary, encoded)))

    def check_trace(forward: Forward) -> None:
        check_cached(forward, reference)
        # A text's rows are repeated to the most that the encoder can give.
        longest = encoded[:, torch.arange(encoded_length) % encoded.shape[1]]

        def with_library_cache(cache: Any, token: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
            inputs = {cache_keyword(uncached.model): cache}
            return last_logits(uncached.model, token, longest, use_cache=True, **inputs)

        library_cache = LibraryCache(with_library_cache, has_encoder=True)
        token_at = partial(_random_call, vocabulary, longest)
        check_late_positions(forward, decoder.causal_caches(), library_cache, token_at, context)
        clear_caches(decoder)

    return TaskMethod(
        module=decoder,
        example=reference.calls[0].inputs,
        reference=reference,
        max_lengths={_ENCODED_INPUT: encoded_length},
        check_decoder=check_trace,
    )


def last_logits(
    model: Any, tokens: torch.Tensor, encoded: torch.Tensor, use_cache: bool = False, **inputs: Any
) -> torch.Tensor:
    encoder_outputs = library_of("hf").modeling_outputs.BaseModelOutput(encoded)
    outputs = model(decoder_input_ids=tokens, encoder_outputs=encoder_outputs, use_cache=use_cache, **inputs)
    return outputs.logits[:, -1]


def _random_call(vocabulary: int, encoded: torch.Tensor, position: int) -> tuple[torch.Tensor, ...]:
    token = torch.randint(vocabulary, (1, 1), generator=torch.Generator().manual_seed(position))
    start = encoded.shape[1] - 1 if position else 0
    return token, torch.tensor([position]), encoded[:, start:].clone(), torch.tensor([start])


def _test_calls(vocabulary: int, encoded: torch.Tensor) -> Iterator[TestCall]:
    random = torch.Generator().manual_seed(0)

    def call(purpose: str, position: int, rows: range) -> TestCall:
        token = torch.randint(vocabulary, (1, 1), generator=random)
        given = encoded[:, rows.start : rows.stop].clone()
        return TestCall(purpose, (token, torch.tensor([position]), given, torch.tensor([rows.start])))

    all_rows = range(encoded.shape[1])
    yield call("starting", 0, all_rows)
    for position in (1, 2, 3):
        yield call("decoding", position, all_rows[-1:])
    yield call("rewinding", 1, all_rows[-1:])
    yield call("starting again", 0, range(2))
    yield call("decoding", 1, range(1, 2))
