"""Whisper's methods as ExecuTorch's speech runner and react-native-executorch call them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import Dim

from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.task_model import shallow_copy
from ptekit.frontend.tasks import EXECUTORCH, REACT_NATIVE
from ptekit.frontend.tasks.base.prepared import Forward, PreparedTask, Reference, TaskMethod, TestCall
from ptekit.frontend.tasks.decoders.cache_checks import check_cached, clear_caches
from ptekit.frontend.tasks.decoders.cached import CachedDecoder, Position
from ptekit.frontend.tasks.decoders.encoder_decoder import Uncached, last_logits
from ptekit.frontend.tasks.speech.cross_attention import absorb_cross_attention
from ptekit.frontend.tasks.speech.extractors import noise
from ptekit.frontend.tasks.speech.spectrogram import LibrarySpectrogram, Spectrogram
from ptekit.frontend.tasks.speech.steering import Steering

# The spectrogram's own program has the name of the model's, with this in place of `.pte`.
SPECTROGRAM = ".spectrogram.pte"
# The margin of the steering is at least so many times the spread of the logits that were seen.
_MARGIN_OVER_SPREAD = 3


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return self.encoder(features)[0]


class EncoderOfSamples(Encoder):
    def __init__(self, model: Any, spectrogram: torch.nn.Module) -> None:
        super().__init__(model)
        self.spectrogram = spectrogram

    def forward(self, samples: torch.Tensor) -> torch.Tensor:
        return super().forward(self.spectrogram(samples))


class _Cached(CachedDecoder):
    """Takes one token. It caches the keys and values of self-attention alone."""

    def __init__(self, model: Any, context: int, encoded: torch.Tensor) -> None:
        absorb_cross_attention(model)
        super().__init__(model, lambda tokens: last_logits(model, tokens, encoded), context)

    def forward(self, token: torch.Tensor, position: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        inputs: dict[str, Any] = {
            "past_key_values": Position(position),
            "decoder_attention_mask": torch.ones_like(token),
        }
        return self.cached(lambda: last_logits(self.model, token, encoded, **inputs), position)


class _Uncached(Uncached):
    def forward(  # type: ignore[override]
        self, token: torch.Tensor, position: torch.Tensor, encoded: torch.Tensor
    ) -> torch.Tensor:
        return super().forward(token, position, encoded, torch.tensor([0]))


class _Steered(torch.nn.Module):
    def __init__(self, decoder: torch.nn.Module, steering: Steering) -> None:
        super().__init__()
        self.decoder = decoder
        self.steering = steering

    def logits(self, token: torch.Tensor, position: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        return (self.decoder(token, position, encoded) + self.steering(token))[None]


class _EncodedSecond(_Steered):
    def forward(self, token: torch.Tensor, encoded: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
        return self.logits(token, position, encoded)


class _EncodedLast(_Steered):
    def forward(self, token: torch.Tensor, position: torch.Tensor, encoded: torch.Tensor) -> torch.Tensor:
        return self.logits(token, position, encoded)


@dataclass(frozen=True)
class Interface:
    """The methods that one runner calls."""

    encoder: str
    decoder: str
    # Whether the encoder takes samples, and not their spectrogram.
    takes_samples: bool
    steered: type[_Steered]
    # Puts a token, its position and the encoder's output in the decoder's order.
    ordered: Callable[[Any, Any, Any], tuple[Any, Any, Any]]


INTERFACES = {
    EXECUTORCH: Interface(
        encoder="encoder",
        decoder="text_decoder",
        takes_samples=False,
        steered=_EncodedSecond,
        ordered=lambda token, position, encoded: (token, encoded, position),
    ),
    REACT_NATIVE: Interface(
        encoder="encode",
        decoder="decode",
        takes_samples=True,
        steered=_EncodedLast,
        ordered=lambda token, position, encoded: (token, position, encoded),
    ),
}


def prepare(
    interface: Interface,
    model: Any,
    extractor: Any,
    record: TaskRecord,
    example: tuple[torch.Tensor, torch.Tensor],
) -> PreparedTask:
    """Arranges the model. `example` is a spectrogram, and the encoder's output for it."""
    features, encoded = example
    spectrogram = Spectrogram(extractor)
    library_spectrogram = LibrarySpectrogram(extractor)
    companions = {}
    if interface.takes_samples:
        module = EncoderOfSamples(model, spectrogram)
        encoder = _of_samples(module, EncoderOfSamples(model, library_spectrogram), extractor, "encoded")
    else:
        plain = Encoder(model).eval()
        encoder = TaskMethod(plain, (features,), Reference(plain), output_names=["encoded"])
        companions[SPECTROGRAM] = _of_samples(spectrogram, library_spectrogram, extractor, "features")
    decoder = _decoder_method(interface, model, record.context, encoded, Steering.of(record))
    constants = {
        "get_max_context_len": record.context,
        "get_eos_ids": record.stops,
        "decoder_start_token_id": record.generation["decoder_start_token_id"],
    }
    methods = {interface.encoder: encoder, interface.decoder: decoder}
    return PreparedTask(methods, record, constants, companions=companions)


def _of_samples(
    module: torch.nn.Module, reference: torch.nn.Module, extractor: Any, output: str
) -> TaskMethod:
    return TaskMethod(
        module.eval(),
        example=(torch.from_numpy(noise(extractor.n_samples // 2)),),
        reference=Reference(reference.eval()),
        dynamic_shapes=[{0: Dim.DYNAMIC(min=1, max=extractor.n_samples)}],
        output_names=[output],
    )


def steering_margin(model: Any, start: int, encoded: torch.Tensor) -> float:
    """Returns a power of two that is well beyond any difference between two logits."""
    logits = last_logits(model, torch.tensor([[start]]), encoded)
    return 2.0 ** math.ceil(math.log2(_MARGIN_OVER_SPREAD * float(logits.max() - logits.min()) or 1))


def _decoder_method(
    interface: Interface, model: Any, context: int, encoded: torch.Tensor, steering: Steering
) -> TaskMethod:
    cached = _Cached(shallow_copy(model), context, encoded)
    calls = [
        TestCall(purpose, interface.ordered(*inputs))
        for purpose, inputs in _test_calls(len(steering.row_after), encoded)
    ]
    reference = Reference(interface.steered(_Uncached(shallow_copy(model)), steering).eval(), calls)

    def check_trace(forward: Forward) -> None:
        check_cached(forward, reference)
        clear_caches(cached)

    module = interface.steered(cached, steering).eval()
    return TaskMethod(module, calls[0].inputs, reference, check_decoder=check_trace)


def _test_calls(vocabulary: int, encoded: torch.Tensor) -> Iterator[TestCall]:
    random = torch.Generator().manual_seed(0)

    def call(purpose: str, position: int, rows: torch.Tensor) -> TestCall:
        token = torch.randint(vocabulary, (1, 1), generator=random)
        return TestCall(purpose, (token, torch.tensor([position]), rows))

    yield call("starting", 0, encoded)
    for position in (1, 2, 3):
        yield call("decoding", position, encoded)
    yield call("rewinding", 1, encoded)
    other = encoded.flip(2)
    yield call("starting on another window", 0, other)
    yield call("decoding", 1, other)
