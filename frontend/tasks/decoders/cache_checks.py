"""Compares a cached decoder with the model itself, over the whole context.

To run a large model over a long context would take longer than the export. So it is run with no cache for
as many tokens as a budget allows, and beyond those with transformers' own cache, which is filled by
repeating its first rows. The decoder's cache is filled in the same way, so a late token costs one call.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ptekit.exir_ext.channels import announce
from ptekit.exir_ext.verdict import Refusal
from ptekit.frontend.sources.models.hubs import library_of
from ptekit.frontend.tasks.base.prepared import Forward, Reference, TestCall

# A function from transformers' cache and the inputs of a decoder's call to the model's own logits.
CachedModel = Callable[..., torch.Tensor]

# The number of rows that are repeated. It shares no factor with a usual window or block size.
_FIRST_ROWS = 3
# The number of tokens in each call of `check_late_positions`, for a decoder that takes chunks.
LATE_CHECK_LENGTHS = (_FIRST_ROWS, 1, 1, 1)


def clear_caches(decoder: torch.nn.Module) -> None:
    """Zeroes the KV caches that a check has written to, so that the file stores no initial value for them."""
    for name, cache in decoder.named_buffers(recurse=False):
        if name.startswith(("keys_", "values_")):
            cache.zero_()


def check_cached(forward: Forward, reference: Reference) -> None:
    """Refuses a cached decoder whose logits differ from the reference model's."""
    announce("comparing the cached model with the model itself")
    if difference := reference.first_difference(forward):
        raise Refusal(f"with a cache, its logits are {difference}")


@torch.no_grad()
def answered_in_advance(decoder: Forward, calls: Sequence[TestCall]) -> Reference:
    """Makes a decoder's calls now, and returns its answers as a reference, which needs none of its state."""
    return Reference(_Answers([decoder(*call.inputs) for call in calls]), calls)


class _Answers(torch.nn.Module):
    def __init__(self, answers: Sequence[torch.Tensor]) -> None:
        super().__init__()
        self._answers = iter(answers)

    def forward(self, *_: torch.Tensor) -> torch.Tensor:
        return next(self._answers)


@torch.no_grad()
def check_late_positions(
    forward: Forward,
    caches: Sequence[torch.Tensor],
    library_cache: "LibraryCache",
    token_at: Callable[[int], tuple[torch.Tensor, ...]],
    context: int,
    text: torch.Tensor | None = None,
) -> None:
    """Compares one token each at a quarter, the middle and the end of the context.

    `caches` are the decoder's KV caches, with the positions along axis 1. `token_at` returns a position's
    inputs. For a decoder that takes chunks, `text` is a row of tokens whose start can be the first call.
    """

    def decoding_at(*positions: int) -> Reference:
        return Reference(library_cache, [TestCall("decoding", token_at(position)) for position in positions])

    if text is not None:
        # Each call reads all the weights, however few tokens it has.
        first_call = TestCall("prefilling", (text[:, :_FIRST_ROWS], torch.tensor([0])))
        check_cached(forward, Reference(library_cache, [first_call]))
    else:
        check_cached(forward, decoding_at(*range(_FIRST_ROWS)))
    for position in sorted({context // 4, context // 2, context - 1} - set(range(_FIRST_ROWS))):
        rows = torch.arange(position) % _FIRST_ROWS
        library_cache.keep_rows(rows)
        sources = torch.cat([rows, torch.arange(position, context)])
        for cache in caches:
            cache.copy_(cache.index_select(1, sources))
        if difference := decoding_at(position).first_difference(forward):
            raise Refusal(
                f"with a cache, its logits are {difference} at position {position}: something in it changes "
                "with the position or the length. A shorter context may avoid that"
            )


class LibraryCache(torch.nn.Module):
    """Takes a decoder's calls in order, and runs the model with transformers' own cache."""

    def __init__(self, run: CachedModel, has_encoder: bool = False, config: Any = None) -> None:
        super().__init__()
        transformers = library_of("hf")
        self._run = run
        # With no config, the cache keeps every row, even for a layer with a sliding window. Only
        # one with a config has room for recurrent state.
        self._rows = transformers.DynamicCache(config=config)
        self._cache = self._rows
        if has_encoder:
            self._cache = transformers.EncoderDecoderCache(self._rows, transformers.DynamicCache())

    def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
        return self._run(self._cache, *inputs)

    def keep_rows(self, rows: torch.Tensor) -> None:
        """Replaces each layer's keys and values with those at the positions in `rows`."""
        # This imports transformers, which is optional.
        from ptekit.frontend.tasks.decoders.repeated_rows import RepeatedRows

        layers = self._rows.layers
        for number, layer in enumerate(layers):
            if not (hasattr(layer, "keys") and layer.get_seq_length()):
                continue
            if type(layer) in (library_of("hf").cache_utils.DynamicLayer, RepeatedRows):
                layers[number] = RepeatedRows(layer, rows)
            else:
                layer.keys = layer.keys.index_select(-2, rows)
                layer.values = layer.values.index_select(-2, rows)
