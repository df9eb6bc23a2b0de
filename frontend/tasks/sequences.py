"""`text2text-generation` and `automatic-speech-recognition`: an encoder, and a decoder with its caches."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from ptekit.exir_ext.errors import UsageError
from ptekit.exir_ext.verdict import require
from ptekit.frontend.hubs import library_of, loading, main_input, token_ids
from ptekit.frontend.tasks.attention import use_attention
from ptekit.frontend.tasks.cache_checks import Method, OwnCache, check_late_positions, traced_decoder
from ptekit.frontend.tasks.cached import CachedDecoder, Position
from ptekit.frontend.tasks.downloads import optional_file
from ptekit.frontend.tasks.prepared import Call, Prepared, Script, dynamic_lengths
from ptekit.frontend.tasks.record import TaskRecord
from ptekit.frontend.tasks.request import TaskRequest
from ptekit.frontend.tasks.source import (
    Source,
    context_for,
    generation_settings,
    position_limit,
    shallow_copy,
    stop_tokens,
)
from ptekit.frontend.tasks.static_cache import cache_keyword
from ptekit.frontend.tracing.modules import trace_module

_USUAL_CONTEXT = 512


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.encoder = model.get_encoder()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.encoder(x)[0]


def _last_logits(
    model: Any, tokens: torch.Tensor, encoded: torch.Tensor, use_cache: bool = False, **inputs: Any
) -> torch.Tensor:
    outputs = library_of("hf").modeling_outputs.BaseModelOutput(encoded)
    return model(decoder_input_ids=tokens, encoder_outputs=outputs, use_cache=use_cache, **inputs).logits[
        :, -1
    ]


class Decoder(CachedDecoder):
    """The rows of `encoded` join those that it was given before, at `encoded_position`, and end them.

    So a first call gives all of them at 0, and each later one only the last row again.
    """

    def __init__(self, model: Any, context: int, encoded: torch.Tensor, encoded_length: int) -> None:
        super().__init__(
            model, lambda tokens: _last_logits(model, tokens, encoded[:, :3]), context, encoded_length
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
            lambda: _last_logits(self.model, token, encoded, **inputs), position, encoded_position
        )


class Uncached(torch.nn.Module):
    """Takes a Decoder's calls, and runs the model itself on all that they have given so far."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.tokens, self.rows = model, list[int](), list[torch.Tensor]()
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
        return _last_logits(self.model, torch.tensor([self.tokens]), torch.stack(self.rows)[None])


def prepare_text(request: TaskRequest) -> Prepared:
    source, transformers = request.source, library_of("hf")
    is_suited = type(source.config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    require(is_suited, "it is no encoder of text with a decoder")
    context = context_for(source, request.context, _USUAL_CONTEXT, position_limit(source.config))
    calibration = request.calibration
    if request.texts:
        calibration = [(row,) for row in source.rows_of_lines(request.texts, context)]
    model = _model(request, transformers.AutoModelForSeq2SeqLM)
    example = token_ids(model.config, torch.empty(1, min(7, context), dtype=torch.int64))
    return _prepared(request, model, example, context, {}, calibration)


def prepare_speech(request: TaskRequest) -> Prepared:
    source, transformers = request.source, library_of("hf")
    is_suited = type(source.config) in transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING
    require(is_suited, "it is no encoder of speech with a decoder")
    require(
        isinstance(source.config, transformers.WhisperConfig),
        "it does not take spectrograms of one size, as Whisper does",
    )
    if request.texts:
        raise UsageError(f"{request.task} is calibrated on spectrograms, and not on text")
    context = context_for(source, request.context, _USUAL_CONTEXT, position_limit(source.config))
    settings = {"features": _feature_settings(source)} if request.wants_tokenizer else {}
    model = _model(request, transformers.AutoModelForSpeechSeq2Seq)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        example = main_input(model)
    return _prepared(request, model, example, context, settings, request.calibration)


def _model(request: TaskRequest, kind: Any) -> Any:
    if request.wants_tokenizer:
        # A missing one shows before the weights are downloaded.
        request.source.tokenizer_files()
    model = request.source.model(kind)
    require(model.get_output_embeddings() is not None, "it has no head that gives logits")
    return model


def _feature_settings(source: Source) -> dict[str, Any]:
    files = ("preprocessor_config.json", "processor_config.json")
    with loading("hf", source.name, pretrained=False) as transformers:
        if not (source.name and any(optional_file(source.name, file) for file in files)):
            return transformers.WhisperFeatureExtractor(source.config.num_mel_bins).to_dict()
        extractor = transformers.AutoFeatureExtractor.from_pretrained(source.name, trust_remote_code=False)
    require(
        type(extractor) is transformers.WhisperFeatureExtractor,
        f"its spectrograms come from a {type(extractor).__name__}, and not from Whisper's own extractor",
    )
    return extractor.to_dict()


@torch.no_grad()
def _prepared(
    request: TaskRequest,
    model: Any,
    example: torch.Tensor,
    context: int,
    settings: dict[str, Any],
    calibration: Any,
) -> Prepared:
    encoder, is_text = Encoder(model), not example.is_floating_point()
    encoded = encoder(example)
    length, vocabulary = context if is_text else encoded.shape[1], model.get_output_embeddings().out_features
    decoder = Decoder(shallow_copy(model), context, encoded, length)
    reference = Uncached(shallow_copy(model))
    script = Script(reference, list(_calls(vocabulary, encoded)))

    def check_whole_context(method: Method) -> None:
        cached = reference.model
        # A text's rows are repeated to the most that the encoder can give.
        longest = encoded[:, torch.arange(length) % encoded.shape[1]]
        own = OwnCache(
            lambda cache, token, *_: _last_logits(
                cached, token, longest, True, **{cache_keyword(cached): cache}
            ),
            has_encoder=True,
        )
        call_at = partial(_call, vocabulary, longest)
        check_late_positions(method, decoder.causal_caches(), own, call_at, context)

    methods = {
        "encoder": trace_module(
            encoder, (example,), dynamic_lengths([example], {0: context}) if is_text else None
        ),
        "decoder": traced_decoder(decoder, script, {2: length}, check_whole_context),
    }
    settings["generation"] = generation_settings(model)
    record = TaskRecord(request.task, context, 1, vocabulary, stop_tokens(model), settings)
    scripts = {"encoder": Script(encoder), "decoder": script}
    return Prepared(methods, record, {"get_max_context_len": context}, scripts, calibration)


def _call(vocabulary: int, encoded: torch.Tensor, position: int) -> tuple[torch.Tensor, ...]:
    token = torch.randint(vocabulary, (1, 1), generator=torch.Generator().manual_seed(position))
    start = encoded.shape[1] - 1 if position else 0
    return token, torch.tensor([position]), encoded[:, start:].clone(), torch.tensor([start])


def _calls(vocabulary: int, encoded: torch.Tensor) -> Iterator[Call]:
    random, last = torch.Generator().manual_seed(0), encoded.shape[1] - 1
    for purpose, position, start, stop in (
        ("starting", 0, 0, None),
        *(("decoding", position, last, None) for position in (1, 2, 3)),
        ("rewinding", 1, last, None),
        ("starting again", 0, 0, 2),
        ("decoding", 1, 1, 2),
    ):
        token = torch.randint(vocabulary, (1, 1), generator=random)
        yield (
            purpose,
            (token, torch.tensor([position]), encoded[:, start:stop].clone(), torch.tensor([start])),
        )
