"""A causal language model as one method with a KV cache, which takes a chunk of tokens and its position."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from ptekit.exir_ext.checks.positions import TokenCount
from ptekit.exir_ext.decoder_style import DecoderStyle
from ptekit.frontend.records.task import TaskRecord
from ptekit.frontend.sources.models.task_model import shallow_copy
from ptekit.frontend.tasks.base.prepared import Forward, Reference, TaskMethod
from ptekit.frontend.tasks.decoders.attention import OwnAttention
from ptekit.frontend.tasks.decoders.cache_checks import answered_in_advance, check_cached
from ptekit.frontend.tasks.decoders.causal_checks import DecoderChecks
from ptekit.frontend.tasks.decoders.generator import Generator
from ptekit.frontend.tasks.decoders.layer_kinds import find_repeated_layers
from ptekit.frontend.tasks.decoders.recurrent.layers import RecurrentLayers
from ptekit.frontend.tasks.decoders.static_cache import StaticGenerator
from ptekit.frontend.tasks.decoders.token_counter import TokenCounter

_PLAIN_STYLE = DecoderStyle()


@dataclass(frozen=True)
class CausalDecoder:
    method: TaskMethod
    # The most tokens in one call.
    chunk: int
    vocabulary: int
    warnings: Sequence[str]
    has_rings: bool


def causal_decoder(
    model: Any, context: int, dtype: torch.dtype, style: DecoderStyle = _PLAIN_STYLE
) -> CausalDecoder:
    """Gives a float32 model a KV cache of `context` rows, and converts it to `dtype`."""
    generator: Generator | StaticGenerator
    warnings = []
    try:
        generator = Generator(shallow_copy(model), context)
    except OwnAttention as cause:
        generator = StaticGenerator(shallow_copy(model), context, cause)
        warnings.append(f"each token reads the whole context, and copies the cache on the GPU: {cause}")
    if beyond := generator.rescaled_beyond:
        warnings.append(
            f"its rotary angles change beyond {beyond} tokens, and cached keys keep theirs. So a longer text "
            "gets transformers' answer for the same calls with its cache, not for the whole text at once"
        )
    checks = DecoderChecks(model, generator, context)
    rings = generator.ring_lengths(checks.chunk) if isinstance(generator, Generator) else {}
    has_rings = style.keeps_rings and bool(rings)
    # In 16 bits, rounding would hide a fault of the cache, and a ring cannot be filled for a late position.
    # So the cache is checked before those changes, and the trace is compared with the changed module alone.
    is_changed = dtype != torch.float32 or has_rings

    def check_trace(forward: Forward) -> None:
        with _checking(generator):
            if is_changed:
                check_cached(forward, answered_in_advance(generator, [*short_calls, checks.whole_chunk()]))
            else:
                checks.compare(forward)

    if is_changed:
        with _checking(generator):
            checks.compare(generator)
    if has_rings and isinstance(generator, Generator):
        generator.keep_rings(rings)
    if dtype != torch.float32:
        downcast([generator, checks.uncached], dtype)
    if style.has_decode_method:
        generator.counter = TokenCounter(can_rewind=generator.can_rewind)
    short_calls = checks.short_calls()
    method = TaskMethod(
        module=generator,
        example=short_calls[0].inputs,
        reference=Reference(checks.reference, [*short_calls, *checks.long_calls()]),
        max_lengths={0: checks.chunk},
        check_decoder=check_trace,
        has_opaque_cache=isinstance(generator, StaticGenerator),
        can_rewind=generator.can_rewind,
        counter=TokenCount("counter.filled", context) if generator.counter else None,
        repeated_layers=find_repeated_layers(generator) if isinstance(generator, Generator) else (),
    )
    return CausalDecoder(method, checks.chunk, checks.vocabulary, warnings, has_rings)


@contextmanager
def _checking(generator: Generator | StaticGenerator) -> Iterator[None]:
    """Keeps the caches small for a check where it can, and then zeroes whatever the check has written to."""
    with generator.using_compact_caches() if isinstance(generator, Generator) else nullcontext():
        yield
        generator.clear()
    if generator.counter:
        generator.counter.filled.zero_()


def runner_metadata(record: TaskRecord) -> dict[str, Any]:
    """Returns the constant methods that ExecuTorch's runners of language models call."""
    metadata: dict[str, Any] = {
        "get_max_seq_len": record.chunk,
        "get_max_context_len": record.context,
        "get_vocab_size": record.vocabulary,
        "enable_dynamic_shape": True,
        "use_kv_cache": True,
    }
    if record.stops:
        metadata["get_eos_ids"] = record.stops
    return metadata


def downcast(models: Sequence[torch.nn.Module], dtype: torch.dtype) -> None:
    """Gives the models new weights, tied as before. `Module.to` would change those shared with the caller."""
    converted: dict[torch.Tensor, torch.Tensor] = {}
    for module in dict.fromkeys(module for model in models for module in model.modules()):
        if isinstance(module, RecurrentLayers):
            continue
        weights = [
            *module.named_parameters(recurse=False, remove_duplicate=False),
            *module.named_buffers(recurse=False, remove_duplicate=False),
        ]
        for name, old in weights:
            # transformers keeps rotary frequencies in float32 too.
            if old.dtype != torch.float32 or "inv_freq" in name:
                continue
            if old not in converted:
                new = old.detach().to(dtype)
                converted[old] = torch.nn.Parameter(new) if isinstance(old, torch.nn.Parameter) else new
            setattr(module, name, converted[old])
